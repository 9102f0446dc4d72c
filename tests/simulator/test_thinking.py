import pytest

from tests.simulator.builders import MODEL, SHORT, Host, assistant, text, user
from warmline.errors import InvalidRequest

ADAPTIVE = {"type": "adaptive"}
DROPPING = {
    "thinking": ADAPTIVE | {"block_binding": {"prefix_mismatch_behavior": "drop_block"}},
    "headers": {"anthropic-beta": "thinking-binding-controls-2026-08-01"},
}
QUESTION, ANSWER = user(text(5)), text(5)


def go_on(history, model=MODEL):
    signature = Host().bill(*history, thinking=ADAPTIVE, model=model).binding.sign("Hm.")
    return [
        *history,
        assistant({"type": "thinking", "thinking": "Hm.", "signature": signature}, ANSWER),
        QUESTION,
    ]


def three_turns(model=MODEL):
    return go_on(go_on(go_on([QUESTION], model), model), model)


def stripped(history, *indexes):
    return [assistant(ANSWER) if index in indexes else message for index, message in enumerate(history)]


@pytest.mark.parametrize("removed", [(), (1,), (1, 3), (5,), (1, 3, 5)])
def test_thinking_may_be_removed_from_either_end_and_markers_may_move(removed):
    _, *rest = stripped(three_turns(), *removed)
    assert Host().bill(user(text(5, SHORT)), *rest, **DROPPING).dropped == []


def test_thinking_may_not_be_taken_from_the_middle_or_put_back():
    history = go_on([QUESTION])
    put_back = history + go_on(stripped(history, 1))[3:]
    for messages in (stripped(three_turns(), 3), put_back):
        with pytest.raises(InvalidRequest, match="bound to a different conversation"):
            Host()(*messages, thinking=ADAPTIVE)


def test_drop_block_leaves_out_unbilled_every_block_after_an_edit():
    history = three_turns()
    history[2] = user(text(5, letter="y"))
    bill = Host().bill(*history, **DROPPING)
    assert [drop["path"] for drop in bill.dropped] == ["messages.3.content.0", "messages.5.content.0"]
    assert bill.usage == Host().bill(*stripped(history, 3, 5), **DROPPING).usage


def test_older_models_accept_thinking_after_an_edit():
    model = "claude-sonnet-4-6"
    assert Host().bill(*three_turns(model), model=model, system="Edited.").dropped == []


@pytest.mark.parametrize("model", ["claude-haiku-4-5", "claude-sonnet-4-20250514"])
def test_the_oldest_models_forget_the_thinking_of_finished_turns(model):
    history = three_turns(model)
    assert (
        Host().bill(*history, model=model).usage
        == Host().bill(*stripped(history, 1, 3, 5), model=model).usage
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"thinking": "Edited."}, "signature"),
        ({"signature": ""}, "signature"),
        ({"cache_control": SHORT}, "cannot"),
    ],
)
def test_a_damaged_or_marked_block_is_refused_even_when_dropping(damage, cause):
    history = go_on([QUESTION])
    history[1]["content"][0] |= damage
    with pytest.raises(InvalidRequest, match=cause):
        Host()(*history, **DROPPING)


def test_a_real_providers_signature_from_a_trace_is_accepted():
    thought = {"type": "thinking", "thinking": "", "signature": "RXZlcnk="}
    assert Host().bill(QUESTION, assistant(thought, ANSWER), QUESTION, **DROPPING).dropped == []
