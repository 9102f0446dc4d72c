"""Whether a real model still finds an answer in system text once the gateway has moved that text.

Each question is asked twice, direct and through the gateway, after the same short chat. Its answer is in the
clock or among three recalled memories, neither of which is tagged. A reply is right if it holds that word.
`make bench-llama` installs the server and runs this.
"""

import argparse
import asyncio
import re
from collections import Counter
from typing import NamedTuple

import httpx

from bench.llama_rig import CHAT, open_routes
from bench.rig import row, table
from warmline.jsonio import Json
from warmline_cli.replay.made_up import DAY, Dice, clock_line, say

START = 1_796_112_000.0
PERSONA = "You are Mira, the user's companion. Answer in one short sentence."
OPENING = [
    say("user", "Hello, Mira."),
    say("assistant", "Hello! How was your day?"),
    say("user", "Long, but good."),
    say("assistant", "I am glad to hear it."),
]
FACTS = (  # A memory, the question that it answers, and the words that may fill its gap.
    ("The user's dog is called {}.", "What is my dog called?", "Biscuit Pepper Waffles Juno Otto"),
    ("The user's sister lives in {}.", "Where does my sister live?", "Porto Ghent Oslo Turin Cork"),
    ("The user plays the {}.", "Which instrument do I play?", "cello oboe banjo harp trombone"),
    ("The user is allergic to {}.", "What am I allergic to?", "celery sesame kiwi mustard latex"),
    ("The user works as a {}.", "What is my job?", "baker welder florist pilot dentist"),
    ("The user is learning {}.", "Which language am I learning?", "Welsh Korean Finnish Swahili Greek"),
    ("The user's bicycle is {}.", "What colour is my bicycle?", "orange purple yellow pink silver"),
    ("The user's boss is called {}.", "What is my boss called?", "Ingrid Tobias Noor Felix Greta"),
)
ROUTES = ("In place", "Moved")


class Question(NamedTuple):
    kind: str
    system: str
    text: str
    answer: str


def draw_question(dice: Dice, number: int) -> Question:
    """Every fifth is about the clock."""
    clock = clock_line(START + number * 1.1 * DAY)
    facts = [(memory, text, dice.choice(words.split())) for memory, text, words in dice.sample(FACTS, 3)]
    memories = "\n".join(f"- {memory.format(word)}" for memory, _, word in facts)
    system = f"{clock}\n{PERSONA}\n<memories>\n{memories}\n</memories>"
    if number % 5 == 4:
        return Question("Clock", system, "What day of the week is it?", clock.split()[2])
    return Question("Memories", system, *dice.choice(facts)[1:])


async def complete(client: httpx.AsyncClient, url: str, messages: list[Json], tokens: int) -> tuple[str, str]:
    """The prompt as the model read it, and its reply."""
    body = {"model": "smollm2", "messages": messages, "max_tokens": tokens}
    reply = (await client.post(url + CHAT, json=body)).raise_for_status().json()
    return reply["__verbose"]["prompt"], reply["choices"][0]["message"]["content"]


async def measure(count: int, *, show: bool) -> None:
    dice, asked, right = Dice(1), Counter[str](), Counter[tuple[str, str]]()
    async with open_routes("--verbose") as (client, [direct], gateway):
        for length in (1, 3, 5):  # The gateway moves text only after it has seen it change.
            messages = [*OPENING, say("user", "Let me ask you something.")][:length]
            await complete(
                client, gateway, [say("system", draw_question(dice, -length).system), *messages], 1
            )
        for number in range(count):
            question = draw_question(dice, number)
            messages = [say("system", question.system), *OPENING, say("user", question.text)]
            asked[question.kind] += 1
            for route, url in zip(ROUTES, (direct, gateway), strict=True):
                prompt, reply = await complete(client, url, messages, 24)
                if (question.answer in prompt.partition(OPENING[0]["content"])[2]) != (route == "Moved"):
                    raise SystemExit(f"The answer is not where '{route}' needs it:\n{prompt}")
                right[question.kind, route] += bool(
                    re.search(rf"\b{question.answer}\b", reply, re.IGNORECASE)
                )
                if show:
                    print(f"--- {route}, expecting {question.answer}\n{prompt}{reply}", flush=True)
    table("Answer in", "Questions", *ROUTES)
    for kind, total in asked.items():
        row(kind, total, *(right[kind, route] for route in ROUTES))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=50)
    parser.add_argument("--show", action="store_true", help="print each prompt and reply")
    options = parser.parse_args()
    asyncio.run(measure(options.questions, show=options.show))
