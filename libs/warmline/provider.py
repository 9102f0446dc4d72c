"""The one client that talks to providers."""

from collections.abc import AsyncIterator, Mapping
from functools import lru_cache
from typing import cast

import httpx
from httpx_aiohttp import AiohttpTransport

from warmline.errors import TimedOut, Unavailable

_TIMEOUTS = {"timeout": {"connect": 10.0, "read": 600.0}}
_parsed_url = lru_cache(maxsize=256)(httpx.URL)


class Reply:
    """A response whose body has yet to be read. Read it, or close it."""

    def __init__(self, response: httpx.Response) -> None:
        self.status = response.status_code
        self.headers = response.headers
        self._stream = cast(httpx.AsyncByteStream, response.stream)

    async def chunks(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._stream:
                yield chunk
        except httpx.TransportError as error:
            raise _failure(error) from error

    async def read(self) -> bytes:
        try:
            return b"".join([chunk async for chunk in self.chunks()])
        finally:
            await self.close()

    async def close(self) -> None:
        await self._stream.aclose()


class Provider:
    """Uses the transport directly: `httpx.AsyncClient` would share cookies between tenants."""

    def __init__(self, transport: httpx.AsyncBaseTransport | None = None) -> None:
        self._transport = transport or AiohttpTransport(
            limits=httpx.Limits(max_connections=None, keepalive_expiry=4)
        )

    async def send(
        self, url: str, headers: Mapping[str, str], body: bytes = b"", method: str = "POST"
    ) -> Reply:
        """Redirects are not followed. Any HTTP status is a reply; only a failure to get one raises."""
        request = httpx.Request(method, _parsed_url(url), headers=headers, content=body, extensions=_TIMEOUTS)
        try:
            return Reply(await self._transport.handle_async_request(request))
        except httpx.TransportError as error:
            raise _failure(error) from error

    async def close(self) -> None:
        await self._transport.aclose()


def _failure(error: httpx.TransportError) -> Unavailable:
    if isinstance(error, httpx.TimeoutException):
        return TimedOut("the upstream did not answer in time")
    return Unavailable(f"the connection to the upstream failed: {error}")
