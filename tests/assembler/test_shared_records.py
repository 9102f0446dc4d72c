"""What happens when two conversations, or two replicas, come to the same record."""

import json

import pytest

from tests.assembler.harness import assistant, request, user
from tests.support import prose
from warmline.auth import Caller
from warmline.v1.assembler_pb2 import AssembleRequest, ObserveRequest
from warmline.v1.common_pb2 import MODE_ANTHROPIC_BP, Route, Usage
from warmline_assembler.service import Assembler

TENANT, PERSONA = Caller("shop"), prose(2000)
THOUGHT = assistant(
    [{"type": "thinking", "thinking": "Hm.", "signature": "same"}, {"type": "text", "text": "Hi."}]
)


async def assemble(assembler, history, note="", **fields):
    body = json.dumps(request(PERSONA, history, model="claude-opus-5-5", **fields)).encode()
    call = AssembleRequest(body=body, route=Route(mode=MODE_ANTHROPIC_BP), volatile=[note] if note else [])
    return await assembler.assemble(call, TENANT)


@pytest.mark.parametrize(
    ("openings", "users", "keeps_own"),
    [
        (("Hello.", "Hey."), "xx", True),
        (("Hello.", "Hello."), "xy", True),
        (("Hello.", "Hello."), "xx", False),
    ],
    ids=["other words", "other end user", "nothing to tell them apart"],
)
async def test_notes_reach_nobody_else_when_the_signature_repeats(start_runtime, openings, users, keeps_own):
    assembler, notes = Assembler(await start_runtime()), ("Door code 4711.", "New customer.")
    chats = list(zip(openings, users, notes, strict=True))
    for opening, name, note in chats:
        layout = await assemble(assembler, [user(opening)], note, metadata={"user_id": name})
        await assembler.observe(ObserveRequest(receipt=layout.receipt, thinking_signature="same"), TENANT)

    for opening, name, note in chats:
        layout = await assemble(assembler, [user(opening), THOUGHT, user("And?")], metadata={"user_id": name})
        assert [each for each in notes if each.encode() in layout.body] == [note] * keeps_own


async def test_two_replicas_each_keep_what_they_learned_of_one_prompt(start_runtime):
    first, second, third = [Assembler(await start_runtime()) for _ in range(3)]
    receipt = (await assemble(first, [user("Hello.")])).receipt
    await first._prompts.save()
    await first._conversations.save()

    await second.observe(ObserveRequest(receipt=receipt, served_by="backend-2"), TENANT)
    await first.observe(ObserveRequest(receipt=receipt, usage=Usage(plain_tokens=3000)), TENANT)
    for replica in (second, first):
        await replica._prompts.save()

    (learned,) = [each for key, each in (await third._prompts.of(TENANT.tenant)).items() if key != "*"]
    assert learned.served_by == "backend-2" and learned.token_ratio > 1.1
