"""A Chat request as a Messages request."""

from decimal import Decimal
from hashlib import sha256
from typing import Any

from warmline.dialects.messages.reply import THINKING_TYPES
from warmline.dialects.shapes import as_object, optional, required
from warmline.dialects.translate.content import text_block
from warmline.dialects.translate.history import translate_history
from warmline.dialects.translate.schemas import enforceable
from warmline.dialects.translate.tools import tool_fields
from warmline.errors import InvalidRequest
from warmline.jsonio import Json, dumps
from warmline.models.profiles import ModelProfile
from warmline.prompt.notes import GO_ON

_TRANSLATED = {
    *("messages", "system", "max_tokens", "max_completion_tokens", "stop", "response_format"),
    *("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "web_search_options"),
    *("reasoning", "reasoning_effort", "include_reasoning"),
    *("user", "safety_identifier", "metadata", "service_tier", "temperature", "top_p", "top_k"),
}
_DROPPED = {
    *("n", "modalities", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs"),
    *("seed", "store", "stream_options", "prediction", "verbosity", "moderation", "audio"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("session_id", "provider", "transforms", "usage"),  # OpenRouter's.
}
_NOT_COPIED = frozenset((*_TRANSLATED, *_DROPPED))

_MIN_BUDGET = 1024
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576, "max": 32_768}
_MAX_USER_ID = 256


def chat_to_messages(document: Json, profile: ModelProfile, *, system_messages: bool) -> Json:
    """`system_messages` says whether the host honours that role in mid-conversation; the model must too."""
    _refuse_unsupported(document)
    required(document, "model", str)
    request = {key: value for key, value in document.items() if key not in _NOT_COPIED and value is not None}
    limit = optional(document, "max_completion_tokens", int)
    limit = optional(document, "max_tokens", int) if limit is None else limit
    request["max_tokens"] = profile.max_output if limit is None or limit < 0 else limit
    request |= tool_fields(document)
    _add_history(request, document, system_messages and profile.system_messages)
    add_format(request, optional(document, "response_format", dict) or {})
    if profile.refuses_forced_calls and _forces_a_call(request):
        _ask_instead_of_forcing(request)
    _settle_prefill(request, profile)
    if not optional(document, "thinking", dict):
        add_thinking(request, document, profile)
    _add_sampling(request, document, profile)
    _add_stop(request, document.get("stop"))
    _add_user(request, document)
    if document.get("service_tier") in ("auto", "standard_only"):
        request["service_tier"] = document["service_tier"]
    return request


def _refuse_unsupported(document: Json) -> None:
    if optional(document, "n", int) not in (None, 1):
        raise InvalidRequest("`n` must be 1: a Messages upstream gives one answer")
    if "audio" in (optional(document, "modalities", list) or ()):
        raise InvalidRequest("a Messages upstream cannot answer with audio")


def _add_history(request: Json, document: Json, system_messages: bool) -> None:
    messages = required(document, "messages", list)
    if not messages:
        raise InvalidRequest("`messages` must not be empty")
    if document.get("system"):
        messages = [{"role": "system", "content": document["system"]}, *messages]
    system, turns = translate_history(messages, system_messages=system_messages)
    if system:
        request["system"] = system
    request["messages"] = turns


def add_format(request: Json, response_format: Json) -> None:
    kind = response_format.get("type")
    if kind in ("text", None):
        return
    if kind not in ("json_object", "json_schema"):
        raise InvalidRequest("`response_format.type` must be text, json_object or json_schema")
    wanted = required(response_format, "json_schema", dict) if kind == "json_schema" else {}
    schema = optional(wanted, "schema", dict)
    if schema and (description := optional(wanted, "description", str)):
        schema = {"description": description} | schema
    if not schema:
        _instruct(request, "Reply with one JSON object and nothing else.")
    elif narrowed := enforceable(schema):
        _configure_output(request, format={"type": "json_schema", "schema": narrowed})
    else:
        _instruct(
            request, f"Reply with JSON that fits this schema, and nothing else: {dumps(schema).decode()}"
        )


def _ask_instead_of_forcing(request: Json) -> None:
    choice = request["tool_choice"]
    name = choice.pop("name", None)
    choice["type"] = "auto"
    _instruct(request, f"Reply by calling the tool `{name}`." if name else "Reply by calling a tool.")


def _instruct(request: Json, sentence: str) -> None:
    """For what the model can only be asked to do."""
    request.setdefault("system", []).append(text_block(sentence))


def _configure_output(request: Json, **settings: object) -> None:
    request["output_config"] = settings | (optional(request, "output_config", dict) or {})


def _settle_prefill(request: Json, profile: ModelProfile) -> None:
    """Chat answers after a final assistant message. Messages continues it, where it takes one at all."""
    turn = request["messages"][-1]
    if turn["role"] != "assistant":
        return
    block = turn["content"][-1]
    has_format = as_object(request.get("output_config")).get("format")
    if profile.refuses_prefill or has_format or block["type"] != "text":
        request["messages"].append({"role": "user", "content": [text_block(GO_ON)]})
    else:
        block["text"] = block["text"].rstrip()  # It may not end in white space.


def add_thinking(request: Json, document: Json, profile: ModelProfile) -> None:
    reasoning = optional(document, "reasoning", dict) or {}
    effort = optional(document, "reasoning_effort", str) or optional(reasoning, "effort", str)
    budget = optional(reasoning, "max_tokens", int)
    if effort == "none" or reasoning.get("enabled") is False:
        if profile.least_thinking == "adaptive":
            _configure_output(request, effort="low")
        elif profile.least_thinking:
            request["thinking"] = {"type": profile.least_thinking}
        return
    if not (effort or budget or reasoning.get("enabled")):
        return
    if effort and effort not in _BUDGETS:
        raise InvalidRequest(f"the reasoning effort must be none, {', '.join(_BUDGETS)}")
    if profile.adaptive_thinking and effort:
        nearest = {"minimal": "low", "xhigh": "xhigh" if profile.xhigh_effort else "high"}
        _configure_output(request, effort=nearest.get(effort, effort))
    if _forces_a_call(request):
        return  # Messages refuses to think before a forced call.
    if profile.adaptive_thinking:
        request["thinking"] = {"type": "adaptive", "display": "summarized"}  # Newer models hide it otherwise.
    elif request["max_tokens"] > _MIN_BUDGET and not _continues_without_thinking(request["messages"]):
        budget = min(budget or _BUDGETS[effort or "medium"], request["max_tokens"] * 4 // 5)
        request["thinking"] = {"type": "enabled", "budget_tokens": max(budget, _MIN_BUDGET)}
    if (reasoning.get("exclude") or document.get("include_reasoning") is False) and request.get("thinking"):
        request["thinking"]["display"] = "omitted"


def _forces_a_call(request: Json) -> bool:
    return request.get("tool_choice", {}).get("type") in ("any", "tool")


def _continues_without_thinking(turns: list[Json]) -> bool:
    """A thinking budget is refused in a tool round or prefill whose thinking the client did not keep."""
    opening = None
    for turn in reversed(turns):
        if turn["role"] != "assistant":
            continue
        if turn is not turns[-1] and all(block["type"] != "tool_use" for block in turn["content"]):
            break
        opening = turn["content"][0]
    return opening is not None and opening["type"] not in THINKING_TYPES


def _add_sampling(request: Json, document: Json, profile: ModelProfile) -> None:
    sampling = {
        key: document[key] for key in ("temperature", "top_p", "top_k") if document.get(key) is not None
    }
    for key, value in sampling.items():
        if type(value) not in (int, float, Decimal):
            raise InvalidRequest(f"`{key}` must be a number")
    if profile.fixed_sampling or request.get("thinking", {}).get("type") in ("enabled", "adaptive"):
        return  # Thinking fixes the sampling too.
    if sampling.get("top_k", 0) <= 0:
        sampling.pop("top_k", None)
    if "temperature" in sampling:
        sampling["temperature"] = min(sampling["temperature"], 1)
        if "top_p" in sampling:  # Claude takes one of the two, so a neutral temperature gives way.
            del sampling["temperature" if sampling["temperature"] == 1 and sampling["top_p"] < 1 else "top_p"]
    request.update(sampling)


def _add_stop(request: Json, stop: object) -> None:
    if stop is None:
        return
    sequences: list[Any] = stop if isinstance(stop, list) else [stop]
    if not all(isinstance(sequence, str) for sequence in sequences):
        raise InvalidRequest("`stop` must be a string or an array of strings")
    if kept := [sequence for sequence in sequences if sequence.strip()]:  # `Trimmer` sees to the rest.
        request["stop_sequences"] = kept


def _add_user(request: Json, document: Json) -> None:
    user = (
        optional(optional(document, "metadata", dict) or {}, "user_id", str)
        or optional(document, "user", str)
        or optional(document, "safety_identifier", str)
    )
    if user:
        is_opaque = len(user) <= _MAX_USER_ID and "@" not in user
        request["metadata"] = {"user_id": user if is_opaque else sha256(user.encode()).hexdigest()}
