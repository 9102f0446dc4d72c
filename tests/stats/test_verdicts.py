"""Each verdict, provoked through a real gateway and the simulated provider."""

import pytest
from pytest import approx

from tests.stats.chats import Chat
from tests.support import START, prose
from warmline.clock import VirtualClock
from warmline.v1.common_pb2 import Verdict
from warmline.verdicts import VERDICTS
from warmline_cli.simulator import Quirks, SimulatedProvider
from warmline_cli.simulator.app import flat_price

CHAT = "/v1/chat/completions"


@pytest.fixture
def start_chat(start_gateway):
    async def start(provider=None, settings=None, **chat):
        clock = VirtualClock(START)
        simulated = SimulatedProvider(clock.now, **provider or {})
        return Chat(await start_gateway(simulated, clock=clock, **settings or {}), **chat)

    return start


def bill(chat):
    return sum(flat_price("", usage) for usage in chat.gateway.provider.usages)


def test_every_verdict_has_a_label_and_a_remedy():
    assert all(all(VERDICTS[verdict]) for verdict in Verdict.values())


async def test_a_chat_builds_then_hits_and_its_cost_is_the_providers_bill(start_chat):
    chat = await start_chat()
    await chat.say()
    assert (await chat.latest())["verdict"] == "building"
    assert (await chat.stats())["totals"]["saved_usd"] < 0
    await chat.talk(2)
    assert (await chat.latest())["verdict"] == "hit"
    totals = (await chat.stats())["totals"]
    assert totals["cost_usd"] == approx(bill(chat))
    assert totals["added_usd"] == totals["saved_usd"] > 0


async def test_a_long_pause_is_expired_and_its_cost_is_shown(start_chat):
    chat = await (await start_chat(settings={"ttl": "5m"})).talk(2)
    await chat.pause(900)
    await chat.say()
    latest = await chat.latest()
    assert (latest["verdict"], latest["detail"]) == ("expired", "idle for 15 min")
    assert latest["lost_usd"] == approx(6900 * 3.45e-6, rel=0.1)


@pytest.mark.parametrize(
    ("ttl", "pause", "advice"),
    [
        ("5m", 400, "use `--keep-warm`."),
        ("5m", 3000, "use `--ttl 1h`."),
        ("5m", 4200, "use `--ttl 1h` with `--keep-warm`."),
        ("1h", 4200, "bought for an hour. To outlast a pause like this, use `--keep-warm`."),
        ("1h", 200_000, "Nothing to change"),
    ],
)
async def test_the_remedy_for_an_expiry_fits_what_was_bought_and_the_pause(start_chat, ttl, pause, advice):
    chat = await (await start_chat(settings={"ttl": ttl})).talk(1)
    await chat.pause(pause)
    await chat.say()
    remedy = (await chat.stats())["recent"][0]["remedy"]
    assert advice in remedy and ("would have saved about $" in remedy) == ("`" in advice)


async def test_a_remedy_saves_what_it_says(start_chat, tmp_path):
    short, long = [
        await start_chat(settings={"ttl": ttl, "data_dir": tmp_path / ttl}) for ttl in ("5m", "1h")
    ]
    for chat in (short, long):
        await chat.say(tokens=20)
        await chat.pause(3000)
        await chat.say(tokens=20)
    promised = (await short.stats())["recent"][0]["remedy"].partition("$")[2].split()[0]
    assert float(promised) == approx(bill(short) - bill(long), rel=0.1)


async def test_observed_and_bypassed_requests_say_so_and_why_they_missed(start_chat, tmp_path):
    observed, bypassed = (
        await start_chat(settings={"observe": True}),
        await start_chat(settings={"data_dir": tmp_path / "b"}),
    )
    bypassed.headers["x-warmline-bypass"] = "1"
    for chat, verdict in ((observed, "observed"), (bypassed, "bypassed")):
        latest = await (await chat.talk(2)).latest()
        assert latest["verdict"] == verdict and "the client set no cache markers" in latest["detail"]
    assert "with Warmline: hit" in (await observed.latest())["detail"]


async def test_a_short_prompt_is_under_the_minimum(start_chat):
    chat = await (await start_chat(tokens=100)).talk(1)
    assert (await chat.latest())["verdict"] == "under_minimum"


@pytest.mark.parametrize("part", ["tools", "system", "history", "settings"])
async def test_a_changed_prefix_names_what_changed(start_chat, part):
    chat = await start_chat(tokens=1500)
    chat.headers["x-warmline-session"] = "one"
    chat.fields["tools"] = [{"name": "look", "description": "Looks.", "input_schema": {"type": "object"}}]
    await chat.talk(4)
    match part:
        case "tools":
            chat.fields["tools"][0]["description"] = "Looks closely."
        case "system":
            chat.system = prose(1500, "another")
        case "history":
            chat.messages[1]["content"] = "Edited."
        case "settings":
            chat.fields["tool_choice"] = {"type": "any"}
    await chat.talk(1)
    latest = await chat.latest()
    assert latest["verdict"] == "prefix_changed"
    assert part in latest["detail"]
    assert latest["lost_usd"] > 0


async def test_dropping_the_oldest_messages_is_window_sliding(start_chat):
    chat = await (await start_chat(tokens=1500)).talk(5)
    for _ in range(4):
        del chat.messages[:2]
        await chat.talk(1)
    assert (await chat.latest())["verdict"] == "window_sliding"


@pytest.mark.parametrize(
    ("quirk", "verdict"),
    [
        ("ignore_markers", "markers_ignored"),
        ("refuse_markers", "host_downgraded"),
        ("hide_cache_usage", "usage_not_reported"),
    ],
)
async def test_a_relays_quirk_is_named_and_no_saving_is_claimed(start_chat, quirk, verdict):
    chat = await (await start_chat({"quirks": Quirks(**{quirk: True})})).talk(2)
    assert (await chat.latest())["verdict"] == verdict
    assert (await chat.stats())["totals"]["saved_usd"] == (None if quirk == "hide_cache_usage" else 0)


async def test_a_turn_that_reaches_another_backend_is_routing_drift(start_chat):
    chat = await start_chat({"flavour": "openrouter", "backends": 4})
    chat.headers["x-warmline-session"] = "one"
    for pin in ("here", "there"):
        chat.fields["session_id"] = pin
        await chat.talk(1)
    assert (await chat.latest())["verdict"] == "routing_drift"
    assert (await chat.stats())["totals"]["saved_usd"] < 0


async def test_new_opening_messages_change_openrouters_hash(start_chat):
    chat = await start_chat(
        {"flavour": "openrouter"}, {"mode": "or-blocks"}, model="anthropic/claude-sonnet-4.6", path=CHAT
    )
    chat.headers["x-warmline-session"] = "one"
    await chat.talk(2)
    chat.system = prose(6000, "another")
    await chat.talk(1)
    assert (await chat.latest())["verdict"] == "openrouter_hash_changed"
    assert (await chat.stats())["totals"]["cost_usd"] == approx(bill(chat))


async def test_prompts_that_never_come_back_are_not_worth_writing(start_chat):
    first = await start_chat()
    for seed in range(25):
        await Chat(first.gateway, tokens=1500, seed=seed).say()
        await first.pause(4000)
    assert (await first.latest())["verdict"] == "not_worth_writing"


async def test_claude_over_a_mode_without_markers_is_not_called_building_for_ever(start_chat):
    chat = await (await start_chat(path=CHAT)).talk(2)
    assert (await chat.latest())["verdict"] == "markers_ignored"


async def test_an_automatic_cache_that_misses_a_warm_prefix_is_routing_drift(start_chat):
    chat = await (await start_chat({"flavour": "openai", "backends": 4}, model="gpt-4o", path=CHAT)).talk(2)
    assert (await chat.latest())["verdict"] == "routing_drift"


async def test_the_rewrite_after_a_summary_is_not_blamed_on_the_client(start_chat):
    chat = await start_chat(settings={"summaries": {"threshold_tokens": 8000}}, tokens=1500)
    chat.gateway.provider.reply = lambda _: prose(200)
    recent = (await (await chat.talk(16)).stats())["recent"]
    verdicts = {call["record"].get("verdict") for call in recent}
    assert "summarised" in verdicts and "prefix_changed" not in verdicts


async def test_a_new_day_after_a_long_pause_is_expired(start_chat, tmp_path):
    (daily := tmp_path / "gateway-bp2-daily.txt").write_text("It is Monday.")
    chat = await (await start_chat(settings={"ttl": "5m"})).talk(2)
    daily.write_text("It is Tuesday.")
    await chat.pause(900)
    await chat.say()
    assert b"Tuesday" in chat.gateway.provider.received[-1].raw
    assert (await chat.latest())["verdict"] == "expired"


async def test_a_provider_that_caches_by_itself_is_not_credited_to_warmline(start_chat):
    chat = await (await start_chat({"flavour": "openai"}, model="gpt-4o", path=CHAT)).talk(3)
    totals = (await chat.stats())["totals"]
    assert totals["saved_usd"] > 0
    assert totals["added_usd"] == 0


async def test_a_client_that_caches_well_is_not_credited_to_warmline(start_chat):
    chat = await start_chat()
    chat.fields["cache_control"] = {"type": "ephemeral"}
    totals = (await (await chat.talk(3)).stats())["totals"]
    assert totals["saved_usd"] > 0
    assert totals["added_usd"] == 0


async def test_a_client_that_marks_only_its_system_text_credits_warmline_with_the_history(
    start_chat, tmp_path
):
    managed = await start_chat()
    direct = await start_chat(settings={"observe": True, "data_dir": tmp_path / "direct"})
    for chat in (managed, direct):
        chat.system = [{"type": "text", "text": chat.system, "cache_control": {"type": "ephemeral"}}]
        await chat.talk(8)
    totals = (await managed.stats())["totals"]
    assert totals["saved_usd"] > totals["added_usd"] > 0
    assert totals["added_usd"] == approx(bill(direct) - bill(managed), rel=0.05)


async def test_a_stored_answer_claims_only_what_the_providers_cache_would_not_have_saved(start_chat):
    chat = await start_chat({"flavour": "openai"}, model="gpt-4o", path=CHAT)
    chat.headers["x-warmline-answers"] = "exact"
    await chat.say()
    del chat.messages[:]
    chat.turns = 0
    await chat.say()
    latest = await chat.latest()
    assert (latest["layer"], latest["cost_usd"]) == ("result", 0)
    assert latest["saved_usd"] > latest["added_usd"] > 0


async def test_observing_changes_nothing_and_estimates_what_would_have_been_saved(start_chat, tmp_path):
    observed = await (await start_chat(settings={"observe": True})).talk(6)
    managed = await (await start_chat(settings={"data_dir": tmp_path / "managed"})).talk(6)
    assert not any(b"cache_control" in request.raw for request in observed.gateway.provider.received)
    totals = (await observed.stats())["totals"]
    assert (totals["saved_usd"], totals["added_usd"]) == (0, 0)
    assert totals["estimated_would_add_usd"] == approx(bill(observed) - bill(managed), rel=0.05)
    page = (await observed.gateway.http.get("/cache-stats")).text
    assert "estimate" in page.partition("Warmline would save")[2].partition("</div>")[0]


@pytest.mark.parametrize(("last_pause", "is_gain"), [(900, True), (20, False)])
async def test_the_hour_bought_for_a_client_is_credited_and_charged(start_chat, last_pause, is_gain):
    gateway = (chat := await start_chat()).gateway
    chat.fields["cache_control"] = {"type": "ephemeral"}
    for _ in range(6):
        await chat.pause(900)
        await chat.say()
    before = (await gateway.totals())["added_usd"]
    await chat.pause(last_pause)
    await chat.say()

    usage = gateway.provider.usages[-1]
    spared, premium = usage.read * (1.25 - 0.1) * is_gain, usage.written_1h * (2 - 1.25)
    assert usage.read and usage.written_1h
    added = (await gateway.totals())["added_usd"] - before
    assert added == approx((spared - premium) * 3e-6, rel=0.02)
