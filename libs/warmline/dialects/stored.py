"""Between a stream and the plain reply that says the same, so that one stored answer serves both."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from warmline import jsonio
from warmline.dialects.shapes import as_count, as_object, as_objects, as_text, parse
from warmline.dialects.sse import DONE, all_events, data_event, event_data, named_event
from warmline.dialects.streams import open_stream
from warmline.dialects.usage import merge_counts
from warmline.errors import InvalidRequest
from warmline.jsonio import Json
from warmline.v1.common_pb2 import DIALECT_CHAT, DIALECT_RESPONSES, Dialect

_STOP_FIELDS = ("stop_reason", "stop_sequence", "stop_details")
_CHAT_TEXT_FIELDS = ("content", "refusal", "reasoning", "reasoning_content", "arguments", "text", "summary")


class _Unfoldable(Exception):
    """The stream holds something that its plain form would lose."""


def fold_stream(data: bytes, dialect: Dialect.ValueType) -> bytes | None:
    reader = open_stream(dialect, dialect, client_wants_usage=True)
    reader.feed(data)
    reader.finish()
    if dialect == DIALECT_RESPONSES or not (reader.outcome.complete and reader.outcome.stop_reason):
        return None
    try:
        payloads = map(event_data, all_events(data))
        events = [jsonio.loads(payload) for payload in payloads if payload not in (b"", b"[DONE]")]
        return jsonio.dumps(_fold_chat(events) if dialect == DIALECT_CHAT else _fold_messages(events))
    except (_Unfoldable, InvalidRequest, RecursionError):
        return None


def as_stream(reply: bytes, dialect: Dialect.ValueType, *, include_usage: bool) -> bytes:
    """`include_usage` is Chat's option; a Messages stream always has usage."""
    if dialect == DIALECT_CHAT:
        return b"".join(map(data_event, _chat_chunks(parse(reply), include_usage))) + DONE
    return b"".join(map(named_event, _message_events(parse(reply))))


def _fold_messages(events: list[Json]) -> Json:
    message: Json = {}
    blocks: dict[int, Json] = {}
    deltas: defaultdict[int, list[Json]] = defaultdict(list)
    for event in events:
        match event.get("type"):
            case "message_start":
                message = as_object(event.get("message"))
            case "content_block_start":
                blocks[as_count(event.get("index"))] = as_object(event.get("content_block"))
            case "content_block_delta":
                deltas[as_count(event.get("index"))].append(as_object(event.get("delta")))
            case "message_delta":
                usage = merge_counts(as_object(message.get("usage")), as_object(event.get("usage")))
                message |= as_object(event.get("delta")) | {"usage": usage}
    if "id" not in message or deltas.keys() - blocks.keys():
        raise _Unfoldable
    return message | {"content": [_fold_block(block, deltas[index]) for index, block in blocks.items()]}


def _fold_block(block: Json, deltas: list[Json]) -> Json:
    pieces: defaultdict[str, list[Any]] = defaultdict(list)
    for delta in deltas:
        kind = as_text(delta.get("type"))
        pieces[kind].append(delta)
    for kind, run in pieces.items():
        match kind:
            case "text_delta" | "thinking_delta":
                key = kind.removesuffix("_delta")
                block[key] = "".join(as_text(piece.get(key)) for piece in (block, *run))
            case "signature_delta":
                block["signature"] = run[-1].get("signature")
            case "citations_delta":
                block["citations"] = as_objects(block.get("citations")) + [
                    piece.get("citation") for piece in run
                ]
            case "input_json_delta":
                if arguments := "".join(as_text(piece.get("partial_json")) for piece in run):
                    block["input"] = jsonio.loads(arguments.encode())
            case _:
                raise _Unfoldable
    return block


def _message_events(message: Json) -> Iterator[Json]:
    usage = as_object(message.get("usage"))
    stop = {key: message[key] for key in _STOP_FIELDS if key in message}
    opening = message | dict.fromkeys(stop) | {"content": [], "usage": usage | {"output_tokens": 0}}
    yield {"type": "message_start", "message": opening}
    for index, block in enumerate(as_objects(message.get("content"))):
        start, deltas = _unfold_block(block)
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 0} | usage}
    yield {"type": "message_stop"}


def _unfold_block(block: Json) -> tuple[Json, list[Json]]:
    match block.get("type"):
        case "text":
            return block | {"text": ""}, [{"type": "text_delta", "text": as_text(block.get("text"))}]
        case "thinking":
            deltas = [
                {"type": f"{key}_delta", key: as_text(block.get(key))} for key in ("thinking", "signature")
            ]
            return block | {"thinking": "", "signature": ""}, deltas
        case "tool_use" | "server_tool_use":
            arguments = jsonio.dumps(as_object(block.get("input"))).decode()
            return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments}]
    return block, []


def _fold_chat(chunks: list[Json]) -> Json:
    reply = _merge(chunks) | {"object": "chat.completion"}
    reply.pop("obfuscation", None)
    for choice in as_objects(reply.get("choices")):
        message = choice["message"] = {"role": "assistant", "content": None} | as_object(
            choice.pop("delta", None)
        )
        for call in as_objects(message.get("tool_calls")):
            call.pop("index", None)
            message["content"] = message["content"] or None
        if not choice.get("finish_reason"):
            raise _Unfoldable
    return reply


def _merge(fragments: list[Json]) -> Json:
    """Text is joined, objects merge, list entries merge by `index`, and otherwise the last value wins."""
    columns: defaultdict[str, list[Any]] = defaultdict(list)
    for fragment in fragments:
        for key, value in fragment.items():
            if value is not None:
                columns[key].append(value)
    merged: Json = {}
    for key, values in columns.items():
        kinds = set(map(type, values))
        if kinds == {dict}:
            merged[key] = _merge(values)
        elif kinds == {list}:
            # Some hosts repeat a top-level list, such as citations, in every chunk.
            merged[key] = (
                values[-1] if key == "citations" else _merge_entries([x for run in values for x in run])
            )
        elif key in _CHAT_TEXT_FIELDS:
            if kinds != {str}:
                raise _Unfoldable
            merged[key] = "".join(values)
        else:
            merged[key] = next(filter(None, reversed(values)), values[-1])
    return merged


def _merge_entries(entries: list[Any]) -> list[Any]:
    if not all(isinstance(entry, dict) and ("index" in entry or "delta" in entry) for entry in entries):
        return entries
    groups: defaultdict[int, list[Json]] = defaultdict(list)
    for entry in entries:
        groups[as_count(entry.get("index"))].append(entry)
    if any(len({as_text(entry.get("type")) for entry in group} - {""}) > 1 for group in groups.values()):
        raise _Unfoldable
    return [_merge(groups[index]) | {"index": index} for index in sorted(groups)]


def _chat_chunks(reply: Json, include_usage: bool) -> Iterator[Json]:
    envelope = {key: value for key, value in reply.items() if key not in ("choices", "usage")}
    envelope["object"] = "chat.completion.chunk"
    for index, choice in enumerate(as_objects(reply.get("choices"))):
        delta = as_object(choice.pop("message", None))
        for key in ("tool_calls", "reasoning_details"):
            if delta.get(key):
                delta[key] = [entry | {"index": at} for at, entry in enumerate(as_objects(delta[key]))]
        said = {
            "index": index,
            "delta": delta,
            "logprobs": choice.pop("logprobs", None),
            "finish_reason": None,
        }
        yield envelope | {"choices": [said]}
        yield envelope | {"choices": [choice | {"index": index, "delta": {}}]}
    if include_usage and reply.get("usage"):
        yield envelope | {"choices": [], "usage": reply["usage"]}
