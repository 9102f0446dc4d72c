"""What passes through the gateway, in both directions."""

import asyncio
import gzip
import json

import pytest
import zstandard

from tests.gateway import KEY
from tests.router.bodies import CHAT, PERSONA, chat_body, history, messages_body
from tests.support import eventually
from warmline_cli.simulator import Drop, Fail, SimulatedProvider, Stall, StreamError

ATTRIBUTION = "x-anthropic-billing-header: cc_version=2.1.100; cch={};"


async def test_every_spelling_of_the_endpoint_and_either_key_header_work(start_gateway):
    gateway = await start_gateway()
    for path in ("/v1/messages", "/messages", "/v1/messages?beta=true", "/v1/v1/messages/"):
        for header in ({"x-api-key": KEY}, {"authorization": f"Bearer {KEY}"}):
            assert (await gateway.post(messages_body(), path, header, key=None)).status_code == 200
            arrived = gateway.provider.received[-1]
            assert (arrived.path, arrived.query) == ("/v1/messages", path.partition("?")[2])
            assert header.items() <= arrived.headers.items()


async def test_unknown_betas_fields_and_headers_arrive_but_cookies_and_our_own_do_not(start_gateway):
    gateway = await start_gateway()
    passing = {"anthropic-beta": "never-seen-2031-01-01", "x-new-thing": "yes"}
    stopping = {"cookie": "a=b", "x-warmline-session": "s", "x-hop": "1", "connection": "x-hop"}
    await gateway.post(messages_body(never_seen={"b": 1, "a": 2}), headers=passing | stopping)
    arrived = gateway.provider.received[-1]
    assert b'"never_seen":{"b":1,"a":2}' in arrived.raw
    assert passing.items() <= arrived.headers.items()
    assert not stopping.keys() & arrived.headers.keys()


@pytest.mark.parametrize("status", [401, 413, 429, 529])
async def test_an_upstream_error_reaches_the_client_unchanged_and_is_not_retried(start_gateway, status):
    gateway = await start_gateway()
    gateway.provider.script(
        Fail(status, headers={"retry-after": "7", "set-cookie": "a=b"}, body=b'{"odd": 1}')
    )
    response = await gateway.post(messages_body(stream=True))
    assert (response.status_code, response.content) == (status, b'{"odd": 1}')
    assert response.headers["retry-after"] == "7"
    assert "set-cookie" not in response.headers
    assert len(gateway.provider.received) == 1


async def test_a_chat_client_gets_a_messages_error_in_its_own_format(start_gateway):
    gateway = await start_gateway(mode="anthropic-bp")
    gateway.provider.script(Fail(429, "Slow down."))
    response = await gateway.post(chat_body(), CHAT)
    assert (response.status_code, response.json()["error"]["message"]) == (429, "Slow down.")
    assert "type" not in response.json()


async def test_a_chat_clients_markers_survive_translation(start_gateway):
    gateway = await start_gateway(mode="anthropic-bp")
    marked = [{"type": "text", "text": PERSONA, "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    body = chat_body(messages=[{"role": "system", "content": marked}, *history(1)])
    await gateway.post(body, CHAT)
    second = await gateway.post(body, CHAT)
    assert gateway.provider.usages[0].written_1h > 2500
    assert second.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 2500


async def test_a_reminder_in_mid_chat_stays_in_place(start_gateway):
    gateway = await start_gateway(mode="anthropic-bp")
    await gateway.post(chat_body(), CHAT)
    later = chat_body(2)
    later["messages"].insert(3, {"role": "system", "content": "Remember the teapot."})
    await gateway.post(later, CHAT)
    arrived = gateway.provider.received[-1]
    assert "teapot" not in json.dumps(arrived.body["system"])
    assert "teapot" in json.dumps(arrived.body["messages"][2])
    assert arrived.usage.read > 2500


async def test_the_attribution_line_is_kept_for_claude_and_kept_from_other_vendors(start_gateway):
    gateway = await start_gateway()
    for turn in (1, 2):
        line = ATTRIBUTION.format(turn)
        system = [{"type": "text", "text": line}, {"type": "text", "text": PERSONA}]
        responses = {"model": "gpt-4o", "instructions": f"{line}\n{PERSONA}", "input": "Hello"}
        chat = chat_body(model="deepseek-chat", messages=[{"role": "system", "content": system}, *history(1)])
        await gateway.post(messages_body(system=system))
        await gateway.post(messages_body(system=system, model="glm-5"))
        await gateway.post(responses, "/v1/responses")
        await gateway.post(chat, CHAT)
        claude, *others = gateway.provider.received[-4:]
        assert claude.body["system"][0] == {"type": "text", "text": line}
        assert [b"billing-header" in each.raw for each in others] == [False] * 3
    assert all(each.usage.read > 2500 for each in others)


@pytest.mark.parametrize("asks", [False, True])
async def test_streamed_usage_is_asked_for_and_shown_only_to_clients_that_want_it(start_gateway, asks):
    gateway = await start_gateway()
    options = {"stream_options": {"include_usage": True}} if asks else {}
    response = await gateway.post(chat_body(model="gpt-4o", stream=True, **options), CHAT)
    assert gateway.provider.received[-1].body["stream_options"] == {"include_usage": True}
    assert ("prompt_tokens" in response.text) == asks
    assert response.text.endswith("data: [DONE]\n\n")


async def test_chunks_are_relayed_while_the_upstream_is_still_silent(start_gateway):
    gateway = await start_gateway()
    gateway.provider.script(stall := Stall(after_chunks=1))
    async with gateway.http.stream("POST", "/v1/messages", json=messages_body(stream=True)) as response:
        chunks = response.aiter_raw()
        assert b"message_start" in await anext(chunks)
        stall.release()
        assert b"message_stop" in b"".join([chunk async for chunk in chunks])


@pytest.mark.parametrize("after_chunks", [0, 2])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_cancels_the_upstream_call(start_gateway, stream, after_chunks):
    gateway = await start_gateway()
    gateway.provider.script(stall := Stall(after_chunks=after_chunks))
    asking = asyncio.create_task(gateway.post(messages_body(stream=stream)))
    await eventually(stall.reached.is_set)
    asking.cancel()
    await eventually(lambda: gateway.provider.received[-1].disconnected)


@pytest.mark.parametrize(("service", "method"), [("summarizer", "get_context"), ("assembler", "assemble")])
async def test_nothing_is_sent_for_a_client_that_left_while_a_service_was_slow(
    start_gateway, service, method
):
    gateway, reached, abandoned = await start_gateway(), asyncio.Event(), asyncio.Event()

    async def stall(request, caller):
        reached.set()
        try:
            await asyncio.Event().wait()
        finally:
            abandoned.set()

    setattr(gateway.services[service], method, stall)
    asking = asyncio.create_task(gateway.post(messages_body()))
    await reached.wait()
    asking.cancel()
    await asyncio.wait_for(abandoned.wait(), 10)  # Well before the service's own deadline.
    await gateway.settle()
    assert not gateway.provider.received


async def test_a_client_that_leaves_cancels_the_fallback_call_too(start_gateway):
    gateway = await start_gateway(router={"fallback_models": {"*": "claude-haiku-4-5"}})
    gateway.provider.script(Fail(529), Stall(after_chunks=1))
    async with gateway.http.stream("POST", "/v1/messages", json=messages_body(stream=True)) as response:
        assert response.headers["x-warmline-fallback"] == "claude-haiku-4-5"
    await eventually(lambda: gateway.provider.received[-1].disconnected)


@pytest.mark.parametrize("fault", [Drop(after_chunks=3), StreamError(after_chunks=3), Stall(after_chunks=3)])
async def test_a_stream_that_breaks_ends_in_an_error_event_and_is_not_retried(start_gateway, fault):
    gateway = await start_gateway(router={"upstream_timeout_seconds": 3 if isinstance(fault, Stall) else 60})
    gateway.provider.script(fault)
    response = await gateway.post(messages_body(stream=True))
    assert "event: error" in response.text
    assert len(gateway.provider.received) == 1


async def test_a_request_that_the_upstream_read_and_dropped_is_not_sent_again(start_gateway):
    gateway = await start_gateway()
    await gateway.post(messages_body())
    gateway.provider.script(Drop())
    assert (await gateway.post(messages_body(2))).status_code == 503
    assert len(gateway.provider.received) == 2


async def test_a_connection_that_went_stale_fails_no_request(start_gateway, cleanup, monkeypatch):
    monkeypatch.setattr(
        "warmline.upstreams.network._STALE_SECONDS", 60
    )  # However late a busy machine sees the reset.
    answered = []

    async def answer_once(reader, writer):
        """Promises to keep the connection, then closes it with the next request unread."""
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        answered.append(await reader.readexactly(int(head.split(b"content-length:")[1].split()[0])))
        writer.transport.pause_reading()
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}")
        await asyncio.sleep(0.1)
        writer.close()

    server = await cleanup.enter_async_context(await asyncio.start_server(answer_once, "127.0.0.1", 0))
    gateway = await start_gateway(
        upstreams=[{"url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"}]
    )
    assert [(await gateway.post(messages_body())).status_code for _ in range(3)] == [200] * 3
    assert len(answered) == 3


async def test_a_redirect_is_neither_followed_nor_passed_on(start_gateway, cleanup):
    gateway, elsewhere = await start_gateway(), SimulatedProvider()
    url = await cleanup.enter_async_context(elsewhere.serving())
    gateway.provider.script(Fail(307, headers={"location": f"{url}/v1/messages"}))
    response = await gateway.post(messages_body())
    assert "redirects" in response.json()["error"]["message"]
    assert not elsewhere.received


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
async def test_compressed_bodies_are_read_up_to_the_size_limit(start_gateway, encoding, compress):
    gateway = await start_gateway()
    bodies = (compress(json.dumps(messages_body()).encode()), compress(b" " * (33 << 20)), b"not compressed")
    responses = [
        await gateway.http.post("/v1/messages", content=body, headers={"content-encoding": encoding})
        for body in bodies
    ]
    assert [response.status_code for response in responses] == [200, 413, 400]


async def test_bad_bodies_get_an_error_in_the_clients_own_format(start_gateway):
    gateway = await start_gateway()
    deep = b'{"model": "m", "messages": [], "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    bad = [b"", b"{", b"[]", b"\xff", b'{"model": 5, "messages": []}', b'{"model": "m", "messages": 5}', deep]
    for body, status in [*((body, 400) for body in bad), (b" " * (33 << 20), 413)]:
        for path, fields in (("/v1/messages", {"type", "error"}), (CHAT, {"error"})):
            response = await gateway.http.post(path, content=body)
            assert (response.status_code, response.json().keys()) == (status, fields)
    assert not gateway.provider.received


async def test_a_bypassed_request_goes_byte_for_byte(start_gateway):
    gateway = await start_gateway()
    body = json.dumps(chat_body(stream=True), indent=3).encode()
    await gateway.http.post(CHAT, content=body, headers={"x-warmline-bypass": "true"})
    assert gateway.provider.received[-1].raw == body
