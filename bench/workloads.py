"""Seeded workloads, each modelled on a habit of real clients. Text and timings are made up."""

from collections.abc import Callable, Iterator

from warmline.jsonio import Json, dumps
from warmline_cli.replay.made_up import DAY, HOUR, MINUTE, Dice, Request, body, clock_line, plainly, say

START = 1_796_112_000.0  # 2026-12-01 08:00 UTC.
MARKER = {"cache_control": {"type": "ephemeral"}}

Workload = Callable[[Dice], Iterator[Request]]


def text(words: str, **fields: object) -> Json:
    return {"type": "text", "text": words, **fields}


def companion(dice: Dice) -> Iterator[Request]:
    """A clock and recalled memories in the system prompt"""
    persona, tools = dice.document("Persona", 5000), dice.tools(6)
    memories = [dice.prose(30) for _ in range(80)]

    def shape(history: list[Json], at: float) -> Json:
        recalled = "\n".join(f"- {memory}" for memory in dice.sample(memories, dice.randint(3, 7)))
        system = f"{clock_line(at)}\n{persona}\n<memory_context>\n{recalled}\n</memory_context>"
        return body(system, history, tools=tools)

    return dice.chat(dice.sittings(START, 200), shape, earlier_tokens=20_000)


def roleplay(dice: Dice) -> Iterator[Request]:
    """A note four messages from the end, a closing instruction, regenerations"""
    card, note, closing = dice.document("Character", 3500), dice.prose(120), dice.prose(150)

    def shape(history: list[Json], _: float) -> Json:
        messages = [say(message["role"], [text(message["content"])]) for message in history]
        messages[-5]["content"].append(text(f"[Author's note: {note}]"))
        messages[-1]["content"].append(text(closing))
        return body(card, messages)

    times = dice.sittings(START, 200, pace=55, stay=16)
    return dice.chat(times, shape, earlier_tokens=8000, reply_tokens=420, regenerates=0.2)


def lore(dice: Dice, *, chinese: bool = False) -> Iterator[Request]:
    """Lore entries that come and go in the middle of the system prompt"""
    rules, card = (dice.document(title, 2000, chinese=chinese) for title in ("Rules", "Character"))
    entries = [f"[{dice.prose(dice.around(110), chinese=chinese)}]" for _ in range(24)]
    active: set[int] = set()

    def shape(history: list[Json], _: float) -> Json:
        active.difference_update([number for number in sorted(active) if dice.random() < 0.35])
        active.update(dice.sample(range(len(entries)), dice.randint(0, 2)))
        return body("\n".join([rules, *(entries[number] for number in sorted(active)), card]), history)

    return dice.chat(dice.sittings(START, 140, stay=14), shape, earlier_tokens=4000, chinese=chinese)


def lore_in_chinese(dice: Dice) -> Iterator[Request]:
    """The same, in Chinese"""
    return lore(dice, chinese=True)


def retrieval(dice: Dice) -> Iterator[Request]:
    """Retrieved text on the newest message, and side requests for titles and tags"""
    system = dice.document("Assistant", 1500)

    def shape(history: list[Json], _: float) -> Json:
        question = f"<context>\n{dice.prose(dice.around(1400, 0.3))}\n</context>\n{history[-1]['content']}"
        return body(system, [*history[:-1], say("user", question)])

    tasks = [f"### Task:\n{dice.prose(250)}" for _ in range(2)]
    for number in range(10):
        times = dice.sittings(START + number * 9 * HOUR, dice.randint(5, 20), pace=100, stay=20)
        for turn, request in enumerate(dice.chat(times, shape, reply_tokens=550)):
            yield request
            quoted = "\n".join(message["content"] for message in request.body["messages"][-4:])
            for task in tasks[: 1 if turn else 2]:
                side = body("", [say("user", f"{task}\n<chat>\n{quoted}\n</chat>")])
                yield Request(request.at + dice.uniform(8, 15), {k: v for k, v in side.items() if v})


def token_window(dice: Dice) -> Iterator[Request]:
    """The oldest messages fall off a 16K-token window"""
    card = dice.document("Character", 4000)

    def shape(history: list[Json], _: float) -> Json:
        while len(dumps(history)) > 4 * 16_000:
            history = history[2:]
        return body(card, history)

    return dice.chat(dice.sittings(START, 160, stay=14), shape, earlier_tokens=6000)


def seven_messages(dice: Dice) -> Iterator[Request]:
    """Only the newest seven messages are sent"""
    system = dice.document("Assistant", 2000)
    for number in range(8):
        times = dice.sittings(START + number * 11 * HOUR, dice.randint(8, 30), stay=20)
        yield from dice.chat(times, lambda history, _: body(system, history[-7:]), reply_tokens=600)


def stepped_cuts(dice: Dice) -> Iterator[Request]:
    """The history is cut to half whenever it reaches 80 messages"""
    system = dice.document("Assistant", 2000)

    def shape(history: list[Json], _: float) -> Json:
        return body(system, history[max(0, len(history) // 40 - 1) * 40 :])

    return dice.chat(dice.sittings(START, 160), shape, reply_tokens=400)


def long_chat(dice: Dice) -> Iterator[Request]:
    """One plain conversation that grows past 100K tokens"""
    shape = plainly(dice.document("Co-writer", 1500))
    return dice.chat(dice.sittings(START, 160), shape, earlier_tokens=24_000, reply_tokens=480)


def short_chats(dice: Dice) -> Iterator[Request]:
    """Many short chats that share a system prompt"""
    shape, at = plainly(dice.document("Assistant", 2500)), START
    for _ in range(60):
        at += dice.around(50 * MINUTE, 1.3)
        turns = 1 + int(dice.expovariate(1 / 3))
        yield from dice.chat(dice.sittings(at, turns, pace=110, stay=25), shape, reply_tokens=450)


def service(dice: Dice) -> Iterator[Request]:
    """One-off requests from three keys: a busy prompt, a rare one, and one that shares nothing"""
    for key, median_gap, shared, count in (
        ("busy", 40, 3000, 150),
        ("rare", 3 * HOUR, 3000, 25),
        ("unique", 90, 0, 60),
    ):
        instructions, at = dice.document("Instructions", shared), START
        for _ in range(count):
            at += dice.around(median_gap, 1.1)
            yield Request(at, body(instructions, [say("user", dice.prose(dice.around(1500)))]), key)


def agent(dice: Dice) -> Iterator[Request]:
    """A tool loop whose thinking is bound to its prefix"""
    system, tools = dice.document("Agent", 3000), dice.tools(16, 250)
    fields = {"model": "claude-opus-5-5", "tools": tools, "thinking": {"type": "adaptive"}}
    for session in range(3):
        at, history = START + session * DAY, list[Json]()
        for _ in range(5):
            history.append(say("user", dice.prose(80)))
            for rounds_left in reversed(range(dice.randint(4, 16))):
                yield Request(at, body(system, list(history), **fields))
                history += _step(dice, calls_tool=rounds_left > 0)
                at += dice.around(7 * MINUTE if dice.random() < 0.03 else 9)
            at += dice.around(3 * MINUTE, 1.2)


def _step(dice: Dice, *, calls_tool: bool) -> list[Json]:
    thought = {"type": "thinking", "thinking": dice.prose(120), "signature": dice.randbytes(24).hex()}
    if not calls_tool:
        return [say("assistant", [thought, text(dice.prose(200))])]
    name = f"toolu_{dice.randbytes(8).hex()}"
    call = {"type": "tool_use", "id": name, "name": "tool_00", "input": {"query": dice.sentence()}}
    result = {"type": "tool_result", "tool_use_id": name, "content": dice.prose(dice.around(600, 0.9))}
    return [say("assistant", [thought, call]), say("user", [result])]


def self_marking(dice: Dice) -> Iterator[Request]:
    """A client that marks its system prompt and newest message itself, at 5m"""
    system = [text(dice.document("Assistant", 4000), **MARKER)]

    def shape(history: list[Json], _: float) -> Json:
        return body(system, [*history[:-1], say("user", [text(history[-1]["content"], **MARKER)])])

    return dice.chat(dice.sittings(START, 120), shape, earlier_tokens=4000)


WORKLOADS: dict[str, Workload] = {
    workload.__name__.replace("_", "-"): workload
    for workload in (
        *(companion, roleplay, lore, lore_in_chinese, retrieval, token_window, seven_messages),
        *(stepped_cuts, long_chat, short_chats, service, agent, self_marking),
    )
}
