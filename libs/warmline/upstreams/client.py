"""The one client that talks to upstreams."""

import asyncio
import re
import socket
import time
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, cast
from urllib.request import getproxies, proxy_bypass

import aiohttp
import aiohttp_socks
import httpx
from httpx_aiohttp import AiohttpTransport

from warmline.asgi import decoded
from warmline.errors import NotSent, TimedOut, Unavailable
from warmline.providers.base import Call, Decoder, Provider
from warmline.settings import LOOPBACK_HOSTS, MAX_BODY_BYTES

_CONNECT_SECONDS = 10.0
_IDLE_SECONDS = 4.0  # Under the five seconds after which many servers close an idle connection.
_STALE_SECONDS = 1.0  # A connection that was already closed fails within a round trip.
_RESET_SECONDS = 0.1
_MAX_REPLY_BYTES = 2 * MAX_BODY_BYTES
_NOT_SHOWN = re.compile(r"\?\S*| ssl:<.*?>")  # An address's query may hold a secret.
_NEVER_CONNECTED = (
    NotSent,
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)
_PROXY_ERRORS = (aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError)
_SOCKS_ERRORS = (
    aiohttp_socks.ProxyError,
    aiohttp_socks.ProxyConnectionError,
    aiohttp_socks.ProxyTimeoutError,
)
_SOCKS4, _SOCKS5 = aiohttp_socks.ProxyType.SOCKS4, aiohttp_socks.ProxyType.SOCKS5
_SOCKS = {"socks": _SOCKS5, "socks5": _SOCKS5, "socks5h": _SOCKS5, "socks4": _SOCKS4, "socks4a": _SOCKS4}
_SOCKS_PORT = 1080

_parsed_url = lru_cache(maxsize=256)(httpx.URL)
_sockets_used: ContextVar[list[int]] = ContextVar("sockets_used")


class Reply:
    """A response whose body has yet to be read. Read it, enter it or close it."""

    def __init__(self, response: httpx.Response) -> None:
        self.status = response.status_code
        self.headers = decoded(response.headers.raw)
        self._response = response
        self._stream = cast(httpx.AsyncByteStream, response.stream)
        self._body: bytes | None = None
        self._decoder: Decoder | None = None

    def decode_with(self, decoder: Decoder) -> None:
        self._decoder, self.headers["content-type"] = decoder, decoder.content_type

    @property
    def retry_after(self) -> float:
        return retry_after_in(self.headers)

    async def __aenter__(self) -> AsyncIterable[bytes]:
        """The body's chunks. Leaving the block closes the reply."""
        is_encoded = "content-encoding" in self.headers  # Some hosts compress unasked.
        chunks = self._response.aiter_bytes() if is_encoded else self._stream
        return self._decoder.decode(chunks) if self._decoder else chunks

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        await self.close()
        if isinstance(error, httpx.RequestError | aiohttp.ClientError):
            raise _failure(error) from error

    async def read(self) -> bytes:
        if self._body is None:
            body = bytearray()
            async with self as chunks:
                async for chunk in chunks:
                    body += chunk
                    if len(body) > _MAX_REPLY_BYTES:
                        raise Unavailable("the upstream's reply is larger than 64 MB")
            self._body = bytes(body)
        return self._body

    async def close(self) -> None:
        await self._stream.aclose()


class _Upload(httpx.AsyncByteStream):
    def __init__(self, chunks: AsyncIterable[bytes]) -> None:
        self._chunks = chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._chunks)


class UpstreamClient:
    """Uses the transport directly: `httpx.AsyncClient` would share cookies between tenants."""

    def __init__(self, transport: httpx.AsyncBaseTransport | None = None) -> None:
        self.transport = transport or Network()

    async def call(
        self,
        provider: Provider,
        call: Call,
        credentials: Mapping[str, str],
        timeout: float = 600,
        upload: AsyncIterable[bytes] | None = None,
    ) -> Reply:
        """Signs and sends a call. Whatever the provider's own framing, the reply is in the call's dialect."""
        call = await provider.sign(call, credentials)
        reply = await self.send(call.url, call.headers, upload or call.body, call.method, timeout)
        if decoder := provider.decoder(call, reply.status):
            reply.decode_with(decoder)
        return reply

    async def send(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes | AsyncIterable[bytes] = b"",
        method: str = "POST",
        timeout: float = 600,
    ) -> Reply:
        """Any HTTP status but a redirect is a reply. `timeout` is the longest silence, in seconds."""
        request = httpx.Request(
            method,
            _parsed_url(url),
            headers=[(name.encode(), value.encode()) for name, value in headers.items()],
            # With `content`, httpx would work out headers that aiohttp sets.
            stream=httpx.ByteStream(body) if isinstance(body, bytes) else _Upload(body),
            extensions={"timeout": {"connect": _CONNECT_SECONDS, "read": timeout}},
        )
        if isinstance(body, bytes):
            request.read()
        try:
            reply = Reply(await self.transport.handle_async_request(request))
        except (httpx.TransportError, aiohttp.ClientError) as error:
            raise _failure(error) from error
        if 300 <= reply.status < 400 and "location" in reply.headers:
            await reply.close()  # Passing it on would have the client take its key there.
            raise Unavailable(f"the upstream redirects ({reply.status}); configure its final address instead")
        return reply

    async def close(self) -> None:
        await self.transport.aclose()


class Network(httpx.AsyncBaseTransport):
    """Sends a request again only if the host cannot have read it, so that nothing is billed twice.

    A host that closes a connection with our bytes unread resets it. One that has read them closes it cleanly.
    """

    def __init__(self) -> None:
        self._transports: dict[tuple[httpx.URL | None, bool], _Transport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        proxy = _proxy_for(url.scheme, url.host, url.port)
        for is_retry in (False, True):  # On a new connection: the pool's others may be just as stale.
            if (transport := self._transports.get((proxy, is_retry))) is None:
                transport = self._transports[proxy, is_retry] = _Transport(proxy, pools=not is_retry)
            used: list[int] = []
            _sockets_used.set(used)
            started = time.monotonic()
            try:
                return await transport.handle_async_request(request)
            except httpx.ConnectError as error:
                is_prompt = time.monotonic() - started < _STALE_SECONDS
                if (
                    is_retry
                    or isinstance(request.stream, _Upload)
                    or not (_was_unsent(error) or (is_prompt and used and await _was_reset(used[-1])))
                ):
                    raise
            finally:
                for each in used:
                    socket.close(each)
        raise AssertionError("the last attempt returns or raises")

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()


class _Transport(AiohttpTransport):
    def __init__(self, proxy: httpx.URL | None, *, pools: bool) -> None:
        self._socks = proxy if proxy and proxy.scheme in _SOCKS else None
        super().__init__(proxy=httpx.Proxy(proxy) if proxy and not self._socks else None)
        self._pools = pools

    def get_client(self) -> aiohttp.ClientSession:
        reuse: dict[str, Any] = {"keepalive_timeout": _IDLE_SECONDS} if self._pools else {"force_close": True}
        connector = _SocksConnector(self._socks, **reuse) if self._socks else _Connector(limit=0, **reuse)
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        """Keeps a copy of the socket, because aiohttp closes its own before it reports a failure."""
        connection = await super().connect(*arguments, **options)
        if connection.transport and (original := connection.transport.get_extra_info("socket")):
            _sockets_used.get().append(socket.dup(original.fileno()))
        return connection


class _SocksConnector(aiohttp_socks.ProxyConnector):
    """The proxy looks names up, unless it is too old to. Its resets say nothing of what the host has read."""

    def __init__(self, proxy: httpx.URL, **reuse: Any) -> None:
        address = (proxy.host, proxy.port or _SOCKS_PORT, _SOCKS[proxy.scheme])
        account = (proxy.username or None, proxy.password or None)
        super().__init__(*address, *account, rdns=proxy.scheme != "socks4", limit=0, **reuse)

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        try:
            return await super().connect(*arguments, **options)
        except (*_SOCKS_ERRORS, OSError, EOFError) as error:
            raise NotSent(f"the connection through the proxy failed: {str(error) or 'no answer'}") from None


def _was_unsent(error: BaseException | None) -> bool:
    """Whether the connection had closed before the request could be written to it."""
    while error and not isinstance(error, aiohttp.ClientConnectionResetError):
        error = error.__cause__
    return error is not None


async def _was_reset(descriptor: int) -> bool:
    with socket.socket(fileno=socket.dup(descriptor)) as connection:
        for wait in (0, _RESET_SECONDS):
            await asyncio.sleep(wait)
            try:
                connection.getpeername()
            except OSError:
                return True
    return False


@lru_cache(maxsize=256)
def _proxy_for(scheme: str, host: str, port: int | None) -> httpx.URL | None:
    proxies = getproxies()
    proxy = proxies.get(variable := scheme if scheme in proxies else "all")
    if not proxy or host in LOOPBACK_HOSTS or proxy_bypass(f"{host}:{port}" if port else host):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    with suppress(httpx.InvalidURL):
        if (address := httpx.URL(proxy)).scheme in ("http", "https", *_SOCKS) and address.host:
            return address
    raise Unavailable(
        f"{variable.upper()}_PROXY: the proxy's address must be http://HOST:PORT, or https:// or socks5://"
    )


def _failure(error: Exception) -> Unavailable:
    if isinstance(error, httpx.TimeoutException):
        return TimedOut("the upstream did not answer in time")
    peer = "the proxy" if isinstance(error.__cause__, _PROXY_ERRORS) else "the upstream"
    return Unavailable(f"the connection to {peer} failed: {_NOT_SHOWN.sub('', str(error))}")


def never_connected(error: BaseException | None) -> bool:
    """Then no byte of the request has left, so sending it elsewhere cannot bill twice."""
    if isinstance(error, _NEVER_CONNECTED):
        return True
    return error is not None and never_connected(error.__cause__)


def retry_after_in(headers: Mapping[str, str]) -> float:
    """The seconds that an upstream asks to be left alone for; 0 if it does not say."""
    wait = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(headers.get("retry-after-ms", "") or 0) / 1000 or float(wait))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(wait).timestamp() - time.time())
    return 0.0
