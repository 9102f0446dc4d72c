"""A router and its services on separate sockets: TLS, start-up, and usage while stats is away."""

import asyncio
import datetime
import ipaddress
import ssl

import grpc
import pytest
import uvloop
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.gateway import Gateway
from tests.router.bodies import messages_body
from tests.router.test_healing import complete
from tests.support import eventually, free_port
from warmline.errors import Misconfigured, TimedOut, Unavailable
from warmline.runtime import open_runtime
from warmline.settings import Settings
from warmline.upstreams.client import UpstreamClient
from warmline.v1.stats_pb2 import GetPageRequest
from warmline.v1.stats_pb2_grpc import StatsServiceStub
from warmline_cli.serving.servers import serving
from warmline_cli.serving.wiring import build_router
from warmline_cli.simulator import SimulatedProvider


@pytest.fixture
def start(start_runtime, cleanup):
    """Starts the router or stats. The other services' addresses lead to ports that nothing listens on."""
    ports = {name: free_port() for name in ("assembler", "summarizer", "stats", "answers")}

    async def start(role, **cluster):
        provider = SimulatedProvider()
        runtime = await start_runtime(
            transport=provider.transport(),
            upstreams=[{"url": "http://relay.test"}],
            http_port=0,
            grpc_port=ports.get(role, 0),
            cluster={name: f"127.0.0.1:{port}" for name, port in ports.items()} | cluster,
        )
        running = await cleanup.enter_async_context(serving(runtime, role))
        return Gateway(running.url, running.grpc_address, provider, cleanup)

    return start


async def requests_counted(gateway):
    response = await gateway.http.get("/cache-stats.json")
    return response.json()["totals"]["requests"] if response.status_code == 200 else 0


async def test_spooled_usage_is_encrypted_and_arrives_once_through_any_router(start, tmp_path):
    first = await start("router")
    assert (await first.post(messages_body(), headers={"x-warmline-session": "planted"})).status_code == 200
    [spooled] = await eventually(lambda: list(tmp_path.glob("usage-spool/*.usage")))
    batch = spooled.read_bytes()
    assert b"planted" not in batch
    spooled.with_stem("again").write_bytes(batch)
    spooled.with_stem("damaged").write_bytes(batch[:5])
    await start("stats")
    second = await start("router")
    await eventually(lambda: [path.name for path in tmp_path.glob("usage-spool/*")] == ["damaged.unreadable"])
    assert await eventually(lambda: requests_counted(second)) == 1


async def test_a_router_that_stops_offers_its_spool_to_a_stats_that_has_just_stalled(tmp_path):
    arrived, upstreams = [], [{"url": "http://relay.test"}]

    async def stall_once(request, caller):
        arrived.append(len(request.records))
        if len(arrived) == 1:
            raise TimedOut("it did not answer in time")

    settings = Settings(data_dir=tmp_path, upstreams=upstreams)
    async with open_runtime(settings, transport=SimulatedProvider().transport()) as runtime:
        router = build_router(runtime)
        router.services.stats.record_usage = stall_once
        await complete(router, messages_body())
        await eventually(lambda: any(tmp_path.glob("usage-spool/*.usage")))
    assert arrived == [1, 1] and not any(tmp_path.glob("usage-spool/*"))


def self_signed(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=warmline"), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return {"tls_ca": folder / "cert.pem", "tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"}


async def test_with_mutual_tls_a_service_answers_the_router_and_no_caller_without_a_certificate(
    start, tmp_path
):
    tls = self_signed(tmp_path)
    stats, router = await start("stats", **tls), await start("router", **tls)
    await router.post(messages_body())
    assert await eventually(lambda: requests_counted(router)) == 1
    trusting = grpc.ssl_channel_credentials(tls["tls_ca"].read_bytes())
    async with grpc.aio.secure_channel(stats.grpc_address, trusting) as anonymous:
        for channel in (anonymous, stats.channel):
            with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                await StatsServiceStub(channel).GetPage(GetPageRequest())


async def test_a_service_on_its_own_refuses_to_start_without_a_master_key(tmp_path):
    with pytest.raises(Misconfigured, match="WARMLINE_MASTER_KEY"):
        async with open_runtime(Settings(data_dir=tmp_path), split=True):
            pass


async def test_a_port_that_is_taken_stops_start_up_and_names_the_setting(start_gateway):
    gateway = await start_gateway()
    for setting, address in (("http_port", gateway.url), ("grpc_port", gateway.grpc_address)):
        with pytest.raises(Misconfigured, match=setting):
            await start_gateway(**{setting: int(address.rpartition(":")[2])})


def test_an_upstream_is_reached_over_tls_only_if_its_certificate_is_trusted(tmp_path, monkeypatch):
    tls, context = self_signed(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls["tls_cert"], tls["tls_key"])

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\nping")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\npong")
        writer.close()

    async def ask():
        server, provider = await asyncio.start_server(answer, "127.0.0.1", 0, ssl=context), UpstreamClient()
        try:
            reply = await provider.send(
                f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}", {}, b"ping"
            )
            return await reply.read()
        finally:
            server.close()
            await provider.close()

    with pytest.raises(Unavailable, match="certificate"):
        uvloop.run(ask())
    monkeypatch.setenv("SSL_CERT_FILE", str(tls["tls_ca"]))
    assert uvloop.run(ask()) == b"pong"
