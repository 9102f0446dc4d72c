"""The gateway's facts about each model, judged by the simulated provider's own table."""

import logging

import pytest

from tests.simulator.builders import text
from tests.support import START, prose
from warmline.clock import VirtualClock
from warmline_cli.simulator import SimulatedProvider
from warmline_cli.simulator.facts import facts_for

CLAUDE = [
    *("claude-sonnet-4-20250514", "claude-sonnet-4-5", "claude-sonnet-4-6", "claude-sonnet-5"),
    *("claude-opus-4-1", "claude-opus-4-5", "claude-opus-4-6", "claude-opus-4-7", "claude-opus-4-8"),
    *("claude-haiku-4-5-20251001", "claude-opus-5", "claude-fable-5", "claude-mythos-5"),
    *("claude-opus-5-5", "claude-sonnet-5-5", "claude-haiku-5-5", "claude-fable-5-1", "claude-mythos-5-2"),
]
OTHERS = ["gpt-4o", "gpt-5.6", "gpt-6.1", "gemini-2.5-pro", "gemini-3-pro", "deepseek-v4-pro"]
CHAT = "/v1/chat/completions"


@pytest.fixture
async def gateway(start_gateway, caplog):
    caplog.set_level(logging.INFO)
    clock = VirtualClock(START)
    upstream = {"system_messages": True}
    return await start_gateway(SimulatedProvider(clock.now), clock=clock, upstreams=[upstream], ttl="5m")


class Chat:
    """A conversation in the model's own dialect. Each has its own text, so that none warms another."""

    def __init__(self, gateway, model, tokens):
        self.gateway, self.model, self.messages = gateway, model, []
        self.persona = f"{model} {tokens}\n{prose(tokens)}"

    async def ask(self, note="", **fields):
        """What the provider received."""
        self.messages.append({"role": "user", "content": f"Go on, {self.model} {len(self.persona)}."})
        body = {"model": self.model, "max_tokens": 2000, "messages": self.messages} | fields
        system = self.persona + note
        if self.model in CLAUDE:
            answer = await self.gateway.post(body | {"system": system})
        else:
            body["messages"] = [{"role": "system", "content": system}, *self.messages]
            answer = await self.gateway.post(body, CHAT)
        assert answer.status_code == 200, answer.text
        self.messages.append({"role": "assistant", "content": answer.json().get("content", "Yes.")})
        await self.gateway.settle()
        return self.gateway.provider.received[-1]


def verdict(caplog):
    """The newest request's log line, up to its advice."""
    return [line for line in caplog.messages if line.startswith(("HIT", "MISS"))][-1].partition(". ")[0]


async def test_each_minimum_is_the_providers(gateway, caplog):
    for model in CLAUDE + OTHERS:
        minimum = facts_for(model).min_tokens
        await Chat(gateway, model, minimum * 3 // 4).ask()
        assert verdict(caplog).endswith(f"of {minimum} tokens"), model
        chat = Chat(gateway, model, minimum * 5 // 4)
        await chat.ask()
        assert (await chat.ask()).usage.read >= minimum, model


async def test_each_lifetime_is_the_providers(gateway, caplog):
    """A miss is put down to expiry just after the provider's lifetime, and not just before."""
    runtime, rules = gateway.runtime, gateway.provider.rules
    for model in ("claude-sonnet-4-6", "claude-opus-5-5", *OTHERS):
        lifetime = facts_for(model).lifetime
        for share, delay in ((1.1, 0), (0.9, lifetime)):
            chat, rules.readable_after = Chat(gateway, model, 5000 + delay), delay  # The delay forces a miss.
            await chat.ask()
            await runtime.advance_to(runtime.clock.now() + lifetime * share)
            assert (await chat.ask()).usage.read == 0, model
            assert ("expired" in verdict(caplog)) == (share > 1), model


async def test_no_model_refuses_or_overlooks_a_moved_note(gateway):
    """A note is replayed where thinking is bound to it, and is a system message where one is followed."""
    for model in CLAUDE:
        chat, facts = Chat(gateway, model, 5000), facts_for(model)
        for turn in range(3):
            note = f"\n<gateway_volatile_context>clock {turn}</gateway_volatile_context>"
            sent = await chat.ask(note, thinking={"type": "enabled", "budget_tokens": 1024})
        assert {each.status for each in gateway.provider.received} == {200}, model
        assert (b"clock 0" in sent.raw) == facts.binds_thinking, model
        roles = {message["role"] for message in sent.body["messages"]}
        assert ("system" in roles) == (facts.system_messages == "followed"), model


async def test_a_translated_request_has_only_settings_that_the_model_takes(start_gateway):
    gateway = await start_gateway(mode="anthropic-bp")
    for model in CLAUDE:
        body = {"model": model, "temperature": 0.5, "messages": [{"role": "user", "content": [text(5)]}]}
        await gateway.post(body, CHAT)
        sent = gateway.provider.received[-1]
        assert (sent.status, "temperature" in sent.body) == (200, facts_for(model).takes_sampling), model


MARKED = ["anthropic/claude-sonnet-4.6", "qwen/qwen3-max", "qwen/qwen3-coder-plus", "openai/gpt-5.6"]
UNMARKED = [
    *("moonshotai/kimi-k2.5", "z-ai/glm-4.7", "x-ai/grok-4.3", "minimax/minimax-m2.5"),
    *("deepseek/deepseek-v4-pro", "qwen/qwen3-235b-a22b"),
]


async def test_on_openrouter_each_model_has_its_makers_rules(start_gateway):
    gateway = await start_gateway(
        SimulatedProvider(flavour="openrouter"), upstreams=[{"provider": "openrouter"}]
    )
    for model in MARKED + UNMARKED:
        chat = Chat(gateway, model, 3000)
        sent = [await chat.ask() for _ in range(3)]
        assert sent[-1].usage.read > 2500 and len({each.body["session_id"] for each in sent}) == 1, model
        assert (b"cache_control" in sent[-1].raw) == (model in MARKED), model
        assert "claude" in model or not any("provider" in each.body for each in sent), model
