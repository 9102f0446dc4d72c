"""What Chat apps change from turn to turn, on every kind of upstream."""

import json

import pytest

from tests.support import START, prose
from warmline.clock import VirtualClock
from warmline_cli.simulator import SimulatedProvider

CARD, RULES = prose(1500, "card"), prose(1500, "rules")
UPSTREAMS = {
    "translated": ("relay", {"mode": "anthropic-bp"}, "claude-sonnet-4-5"),
    "openrouter": ("openrouter", {"mode": "or-blocks"}, "anthropic/claude-sonnet-4.5"),
    "breakpoints": ("openai", {"openai_cache_fields": True}, "gpt-5.6"),
    "converted": ("openrouter", {"mode": "or-blocks"}, "openai/gpt-5.6"),
    "automatic": ("openai", {}, "gpt-4o"),
}


def system(words):
    return {"role": "system", "content": words}


def clock_and_memories(turn, history):
    memories = "\n".join(prose(20, f"{turn} {number}") for number in range(3))
    return [
        system(f"Now: 09:{turn:02}:00\n{CARD}\n<memory_context>\n{memories}\n</memory_context>"),
        *history,
    ]


def lore_between_system_messages(turn, history):
    lore = [system(prose(60, f"lore {turn // 2}"))] if turn % 5 else []
    return [system(RULES), *lore, system(CARD), system("[Start a new chat]"), *history]


def note_and_closing_instruction(_, history):
    note, closing = system("[Author's note: rain.]"), system("Stay in character.")
    return [system(CARD), *history[:-4], note, *history[-4:], closing]


def instructions_before_the_newest_message(turn, history):
    return [system(CARD), *history[:-1], {"role": "user", "content": f"Today is day {turn}."}, history[-1]]


def retrieved_text(turn, history):
    question = f"<context>{prose(300, turn)}</context>\n{history[-1]['content']}"
    return [system(CARD), *history[:-1], {"role": "user", "content": question}]


def old_messages_rewritten_at_a_depth(_, history):
    old = [message | {"content": message["content"].upper()} for message in history[:-4]]
    return [system(CARD), *old, *history[-4:]]


HABITS = [
    clock_and_memories,
    lore_between_system_messages,
    note_and_closing_instruction,
    instructions_before_the_newest_message,
    retrieved_text,
    old_messages_rewritten_at_a_depth,
]


@pytest.mark.parametrize("upstream", UPSTREAMS)
@pytest.mark.parametrize("habit", HABITS)
async def test_reads_grow_with_the_chat_and_no_line_is_lost(start_gateway, habit, upstream):
    (flavour, settings, model), clock, history = UPSTREAMS[upstream], VirtualClock(START), []
    provider = SimulatedProvider(clock.now, flavour=flavour)
    gateway = await start_gateway(provider, upstreams=[settings], clock=clock)
    for turn in range(20):
        history.append({"role": "user", "content": prose(40, f"asks {turn}")})
        messages = habit(turn, history)
        response = await gateway.post({"model": model, "messages": messages}, "/v1/chat/completions")
        assert response.status_code == 200
        arrived = json.dumps(provider.received[-1].body)
        lines = (line for message in messages for line in message["content"].splitlines())
        assert all(json.dumps(line)[1:-1] in arrived for line in lines)
        history.append({"role": "assistant", "content": prose(500, f"answers {turn}")})
        await gateway.settle()
        await gateway.runtime.advance_to(clock.now() + 40)

    assert len(provider.received) == 20
    late = provider.usages[14:]
    reads = [usage.read for usage in late]
    assert reads == sorted(set(reads))
    assert all(usage.read > 3 * (usage.plain + usage.written) for usage in late)
