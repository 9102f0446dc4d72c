import json

import pytest

from tests.gateway import METADATA
from warmline.v1.summarizer_pb2 import GetSummaryRequest
from warmline.v1.summarizer_pb2_grpc import SummarizerServiceStub

pytestmark = [pytest.mark.llama, pytest.mark.timeout(600)]

PERSONA = {"role": "system", "content": "You are a friendly travel guide. Answer briefly. " * 12}
TOWNS = ["Porto", "Ghent", "Graz", "Turin", "Lyon", "Malmo", "Split", "Cork"]


def say(role, text):
    return {"role": role, "content": text}


async def ask(gateway, messages):
    reply = await gateway.openai.chat.completions.with_raw_response.create(
        model="smollm2",
        messages=messages,
        max_tokens=8,
        extra_headers={"x-warmline-session": "trip", "x-warmline-compaction": "on"},
    )
    await gateway.settle()
    return reply.headers, reply.parse()


async def test_the_second_turn_reuses_the_first_turns_tokens(start_llama, start_gateway):
    gateway = await start_gateway(upstreams=[{"url": (await start_llama()).url}])
    messages = [PERSONA, say("user", "Name a town in Portugal.")]

    _, first = await ask(gateway, messages)
    _, second = await ask(
        gateway, [*messages, say("assistant", first.choices[0].message.content), say("user", "And in Spain?")]
    )

    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


async def test_a_real_model_writes_a_summary_that_the_next_turn_uses(start_llama, start_gateway):
    # Without a penalty, a model this small goes round in circles.
    llama = await start_llama("--repeat-penalty", "1.2", "--verbose")
    gateway = await start_gateway(upstreams=[{"url": llama.url}], summaries={"threshold_tokens": 400})
    messages = [PERSONA]
    for day, town in enumerate(TOWNS, 1):
        messages += [
            say("user", f"On day {day} of my trip I will be in {town}. What should I do there?"),
            say("assistant", f"In {town}, walk through the old town in the morning, and eat at the market."),
        ]
    messages.append(say("user", "Thank you."))

    await ask(gateway, messages)
    headers, after = await ask(
        gateway, [*messages, say("assistant", "Enjoy it."), say("user", "Where do I start?")]
    )

    stub = SummarizerServiceStub(gateway.channel)
    summary = (await stub.GetSummary(GetSummaryRequest(session="trip"), metadata=METADATA)).summary
    assert summary.replaced_messages >= 10
    assert headers["x-warmline-summary"] == summary.id
    assert json.dumps(f"<conversation_record>\n{summary.text}", ensure_ascii=False)[
        1:-1
    ] in llama.log.read_text(errors="replace")
    assert after.choices[0].message.content
