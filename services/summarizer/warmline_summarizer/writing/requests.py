"""The two ways to ask for a summary: on top of the cached prompt, or with a transcript."""

from warmline.dialects.shapes import as_object, as_objects, as_text
from warmline.jsonio import Json
from warmline.models.profiles import profile_for
from warmline.prompt.blocks import Prompt, parts_of
from warmline.v1.common_pb2 import DIALECT_CHAT, Dialect
from warmline_summarizer.writing import wording

# None of these is part of the cache's key, and each could spoil a summary.
_REPLY_FIELDS = frozenset(
    {"stream", "stream_options", "stop", "stop_sequences", "n", "max_tokens", "max_completion_tokens"}
    | {"temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "repetition_penalty"}
    | {"logit_bias", "prediction", "continue_final_message", "add_generation_prompt", "diagnostics"}
)
_ROUTING_FIELDS = ("metadata", "user", "provider", "session_id", "cache_salt", "store")
_SHORTEST_REPLY_LIMIT = 1024
_THINKING_TOKENS = 8000


def on_cached_prefix(prefix: Prompt, known_model: str, summary_tokens: int, instruction: str) -> Prompt:
    """The instruction gets a turn of its own, so that no cached message changes and roles still alternate."""
    pause = [] if prefix.messages[-1].get("role") == "assistant" else [_say("assistant", wording.PAUSE)]
    fields = {name: value for name, value in prefix.fields.items() if name not in _REPLY_FIELDS}
    return prefix.with_(
        fields=fields | reply_limit(prefix.fields, prefix.dialect, known_model, 2 * summary_tokens),
        messages=[*prefix.messages, *pause, _say("user", instruction)],
    )


def standalone(model: str, dialect: Dialect.ValueType, text: str, max_tokens: int, like: Json) -> Prompt:
    """A request of one turn. It keeps the routing and privacy choices that the fields `like` make."""
    fields = {name: like[name] for name in _ROUTING_FIELDS if name in like}
    fields |= {"model": model} | reply_limit({}, dialect, model, max_tokens)
    return Prompt(dialect, fields, [], [], [_say("user", text)])


def reply_limit(fields: Json, dialect: Dialect.ValueType, model: str, tokens: int) -> Json:
    """Room for `tokens` of text, after any thinking."""
    profile, thinking = profile_for(model), as_object(fields.get("thinking"))
    tokens = max(tokens, _SHORTEST_REPLY_LIMIT)
    may_think = (
        thinking or fields.get("reasoning") or fields.get("reasoning_effort") or profile.adaptive_thinking
    )
    if isinstance(budget := thinking.get("budget_tokens"), int):
        tokens += budget
    elif may_think or profile.family != "claude":
        tokens = max(tokens, min(tokens + _THINKING_TOKENS, 4 * tokens, profile.max_output))
    is_new_style = "max_completion_tokens" in fields or (
        profile.family == "openai" and "max_tokens" not in fields
    )
    return {"max_completion_tokens" if dialect == DIALECT_CHAT and is_new_style else "max_tokens": tokens}


def allows_prose(fields: Json) -> bool:
    """A forced tool or format is part of the cache's key, so it can be neither kept nor dropped."""
    choice = fields.get("tool_choice") or "auto"
    is_free = (as_object(choice).get("type") or choice) in ("auto", "none")
    has_format = as_object(fields.get("output_config")).get("format") or fields.get("output_format")
    return (
        is_free and not has_format and as_object(fields.get("response_format")).get("type") in (None, "text")
    )


def has_open_tool_call(messages: list[Json]) -> bool:
    called, answered = set(), set()
    for message in messages:
        called |= {as_text(call.get("id")) for call in as_objects(message.get("tool_calls"))}
        answered.add(as_text(message.get("tool_call_id")))
        for part in parts_of(message):
            if part.get("type") == "tool_use":
                called.add(as_text(part.get("id")))
            answered.add(as_text(part.get("tool_use_id")))
    return not called <= answered


def _say(role: str, text: str) -> Json:
    return {"role": role, "content": text}
