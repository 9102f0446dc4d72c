"""What the router asks of each service. A service's own object fits, and so does a `Remote` for it."""

from typing import Protocol

from warmline.auth import Caller
from warmline.v1 import answers_pb2 as answers
from warmline.v1 import assembler_pb2 as assembler
from warmline.v1 import stats_pb2 as stats
from warmline.v1 import summarizer_pb2 as summarizer
from warmline.v1.common_pb2 import ForgetRequest, ForgetResponse


class Client(Protocol):
    async def forget(self, request: ForgetRequest, caller: Caller) -> ForgetResponse: ...


class AssemblerClient(Client, Protocol):
    async def assemble(
        self, request: assembler.AssembleRequest, caller: Caller
    ) -> assembler.AssembleResponse: ...

    async def observe(
        self, request: assembler.ObserveRequest, caller: Caller
    ) -> assembler.ObserveResponse: ...

    async def review_prefix(
        self, request: assembler.ReviewPrefixRequest, caller: Caller
    ) -> assembler.ReviewPrefixResponse: ...


class SummarizerClient(Client, Protocol):
    async def get_context(
        self, request: summarizer.GetContextRequest, caller: Caller
    ) -> summarizer.GetContextResponse: ...

    async def compress(
        self, request: summarizer.CompressRequest, caller: Caller
    ) -> summarizer.CompressResponse: ...

    async def get_summary(
        self, request: summarizer.GetSummaryRequest, caller: Caller
    ) -> summarizer.GetSummaryResponse: ...

    async def correct_summary(
        self, request: summarizer.CorrectSummaryRequest, caller: Caller
    ) -> summarizer.CorrectSummaryResponse: ...

    async def undo_summary(
        self, request: summarizer.UndoSummaryRequest, caller: Caller
    ) -> summarizer.UndoSummaryResponse: ...

    async def delete_summary(
        self, request: summarizer.DeleteSummaryRequest, caller: Caller
    ) -> summarizer.DeleteSummaryResponse: ...

    async def summarise_now(
        self, request: summarizer.SummariseNowRequest, caller: Caller
    ) -> summarizer.SummariseNowResponse: ...


class StatsClient(Client, Protocol):
    async def record_usage(
        self, request: stats.RecordUsageRequest, caller: Caller
    ) -> stats.RecordUsageResponse: ...

    async def get_stats(self, request: stats.GetStatsRequest, caller: Caller) -> stats.GetStatsResponse: ...

    async def get_page(self, request: stats.GetPageRequest, caller: Caller) -> stats.GetPageResponse: ...

    async def rename_conversation(
        self, request: stats.RenameConversationRequest, caller: Caller
    ) -> stats.RenameConversationResponse: ...


class AnswersClient(Client, Protocol):
    async def lookup(self, request: answers.LookupRequest, caller: Caller) -> answers.LookupResponse: ...

    async def store(self, request: answers.StoreRequest, caller: Caller) -> answers.StoreResponse: ...

    async def renew(self, request: answers.RenewRequest, caller: Caller) -> answers.RenewResponse: ...

    async def release(self, request: answers.ReleaseRequest, caller: Caller) -> answers.ReleaseResponse: ...
