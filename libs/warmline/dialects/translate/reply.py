"""A Messages reply in Chat's terms."""

import time

from warmline import jsonio
from warmline.dialects.outcome import Outcome
from warmline.dialects.shapes import as_object, as_objects, as_text
from warmline.jsonio import Json
from warmline.v1.common_pb2 import Usage

_FINISH_REASONS = {
    "tool_call": "tool_calls",
    "length": "length",
    "refusal": "content_filter",
    "error": "length",
}


def message_to_chat(message: Json, outcome: Outcome) -> Json:
    blocks = as_objects(message.get("content"))
    thinking = [block for block in blocks if block.get("type") in ("thinking", "redacted_thinking")]
    calls = [
        chat_tool_call(as_text(block.get("id")), as_text(block.get("name")), tool_arguments(block))
        for block in blocks
        if block.get("type") == "tool_use"
    ]
    reply: Json = {"role": "assistant", "content": joined_text(blocks) or (None if calls else "")}
    if thinking:
        reply["reasoning_content"] = "".join(as_text(block.get("thinking")) for block in thinking)
        reply["reasoning_details"] = [reasoning_detail(block, index) for index, block in enumerate(thinking)]
    if calls:
        reply["tool_calls"] = calls
    choice = {"index": 0, "message": reply, "finish_reason": finish_reason(outcome), "logprobs": None}
    return envelope(message, "chat.completion") | {"choices": [choice], "usage": chat_usage(outcome.usage)}


def envelope(message: Json, kind: str) -> Json:
    return {
        "id": as_text(message.get("id")),
        "object": kind,
        "created": int(time.time()),
        "model": as_text(message.get("model")),
    }


def joined_text(blocks: list[Json]) -> str:
    return "".join(
        as_text(block.get("text")) for block in blocks if block.get("type") in ("text", "output_text")
    )


def chat_tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_arguments(block: Json) -> str:
    return jsonio.dumps(as_object(block.get("input"))).decode()


def reasoning_detail(block: Json, index: int) -> Json:
    """OpenRouter's form, which Chat clients know to send back."""
    if block.get("type") == "redacted_thinking":
        detail = {"type": "reasoning.encrypted", "data": as_text(block.get("data"))}
    else:
        detail = {"type": "reasoning.text", "text": as_text(block.get("thinking"))}
        if signature := as_text(block.get("signature")):
            detail["signature"] = signature
    return {**detail, "format": "anthropic-claude-v1", "index": index}


def finish_reason(outcome: Outcome) -> str:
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
