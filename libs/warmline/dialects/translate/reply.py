"""A Messages reply in Chat's terms."""

import time

from warmline import jsonio
from warmline.dialects.chat.reply import chat_error
from warmline.dialects.chat.request import tool_call
from warmline.dialects.messages.reply import THINKING_TYPES
from warmline.dialects.outcome import Outcome
from warmline.dialects.shapes import as_object, as_objects, as_text, joined_text
from warmline.dialects.translate.assistant import reasoning_detail, thinking_place
from warmline.dialects.translate.tools import USUAL_CALLS, CallStyle
from warmline.jsonio import Json
from warmline.v1.common_pb2 import Usage

_FINISH_REASONS = {
    "tool_call": "tool_calls",
    "length": "length",
    "refusal": "content_filter",
    "error": "length",
}


def message_to_chat(message: Json, outcome: Outcome, style: CallStyle = USUAL_CALLS) -> Json:
    blocks = as_objects(message.get("content"))
    calls: list[Json] = []
    details: list[Json] = []
    characters = 0
    for block in blocks:
        if block.get("type") == "tool_use":
            calls.append(whole_call(block, style))
        elif block.get("type") in THINKING_TYPES:
            details.append(reasoning_detail(block, len(details)) | thinking_place(characters, len(calls)))
        elif block.get("type") == "text":
            characters += len(as_text(block.get("text")))
    reply: Json = {"role": "assistant", "content": joined_text(blocks) or (None if calls else "")}
    if details:
        reply["reasoning_content"] = "".join(detail.get("text", "") for detail in details)
        reply["reasoning_details"] = details
    if calls:
        reply |= call_fields(calls, style)
    choice = {"index": 0, "message": reply, "finish_reason": finish_reason(outcome, style), "logprobs": None}
    return envelope(message, "chat.completion") | {"choices": [choice], "usage": chat_usage(outcome.usage)}


def envelope(message: Json, kind: str) -> Json:
    return {
        "id": as_text(message.get("id")),
        "object": kind,
        "created": int(time.time()),
        "model": as_text(message.get("model")),
    }


def whole_call(block: Json, style: CallStyle) -> Json:
    call_id, name = as_text(block.get("id")), as_text(block.get("name"))
    if name not in style.free_form:
        return tool_call(call_id, name, tool_arguments(block))
    text = as_text(as_object(block.get("input")).get("input"))
    return {"id": call_id, "type": "custom", "custom": {"name": name, "input": text}}


def call_fields(calls: list[Json], style: CallStyle) -> Json:
    return {"function_call": calls[0]["function"]} if style.is_legacy else {"tool_calls": calls}


def tool_arguments(block: Json) -> str:
    return jsonio.dumps(as_object(block.get("input"))).decode()


def finish_reason(outcome: Outcome, style: CallStyle) -> str:
    if style.is_legacy and outcome.stop_reason == "tool_call":
        return "function_call"
    return _FINISH_REASONS.get(outcome.stop_reason, "stop")


def chat_usage(usage: Usage) -> Json:
    written = usage.write_5m_tokens + usage.write_1h_tokens
    prompt = usage.plain_tokens + usage.read_tokens + written
    counts: Json = {
        "prompt_tokens": prompt,
        "completion_tokens": usage.output_tokens,
        "total_tokens": prompt + usage.output_tokens,
    }
    if usage.cache_reported:
        counts["prompt_tokens_details"] = {"cached_tokens": usage.read_tokens, "cache_write_tokens": written}
    return counts


def error_to_chat(document: Json, status: int, fallback: str) -> Json:
    result = chat_error(status, fallback)
    error = as_object(document.get("error"))
    wording = {key: as_text(error.get(key)) or result["error"][key] for key in ("message", "type")}
    result["error"] |= error | wording
    if request_id := as_text(document.get("request_id")):
        result["request_id"] = request_id
    return result
