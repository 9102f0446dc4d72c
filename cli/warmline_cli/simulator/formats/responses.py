"""OpenAI's Responses format."""

from collections.abc import Iterator

from warmline.jsonio import Json, dumps
from warmline_cli.simulator.formats import chat
from warmline_cli.simulator.formats.answer import Answer, named_event, pieces
from warmline_cli.simulator.script import new_id

INCOMPLETE: dict[str | None, str] = {"max_tokens": "max_output_tokens", "refusal": "content_filter"}

Event = tuple[str, Json]

error = chat.error


def whole(answer: Answer) -> Json:
    reason = INCOMPLETE.get(answer.reply.stop)
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": answer.created,
        "model": answer.request["model"],
        "status": "incomplete" if reason else "completed",
        "incomplete_details": {"reason": reason} if reason else None,
        "output": list(_output(answer)),
        "parallel_tool_calls": True,
        "tool_choice": answer.request.get("tool_choice", "auto"),
        "tools": answer.request.get("tools", []),
        "usage": _usage(answer),
    }


def stream(answer: Answer) -> Iterator[bytes]:
    for number, (kind, fields) in enumerate(_events(whole(answer))):
        yield named_event(f"response.{kind}", sequence_number=number, **fields)


def stream_error(status: int, message: str) -> bytes:
    return named_event("error", code=error(status, message)["error"]["type"], message=message, param=None)


def _output(answer: Answer) -> Iterator[Json]:
    if text := answer.reply.text:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        yield _item("message", "msg", role="assistant", content=content)
    for call in answer.reply.tool_calls:
        arguments = dumps(call.arguments).decode()
        yield _item("function_call", "fc", call_id=call.id, name=call.name, arguments=arguments)


def _item(kind: str, prefix: str, **fields: object) -> Json:
    return {"type": kind, "id": new_id(prefix), "status": "completed", **fields}


def _events(response: Json) -> Iterator[Event]:
    begun: Json = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield "created", {"response": response | begun}
    for index, item in enumerate(response["output"]):
        is_text = item["type"] == "message"
        empty: Json = {"content": []} if is_text else {"arguments": ""}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        for kind, fields in _text(item) if is_text else _arguments(item):
            yield kind, {"output_index": index, "item_id": item["id"], **fields}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _text(item: Json) -> Iterator[Event]:
    (part,) = item["content"]
    yield "content_part.added", {"content_index": 0, "part": part | {"text": ""}}
    for piece in pieces(part["text"]):
        yield "output_text.delta", {"content_index": 0, "delta": piece, "logprobs": []}
    yield "output_text.done", {"content_index": 0, "text": part["text"], "logprobs": []}
    yield "content_part.done", {"content_index": 0, "part": part}


def _arguments(item: Json) -> Iterator[Event]:
    for piece in pieces(item["arguments"]):
        yield "function_call_arguments.delta", {"delta": piece}
    yield "function_call_arguments.done", {"name": item["name"], "arguments": item["arguments"]}


def _usage(answer: Answer) -> Json:
    usage = answer.usage
    cache = {"cached_tokens": usage.read, "cache_write_tokens": usage.written}
    return {
        "input_tokens": usage.prompt,
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage.prompt + usage.output,
        **({"input_tokens_details": cache} if answer.reports_cache else {}),
        **answer.extras("cost"),
    }
