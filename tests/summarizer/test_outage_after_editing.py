"""The router's own copy of a summary, which serves while the summarizer is down, follows its user's edits."""

import asyncio

import pytest

from tests.gateway import METADATA
from tests.summarizer.chats import history_of
from tests.summarizer.test_through_the_gateway import ASKING, SMALL, request
from tests.support import eventually
from warmline.errors import Unavailable
from warmline.v1 import summarizer_pb2 as pb
from warmline.v1.common_pb2 import ForgetRequest
from warmline.v1.summarizer_pb2_grpc import SummarizerServiceStub
from warmline_cli.simulator import Stall

EDITS = {
    "DeleteSummary": pb.DeleteSummaryRequest(session="diary"),
    "UndoSummary": pb.UndoSummaryRequest(session="diary"),
    "CorrectSummary": pb.CorrectSummaryRequest(session="diary", text="It was a Tuesday."),
    "Forget": ForgetRequest(session="diary"),
}


@pytest.fixture
async def gateway(start_gateway, model, clock):
    """The router has seen a summary of each of two conversations."""
    gateway = await start_gateway(model, clock=clock, summaries=SMALL)
    for session in ("diary", "other"):
        for expected in (False, True):
            assert await uses_summary(gateway, session) == expected
            await gateway.settle()
    return gateway


async def uses_summary(gateway, session):
    body = request(history_of(30, seed=100 * (session == "other")))
    response = await gateway.post(body, headers={"x-warmline-session": session} | ASKING)
    return "x-warmline-summary" in response.raise_for_status().headers


async def edit(gateway, method):
    await getattr(SummarizerServiceStub(gateway.channel), method)(EDITS[method], metadata=METADATA)


async def lose_summarizer(gateway):
    async def fail(request, caller):
        raise Unavailable("it is down")

    await gateway.settle()
    gateway.services["summarizer"].get_context = fail


@pytest.mark.parametrize("method", EDITS)
async def test_only_the_edited_summary_is_no_longer_served(gateway, method):
    await edit(gateway, method)
    await lose_summarizer(gateway)
    assert not await uses_summary(gateway, "diary")
    assert await uses_summary(gateway, "other")


async def test_the_routers_copy_serves_no_other_session(gateway):
    await lose_summarizer(gateway)
    assert await uses_summary(gateway, "diary")
    assert not await uses_summary(gateway, "the same history under another name")


async def test_a_turn_that_was_open_does_not_bring_it_back(gateway):
    gateway.provider.script(stall := Stall())
    asking = asyncio.create_task(uses_summary(gateway, "diary"))
    await eventually(stall.reached.is_set)
    await edit(gateway, "DeleteSummary")
    await lose_summarizer(gateway)
    stall.release()
    assert await asking
    await gateway.settle()
    assert not await uses_summary(gateway, "diary")


@pytest.mark.parametrize("deleted", ["never", "during the turn", "after the turn"])
async def test_no_ping_carries_a_deleted_summary(start_gateway, model, clock, deleted):
    gateway = await start_gateway(model, clock=clock, summaries=SMALL, keep_warm=True, ttl="5m")

    async def reach(moment):
        if moment == deleted:
            await edit(gateway, "DeleteSummary")

    await uses_summary(gateway, "diary")
    await gateway.settle()
    gateway.provider.script(stall := Stall())
    asking = asyncio.create_task(uses_summary(gateway, "diary"))
    await eventually(stall.reached.is_set)
    await reach("during the turn")
    stall.release()
    assert await asking
    await gateway.settle()
    await reach("after the turn")

    sent = len(gateway.provider.received)
    await gateway.runtime.advance_to(clock.now() + 600)
    assert any(b"Record 1." in ping.raw for ping in gateway.provider.received[sent:]) == (deleted == "never")
