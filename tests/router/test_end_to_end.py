"""Official clients, through the gateway, to the simulated provider."""

import asyncio
import logging
import re
import signal

import pytest

from tests.gateway import METADATA
from tests.router.bodies import CHAT, CLAUDE, PERSONA, chat_body, history, messages_body
from tests.support import eventually, prose
from warmline.v1.common_pb2 import ROLE_ASSISTANT, ROLE_USER, Conversation, Turn
from warmline.v1.router_pb2 import CompleteRequest, StreamRequest
from warmline_cli.simulator import SimulatedProvider, Stall

ANSWER = "This is a simulated reply."
MODELS = {"anthropic-bp": CLAUDE, "or-blocks": f"anthropic/{CLAUDE}", "oai-passthrough": "gpt-4o"}


async def by_anthropic(gateway, model, persona, turns):
    request = messages_body(turns, model=model, system=persona)
    if turns == 1:
        return (await gateway.anthropic.messages.create(**request)).content[0].text
    async with gateway.anthropic.messages.stream(**request) as stream:
        return await stream.get_final_text()


async def by_openai(gateway, model, persona, turns):
    request = {"model": model, "messages": [{"role": "system", "content": persona}, *history(turns)]}
    if turns == 1:
        return (await gateway.openai.chat.completions.create(**request)).choices[0].message.content
    chunks = await gateway.openai.chat.completions.create(**request, stream=True)
    return "".join([choice.delta.content or "" async for chunk in chunks for choice in chunk.choices])


async def by_stub(gateway, model, persona, turns):
    roles = {"user": ROLE_USER, "assistant": ROLE_ASSISTANT}
    said = [Turn(role=roles[each["role"]], text=each["content"]) for each in history(turns)]
    chat = Conversation(model=model, persona=persona, history=said, volatile=[f"Turn {turns}."])
    if turns == 1:
        return (await gateway.router.Complete(CompleteRequest(conversation=chat), metadata=METADATA)).text
    parts = [
        part async for part in gateway.router.Stream(StreamRequest(conversation=chat), metadata=METADATA)
    ]
    assert parts[0].status == 200 and parts[-1].usage.read_tokens > 2500
    return "".join(re.findall(r'"(?:text|content)":"(.*?)"', b"".join(part.data for part in parts).decode()))


async def check_all_modes(start, cleanup):
    providers = {
        "anthropic-bp": SimulatedProvider(backends=3),
        "or-blocks": SimulatedProvider(flavour="openrouter", backends=3),
        "oai-passthrough": SimulatedProvider(flavour="openai"),
    }
    upstreams = [
        {"url": await cleanup.enter_async_context(provider.serving()), "mode": mode, "models": [MODELS[mode]]}
        for mode, provider in providers.items()
    ]
    gateway, calls = await start(upstreams), 0
    for mode, provider in providers.items():
        for client in (
            (by_openai, by_stub) if mode == "oai-passthrough" else (by_anthropic, by_openai, by_stub)
        ):
            persona = prose(3000, seed=f"{mode} {client.__name__}")
            for turns in (1, 2):
                assert await client(gateway, MODELS[mode], persona, turns) == ANSWER
                assert (provider.usages[-1].read > 2500) == (turns == 2), (mode, client)
                calls += 1
            sent = provider.received[-1].body
            assert ("metadata" in sent, "session_id" in sent) == (mode == "anthropic-bp", mode == "or-blocks")
    await eventually(lambda: has_counted(gateway, calls))
    return gateway, providers["anthropic-bp"], calls


async def has_counted(gateway, requests):
    response = await gateway.http.get("/cache-stats.json")
    return response.status_code == 200 and response.json()["totals"]["requests"] == requests


async def test_sdks_and_stubs_hit_from_the_second_turn_in_every_mode(start_gateway, cleanup):
    await check_all_modes(lambda upstreams: start_gateway(upstreams=upstreams), cleanup)


async def test_separate_processes_do_the_same_outlive_each_other_and_stop_gracefully(
    start_processes, cleanup
):
    gateway, provider, calls = await check_all_modes(
        lambda upstreams: start_processes(upstreams=upstreams, split=True), cleanup
    )
    router, *others = gateway.processes.values()
    assert "HIT 9" in router.log()

    for process in others:
        assert (await gateway.http.get(f"{process.url}/readyz")).status_code == 200
        process.kill()
    assert await by_stub(gateway, CLAUDE, PERSONA, 1) == ANSWER
    assert b"Turn 1." in provider.received[-1].raw
    assert await gateway.metric('warmline_router_degraded_total{service="assembler"}') == 1
    await gateway.processes["stats"].start()
    await eventually(lambda: has_counted(gateway, calls + 1))

    provider.script(stall := Stall(after_chunks=2))
    streaming = asyncio.create_task(by_anthropic(gateway, CLAUDE, PERSONA, 2))
    await eventually(stall.reached.is_set)
    router.signal(signal.SIGTERM)
    await eventually(lambda: "Stopping" in router.log())
    stall.release()
    assert await streaming == ANSWER
    assert await asyncio.to_thread(router.popen.wait) == 0


async def test_a_relay_with_several_backends_reads_only_when_pinned(start_gateway):
    gateway = await start_gateway(SimulatedProvider(backends=4))
    for turns in (1, 2, 3):
        marked = messages_body(turns, system=prose(3000, seed=7), cache_control={"type": "ephemeral"})
        await gateway.post(marked, headers={"x-warmline-bypass": "on"})
    for turns in (1, 2, 3):
        await gateway.post(messages_body(turns))
    assert [usage.read > 0 for usage in gateway.provider.usages] == [False] * 4 + [True] * 2
    assert all(usage.written for usage in gateway.provider.usages)


async def read_shares(gateway, volatile):
    tools = [
        {"name": name, "description": prose(400, name), "input_schema": {"type": "object"}} for name in "ba"
    ]
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": prose(350, index)} for index in range(107)
    ]
    for length in (101, 103, 105, 107):
        recalled = (
            f"<gateway_volatile_context>{length} o'clock. {prose(450, -length)}</gateway_volatile_context>"
        )
        system = prose(12_000) + ("\n" + recalled if volatile else "")
        await gateway.post(messages_body(system=system, tools=tools, messages=messages[:length]))
    totals = [(usage.read, usage.read + usage.plain + usage.written) for usage in gateway.provider.usages[1:]]
    assert all(48_000 < total < 55_000 for _, total in totals)
    return [read / total for read, total in totals]


async def test_a_long_companion_chat_reads_96_percent_in_the_classic_layout_and_more_by_default(
    start_gateway, tmp_path
):
    shares = {}
    for layout in ("classic", "default"):
        (folder := tmp_path / layout).mkdir()
        (folder / "gateway-bp2-daily.txt").write_text("Today is market day.\n" + prose(1500, 99))
        gateway = await start_gateway(SimulatedProvider(backends=3), layout=layout, data_dir=folder)
        shares[layout] = await read_shares(gateway, volatile=True)
        assert b"market day" in gateway.provider.received[-1].raw
    assert min(shares["classic"]) >= 0.96
    assert min(shares["default"]) > max(shares["classic"])


async def test_a_long_plain_chat_reads_98_percent(start_gateway):
    assert min(await read_shares(await start_gateway(), volatile=False)) >= 0.98


@pytest.mark.parametrize(
    ("mode", "path"), [("anthropic-bp", "/v1/messages"), ("anthropic-bp", CHAT), ("or-blocks", CHAT)]
)
async def test_a_streamed_call_costs_the_same_as_a_plain_one(start_gateway, mode, path):
    provider = SimulatedProvider(flavour="openrouter" if mode == "or-blocks" else "relay")
    gateway, costs = await start_gateway(provider, mode=mode, ttl="5m"), []
    for stream in (False, False, True):
        await gateway.post((chat_body if path == CHAT else messages_body)(stream=stream), path)
        await gateway.settle()
        costs.append((await gateway.totals())["cost_usd"])
    hit = provider.usages[-1]
    listed = (3 * hit.plain + 0.3 * hit.read + 3.75 * hit.written + 15 * hit.output) / 1e6
    assert hit.read > 2500
    assert [costs[1] - costs[0], costs[2] - costs[1]] == pytest.approx([listed] * 2, abs=2e-6)


async def test_responses_pass_through_with_their_usage_recorded(start_gateway):
    gateway = await start_gateway()
    reply = await gateway.openai.responses.create(model="gpt-4o", instructions=PERSONA, input="Hi")
    events = await gateway.openai.responses.create(
        model="gpt-4o", instructions=PERSONA, input="Hi", stream=True
    )
    assert (reply.output_text, [event.type async for event in events][-1]) == (ANSWER, "response.completed")
    await gateway.settle()
    totals = await gateway.totals()
    assert totals["requests"] == 2 and totals["saved_usd"] > 0


async def test_counting_tokens_describes_what_is_sent_and_changes_nothing(start_gateway, tmp_path):
    (tmp_path / "gateway-bp2-daily.txt").write_text(prose(500, 5))
    gateway = await start_gateway()
    counted = await gateway.anthropic.messages.count_tokens(model=CLAUDE, system=PERSONA, messages=history(2))
    assert "metadata" not in gateway.provider.received[-1].body
    await gateway.post(messages_body(2))
    usage = gateway.provider.usages[-1]
    assert counted.input_tokens == usage.plain + usage.written
    await gateway.settle()
    assert (await gateway.totals())["requests"] == 1


async def test_both_sdks_list_models(start_gateway):
    gateway = await start_gateway(mode="anthropic-bp")
    for client in (gateway.anthropic, gateway.openai):
        assert CLAUDE in [model.id async for model in client.models.list()]


async def test_each_request_logs_one_line_whatever_its_model_is_called(start_gateway, caplog):
    caplog.set_level(logging.INFO, "warmline.requests")
    gateway = await start_gateway()
    for turns in (1, 2):
        await gateway.post(messages_body(turns, model=f"{CLAUDE}\nforged line"))
    await gateway.settle()
    first, second = gateway.provider.usages
    miss, hit = [record.message for record in caplog.records if record.name == "warmline.requests"]
    assert miss.startswith(f"MISS (created {first.written}) building")
    assert re.match(rf"HIT 9\d% \({second.read}/{second.read + second.written + second.plain}\) hit", hit)
    assert "\n" not in miss + hit


async def test_observing_sends_the_clients_bytes_and_estimates_the_saving(start_gateway, caplog):
    caplog.set_level(logging.INFO, "warmline.requests")
    gateway = await start_gateway(observe=True)
    for turns in (1, 2, 3):
        response = await gateway.post(messages_body(turns))
        assert gateway.provider.received[-1].raw == response.request.content
    await gateway.settle()
    assert (await gateway.totals())["saved_usd"] == 0
    assert int(re.findall(r"would have read about (\d+)", caplog.text)[-1]) > 2500


async def test_after_sigterm_the_gateway_is_unready_but_answers_until_it_has_drained(start_processes):
    gateway = await start_processes(cluster={"drain_seconds": 600})
    gateway.processes["router"].signal(signal.SIGTERM)
    await eventually(lambda: "Stopping" in gateway.processes["router"].log())
    assert (await gateway.http.get("/readyz")).status_code == 503
    response = await gateway.post(messages_body())
    assert (response.status_code, response.headers["connection"]) == (200, "close")
    assert await gateway.processes["router"].stop() == -signal.SIGTERM
