"""Takes in an HTTP request's body, within the size limit both as sent and as decompressed."""

import asyncio
import gzip
import io
import zlib
from collections.abc import AsyncIterator, Mapping

import zstandard

from warmline.asgi import Receive
from warmline.errors import InvalidRequest, TooLarge
from warmline.settings import MAX_BODY_BYTES

_TOO_LARGE = "the request is larger than 32 MB"


def is_large_upload(headers: Mapping[str, str]) -> bool:
    """A file may be far over the limit of a request, and is passed on as it comes."""
    if "transfer-encoding" in headers:
        return "json" not in headers.get("content-type", "json")
    return int(headers.get("content-length", 0)) > MAX_BODY_BYTES


async def chunks_of(receive: Receive) -> AsyncIterator[bytes]:
    more = True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            raise InvalidRequest("the request's body was cut short")
        more = message.get("more_body", False)
        yield message.get("body", b"")


async def read_body(receive: Receive, headers: Mapping[str, str], timeout: float) -> bytes:
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise TooLarge(_TOO_LARGE)
    parts, size = [], 0
    try:
        async with asyncio.timeout(timeout):
            async for part in chunks_of(receive):
                parts.append(part)
                if (size := size + len(part)) > MAX_BODY_BYTES:
                    raise TooLarge(_TOO_LARGE)
    except TimeoutError:
        raise InvalidRequest("the request's body did not arrive in time") from None
    body = b"".join(parts)
    if (encoding := headers.get("content-encoding", "").strip().lower()) not in ("", "identity"):
        body = await asyncio.to_thread(_decompressed, body, encoding)
    return body.removeprefix(b"\xef\xbb\xbf")


def _decompressed(body: bytes, encoding: str) -> bytes:
    try:
        if encoding in ("gzip", "x-gzip"):
            plain = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
        elif encoding == "zstd":
            plain = (
                zstandard.ZstdDecompressor()
                .stream_reader(body, read_across_frames=True)
                .read(MAX_BODY_BYTES + 1)
            )
        else:
            raise InvalidRequest("content-encoding: only gzip and zstd are supported")
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise InvalidRequest(f"the body is not valid {encoding}") from None
    if len(plain) > MAX_BODY_BYTES:
        raise TooLarge(_TOO_LARGE)
    return plain
