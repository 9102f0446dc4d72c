"""What a translated reply's text must be, whole and streamed alike."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion

from tests.dialects.samples import (
    MESSAGE,
    block_events,
    encode,
    named,
    quick,
    read_with_openai,
    translation_for,
)
from warmline.v1.common_pb2 import DIALECT_CHAT, DIALECT_MESSAGES

AS_JSON = {"response_format": {"type": "json_object"}}
CALL = MESSAGE["content"][-1]


def text(words, *citations):
    return {"type": "text", "text": words, "citations": list(citations)}


def events_of(blocks, stop_reason, size):
    yield {"type": "message_start", "message": MESSAGE | {"content": [], "stop_reason": None}}
    for index, block in enumerate(blocks):
        words = block.get("text", "")
        deltas = [{"type": "citations_delta", "citation": each} for each in block.get("citations", ())]
        deltas += [{"type": "text_delta", "text": words[at : at + size]} for at in range(0, len(words), size)]
        yield from block_events(index, text("") if words else block, *deltas)
    yield {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 77}}
    yield {"type": "message_stop"}


def choices_for(blocks, asked, stop_reason="end_turn", sizes=(1, 2, 5, 1000)):
    between = translation_for(DIALECT_MESSAGES, DIALECT_CHAT, stream_options={"include_usage": True}, **asked)
    whole, _ = between.reply(encode(MESSAGE | {"content": blocks, "stop_reason": stop_reason}))
    yield ChatCompletion.model_validate(json.loads(whole)).choices[0]
    for size in sizes:
        reader = between.open_stream()
        stream = b"".join(reader.feed(named(event)) for event in events_of(blocks, stop_reason, size))
        completion = read_with_openai(stream + reader.finish())
        assert completion.usage.completion_tokens == 77
        assert stream.count(b'"finish_reason":"') == 1
        yield completion.choices[0]


@pytest.mark.parametrize(
    ("asked", "said", "expected"),
    [
        (AS_JSON, '```json\n{"a": "```\\n"}\n```', '{"a": "```\\n"}'),
        (AS_JSON, '\n````JSON\r\n{\r\n  "a": 1\r\n}\r\n````\n', '{\r\n  "a": 1\r\n}'),
        (AS_JSON, "```{}```", "{}"),
        (AS_JSON, "```json\n{}\n```\nAnything else?", "{}"),
        (AS_JSON, ' {"a": "```"}\n', ' {"a": "```"}\n'),
        (AS_JSON, "```python\nprint()\n```", "```python\nprint()\n```"),
        (AS_JSON, "``", "``"),
        (AS_JSON | {"stop": "\n"}, "```json\n{}\n```", "{}"),
        ({}, "```json\n{}\n```", "```json\n{}\n```"),
        ({"stop": ["", "\n\n"]}, "one\ntwo\n", "one\ntwo\n"),
    ],
)
def test_a_fence_goes_only_from_json_that_was_asked_for(asked, said, expected):
    assert {choice.message.content for choice in choices_for([text(said)], asked)} == {expected}


@pytest.mark.parametrize("stop_reason", ["tool_use", "max_tokens"])
def test_nothing_follows_a_blank_stop(stop_reason):
    for choice in choices_for([text("one\ntwo\n"), text("\nthree"), CALL], {"stop": "\n\n"}, stop_reason):
        assert (choice.message.content, choice.finish_reason) == ("one\ntwo", "stop")
        assert not choice.message.tool_calls


@quick
@given(st.text("a \n", min_size=1, max_size=12), st.text(" \n", min_size=1, max_size=3), st.integers(1, 4))
def test_a_blank_stop_cuts_at_its_first_place_however_the_text_arrives(said, stop, size):
    for choice in choices_for([text(said)], {"stop": [stop]}, "max_tokens", [size]):
        assert choice.message.content == said.partition(stop)[0]
        assert choice.finish_reason == ("stop" if stop in said else "length")


def test_citations_become_annotations_of_the_text_that_they_support():
    rain, sun = ({"url": f"https://{name}.test", "title": name} for name in ("rain", "sun"))
    blocks = [
        text("Today é: "),
        text("rain", rain, rain),
        text(", "),
        text("sun", sun, {"document_index": 0}),
    ]
    for choice in choices_for(blocks, {}):
        cited = [each.url_citation for each in choice.message.annotations]
        assert [(each.url, choice.message.content[each.start_index : each.end_index]) for each in cited] == [
            ("https://rain.test", "rain"),
            ("https://sun.test", "sun"),
        ]
