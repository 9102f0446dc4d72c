"""Replies that the simulated provider does not give: read as typed parts, and written back."""

from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmline import jsonio
from warmline.dialects import DIALECTS
from warmline.dialects.chat import CHAT
from warmline.dialects.gemini import GEMINI
from warmline.dialects.messages import MESSAGES
from warmline.dialects.responses import RESPONSES
from warmline.v1 import common_pb2 as pb

CLAUDE, GEMINI_3 = "claude-opus-5", "gemini-3-pro"
BLOCKS = [
    {"type": "thinking", "thinking": "", "signature": "one"},
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "rain"}},
    {"type": "text", "text": "It rains.", "citations": [{"type": "web_search_result_location"}]},
    {"type": "redacted_thinking", "data": "two"},
    {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
    {"type": "text", "text": "Wait."},
]
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x":1}'}}


def written(dialect, model, parts=(), **fields):
    history = [pb.Turn(role=pb.ROLE_USER, text="Hi"), pb.Turn(role=pb.ROLE_ASSISTANT, parts=parts)]
    return dialect.typed(pb.Conversation(model=model, history=history, **fields)).document()


def streamed(dialect, model, events):
    reader = dialect.reader(model)
    deltas = [delta for event in events for delta in reader.deltas(deepcopy(event))]
    return list(reader.parts(reader.streamed())), deltas


def test_claudes_blocks_go_back_whole_and_in_order():
    reply = {"id": "m", "content": BLOCKS, "stop_reason": "tool_use"}
    events = MESSAGES.replies.payloads(b"".join(MESSAGES.replies.unfolded(reply, with_usage=True)))
    parts, _ = streamed(MESSAGES, CLAUDE, [jsonio.loads(event) for event in events if event])
    assert parts == list(MESSAGES.reader(CLAUDE).parts(reply))
    assert written(MESSAGES, CLAUDE, parts)["messages"][1]["content"] == BLOCKS


def test_thinking_follows_claude_to_another_format_and_goes_to_no_other_maker():
    parts = list(MESSAGES.reader(CLAUDE).parts({"content": BLOCKS}))
    details = written(CHAT, f"anthropic/{CLAUDE}", parts)["messages"][1]["reasoning_details"]
    assert [each.get("signature") or each["data"] for each in details] == ["one", "two"]
    for dialect in DIALECTS:
        sent = jsonio.dumps(written(dialect, "kimi-k2", parts))
        assert b"It rains." in sent and not any(word in sent for word in (b'"one"', b'"two"', b"web_search"))


@pytest.mark.parametrize(
    ("model", "deltas", "message"),
    [
        pytest.param(
            "openai/gpt-5",
            [
                {"reasoning_details": [{"type": "reasoning.summary", "index": 0, "summary": "H"}]},
                {"reasoning_details": [{"type": "reasoning.summary", "index": 0, "summary": "m."}]},
                {"reasoning_details": [{"type": "reasoning.encrypted", "index": 0, "id": "r", "data": "x"}]},
            ],
            {
                "reasoning_details": [
                    {"type": "reasoning.summary", "index": 0, "summary": "Hm."},
                    {"type": "reasoning.encrypted", "index": 0, "id": "r", "data": "x"},
                ]
            },
            id="two kinds of reasoning under one index",
        ),
        pytest.param(
            "deepseek-chat",
            [{"reasoning_content": "H"}, {"reasoning_content": "m."}],
            {"reasoning_content": "Hm."},
            id="unsigned reasoning",
        ),
        pytest.param(
            GEMINI_3,
            [{"tool_calls": [CALL | {"extra_content": "signed"}]}, {"tool_calls": [CALL | {"id": "b"}]}],
            {"tool_calls": [CALL | {"extra_content": "signed"}, CALL | {"id": "b"}]},
            id="signed calls without an index",
        ),
    ],
)
def test_a_chat_stream_goes_back_as_its_host_needs_it(model, deltas, message):
    parts, _ = streamed(
        CHAT, model, [{"choices": [{"delta": each}]} for each in [*deltas, {"content": "So."}]]
    )
    assert written(CHAT, model, parts)["messages"][1] == {"role": "assistant", "content": "So.", **message}


def test_responses_items_keep_their_ids_and_order():
    content = [{"type": "output_text", "text": "Wait.", "annotations": []}]
    items = [
        {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "x"},
        {"type": "message", "id": "msg", "role": "assistant", "phase": "commentary", "content": content},
        {"type": "function_call", "id": "fc", "call_id": "a", "name": "f", "arguments": '{"x":1}'},
    ]
    assert (
        written(RESPONSES, "gpt-5", RESPONSES.reader("gpt-5").parts({"output": items}))["input"][1:] == items
    )


def test_geminis_signatures_stay_on_their_parts():
    chunks = [{"text": "H", "thought": True}, {"text": "m.", "thought": True}, {"text": "S"}, {"text": "o."}]
    signed = [{"functionCall": {"name": "f", "args": {}}, "thoughtSignature": "a"}]
    signed += [
        {"functionCall": {"id": "its", "name": "g", "args": {}}},
        {"text": "", "thoughtSignature": "b"},
    ]
    events = [{"candidates": [{"content": {"parts": [part]}}]} for part in chunks + signed]
    parts, deltas = streamed(GEMINI, GEMINI_3, events)
    assert [delta.call_id for delta in deltas[4:6]] == [part.tool_call.id for part in parts[2:4]]
    sent = written(GEMINI, GEMINI_3, parts)["contents"][1]["parts"]
    assert sent == [{"text": "Hm.", "thought": True}, {"text": "So."}, *signed]


def test_parameters_lie_over_the_typed_settings_and_the_limit_has_a_default():
    parameters = b'{"reasoning": {"summary": "auto"}}'
    sent = written(RESPONSES, "gpt-5", effort=pb.EFFORT_HIGH, parameters_json=parameters)
    assert sent["reasoning"] == {"effort": "high", "summary": "auto"} and sent["max_output_tokens"] > 1024
    assert written(MESSAGES, CLAUDE, volatile=["clock"]) == {
        "model": CLAUDE,
        "max_tokens": 1024,
        "messages": [{"role": "user", "content": "Hi"}],
    }


@pytest.mark.parametrize(
    ("rest", "is_strict"),
    [
        ({"required": ["a"], "additionalProperties": False}, True),
        ({"required": [], "additionalProperties": False}, False),
        ({"required": ["a"]}, False),
    ],
)
def test_a_schema_is_strict_only_where_openai_takes_that(rest, is_strict):
    schema = jsonio.dumps({"type": "object", "properties": {"a": {"type": "string"}}, **rest})
    sent = written(CHAT, "gpt-5", output_schema_json=schema)
    assert sent["response_format"]["json_schema"]["strict"] == is_strict


WORDS = st.sampled_from(
    [
        "type",
        "text",
        "thinking",
        "content",
        "choices",
        "message",
        "delta",
        "tool_calls",
        "function",
        "arguments",
        "id",
        "index",
        "output",
        "item",
        "reasoning",
        "reasoning_details",
        "signature",
        "candidates",
        "parts",
        "functionCall",
        "thought",
        "content_block",
        "tool_use",
        "content_block_start",
        "content_block_delta",
        "function_call",
        "response",
        "response.output_item.added",
    ]
)
ANYTHING = st.recursive(
    st.none() | st.integers(0, 1) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60)
@given(st.lists(st.dictionaries(WORDS, ANYTHING, max_size=5), max_size=3))
def test_whatever_an_upstream_says_can_be_read_and_appended(pieces):
    whole = {
        "content": pieces,
        "output": pieces,
        "choices": [{"message": {"tool_calls": pieces, "reasoning_details": pieces, "content": pieces}}],
        "candidates": [{"content": {"parts": pieces}}],
    }
    events = [*pieces, *({"choices": [{"delta": piece}]} for piece in pieces), whole]
    for dialect in DIALECTS:
        parts = [*dialect.reader(CLAUDE).parts(whole), *streamed(dialect, CLAUDE, events)[0]]
        assert b'"Hi"' in jsonio.dumps(written(dialect, CLAUDE, parts))
