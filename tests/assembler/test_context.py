"""BP2 and BP3 in the layout."""

from tests.assembler.harness import assistant, request, user
from tests.support import prose
from warmline.v1 import common_pb2 as pb

PERSONA = prose(3000)
HISTORY = [turn(prose(100, f"{n} {turn.__name__}")) for n in range(6) for turn in (user, assistant)]
MONDAY, TUESDAY = pb.SessionContext(daily="It is Monday."), pb.SessionContext(daily="It is Tuesday.")


async def test_a_warm_session_keeps_its_daily_text_and_hears_the_new_one(bench):
    await bench.send(request(PERSONA, HISTORY[:5]), context=MONDAY)
    warm = await bench.send(request(PERSONA, HISTORY[:7]), context=TUESDAY)
    cold = await bench.send(request(PERSONA, HISTORY[:9]), after=7200, context=TUESDAY)

    assert warm.system.endswith("Monday.") and warm.read_share > 0.9
    assert warm.tail.endswith("Tuesday.\n</gateway_volatile_context>")
    assert cold.system.endswith("Tuesday.") and "Monday" not in str(cold.body)


async def test_a_warm_session_keeps_its_daily_text_while_the_summarizer_is_away(bench):
    await bench.send(request(PERSONA, HISTORY[:5]), context=MONDAY)

    assert (await bench.send(request(PERSONA, HISTORY[:7]))).read_share > 0.9


async def test_a_summary_replaces_its_messages_and_brings_the_new_day(bench):
    await bench.send(request(PERSONA, HISTORY[:9]), context=MONDAY)
    summary = pb.AppliedSummary(id="1", text="They met.", replaced_messages=range(2, 8))
    sent = await bench.send(
        request(PERSONA, HISTORY[:11]), context=pb.SessionContext(daily=TUESDAY.daily, summary=summary)
    )

    assert [part["text"] for part in sent.body["system"]] == [PERSONA, "It is Tuesday.", "They met."]
    kept = [message["content"] for message in (*HISTORY[:2], *HISTORY[8:11])]
    assert [message["content"][0]["text"] for message in sent.body["messages"]] == kept
    assert sent.usage.read > 2900 and sent.layout.lasting_messages == 11


async def test_a_side_request_gets_no_daily_text(bench):
    asks = [
        "### Task:\nSuggest tags.",
        "Write a short title for this conversation: ...",
        "为这段对话起一个标题",
    ]
    for ask in asks:
        assert "Monday" not in str((await bench.send(request(None, [user(ask)]), context=MONDAY)).body)
    assert "Monday" in (await bench.send(request(None, [user("What day is it?")]), context=MONDAY)).system
