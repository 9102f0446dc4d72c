"""A Messages reply in Chat's terms."""

import time

from warmline import jsonio
from warmline.dialects.chat.reply import chat_error
from warmline.dialects.chat.request import tool_call
from warmline.dialects.messages.reply import THINKING_TYPES
from warmline.dialects.outcome import Outcome
from warmline.dialects.shapes import as_object, as_objects, as_text
from warmline.dialects.translate.assistant import reasoning_detail, thinking_place
from warmline.dialects.translate.tools import CallStyle
from warmline.dialects.translate.trimming import Trimmer
from warmline.jsonio import Json
from warmline.v1.common_pb2 import Usage

_FINISH_REASONS = {
    "tool_call": "tool_calls",
    "length": "length",
    "refusal": "content_filter",
    "error": "length",
}


def message_to_chat(message: Json, outcome: Outcome, style: CallStyle, trimmer: Trimmer) -> Json:
    calls: list[Json] = []
    details: list[Json] = []
    sources: list[Json] = []
    text = ""
    for block in as_objects(message.get("content")):
        if trimmer.has_stopped:
            break
        if block.get("type") == "tool_use":
            calls.append(whole_call(block, style))
        elif block.get("type") in THINKING_TYPES:
            text += trimmer.rest()
            details.append(reasoning_detail(block, len(details)) | thinking_place(len(text), len(calls)))
        elif block.get("type") == "text":
            start = len(text)
            text += trimmer.feed(as_text(block.get("text")))
            sources += annotations(as_objects(block.get("citations")), start, len(text))
    reply: Json = {"role": "assistant", "content": text + trimmer.rest() or (None if calls else "")}
    if sources:
        reply["annotations"] = sources
    if details:
        reply["reasoning_content"] = "".join(detail.get("text", "") for detail in details)
        reply["reasoning_details"] = details
    if calls:
        reply |= call_fields(calls, style)
    reason = "stop" if trimmer.has_stopped else finish_reason(outcome, style)
    choice = {"index": 0, "message": reply, "finish_reason": reason, "logprobs": None}
    return envelope(message, "chat.completion") | {"choices": [choice], "usage": chat_usage(outcome.usage)}


def annotations(citations: list[Json], start: int, end: int) -> list[Json]:
    """The sources of a span of the reply's text. Chat has a form only for those with an address."""
    titles = {
        as_text(each.get("url") or each.get("source")): as_text(each.get("title")) for each in citations
    }
    span = {"start_index": start, "end_index": end}
    return [
        {"type": "url_citation", "url_citation": {"url": url, "title": title, **span}}
        for url, title in titles.items()
        if url
    ]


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
