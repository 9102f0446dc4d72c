"""The summarizer service: BP2 and BP3."""

import unicodedata

from warmline.auth import Caller
from warmline.runtime import Runtime
from warmline.v1 import summarizer_pb2 as pb
from warmline.v1.common_pb2 import ForgetRequest, ForgetResponse, SessionContext


class Summarizer:
    def __init__(self, runtime: Runtime) -> None:
        self._file = runtime.settings.data_dir / "gateway-bp2-daily.txt"

    async def get_context(self, request: pb.GetContextRequest, caller: Caller) -> pb.GetContextResponse:
        text = self._file.read_text("utf-8-sig") if self._file.exists() else ""
        return pb.GetContextResponse(context=SessionContext(daily=unicodedata.normalize("NFC", text).strip()))

    async def compress(self, request: pb.CompressRequest, caller: Caller) -> pb.CompressResponse:
        return pb.CompressResponse(reason="no summary is due")

    async def forget(self, request: ForgetRequest, caller: Caller) -> ForgetResponse:
        return ForgetResponse()
