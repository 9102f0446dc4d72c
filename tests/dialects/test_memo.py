"""Blocks that are reused from an earlier request are those that reading it afresh would give."""

from hypothesis import given
from hypothesis import strategies as st

from tests.dialects.samples import quick
from warmline.dialects import memo
from warmline.dialects.chat import CHAT
from warmline.dialects.messages import MESSAGES

MARKER = {"cache_control": {"type": "ephemeral"}}
FORMS = [
    lambda words: words,
    lambda words: [{"type": "text", "text": words}],
    lambda words: [{"type": "text", "text": words} | MARKER],
    lambda words: [{"type": "tool_result", "tool_use_id": "a", "content": words}],
]
CHANGES = st.tuples(st.integers(0, 39), st.sampled_from(FORMS), st.sampled_from(["", "a", "b"]))


def blocks_of(dialect, messages, tools=()):
    return dialect.prompts.read({"messages": messages, "tools": list(tools)}).outline.blocks


@quick
@given(st.lists(CHANGES, max_size=4), st.integers(0, 17), st.sampled_from([MESSAGES, CHAT]))
def test_a_changed_or_shifted_history_is_read_as_it_is(changes, dropped, dialect):
    messages = [{"role": ("user", "assistant")[number % 2], "content": "a"} for number in range(40)]
    blocks_of(MESSAGES, messages, messages)
    for number, form, words in changes:
        messages[number] = messages[number] | {"content": form(words)}

    reused = blocks_of(dialect, messages[dropped:], messages)
    memo._known.clear()

    assert reused == blocks_of(dialect, messages[dropped:], messages)


def test_a_string_and_its_one_text_block_are_one_block():
    as_string, as_block = ([{"role": "user", "content": form("Hi")}] for form in FORMS[:2])

    assert blocks_of(MESSAGES, as_string) == blocks_of(MESSAGES, as_block)
