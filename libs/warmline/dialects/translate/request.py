"""A Chat request as a Messages request."""

from decimal import Decimal
from hashlib import sha256
from typing import Any

from warmline.dialects.shapes import optional, optional_objects, required
from warmline.dialects.translate.content import THINKING_TYPES, text_block
from warmline.dialects.translate.history import translate_history
from warmline.errors import InvalidRequest
from warmline.jsonio import Json
from warmline.models.profiles import ModelProfile

_TRANSLATED = {
    *("messages", "system", "max_tokens", "max_completion_tokens", "stop", "response_format"),
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning", "reasoning_effort"),
    *("user", "safety_identifier", "metadata", "service_tier", "temperature", "top_p", "top_k"),
}
_DROPPED = {
    *("n", "modalities", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs"),
    *("seed", "store", "stream_options", "prediction", "verbosity", "moderation", "function_call"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("session_id", "provider", "transforms", "usage", "include_reasoning"),  # OpenRouter's.
}
_REFUSED = ("audio", "functions", "web_search_options")
_NOT_COPIED = frozenset((*_TRANSLATED, *_DROPPED, *_REFUSED))

_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any", "any": "any"}
_MIN_BUDGET = 1024
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576, "max": 32_768}
_MAX_USER_ID = 256
_JSON_ONLY = "Reply with one JSON object and nothing else."


def chat_to_messages(document: Json, profile: ModelProfile, *, system_messages: bool) -> Json:
    """`system_messages` says whether the host honours that role in mid-conversation; the model must too."""
    _refuse_unsupported(document)
    required(document, "model", str)
    request = {key: value for key, value in document.items() if key not in _NOT_COPIED and value is not None}
    limit = optional(document, "max_completion_tokens", int)
    limit = optional(document, "max_tokens", int) if limit is None else limit
    request["max_tokens"] = profile.max_output if limit is None or limit < 0 else limit
    _add_tools(request, document)
    _add_history(request, document, system_messages and profile.system_messages)
    _add_format(request, optional(document, "response_format", dict) or {})
    if not optional(document, "thinking", dict):
        _add_thinking(request, document, profile)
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
    for key in _REFUSED:
        if document.get(key) not in (None, []):
            raise InvalidRequest(f"`{key}` cannot be sent to a Messages upstream")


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


def _add_tools(request: Json, document: Json) -> None:
    tools = [_tool(tool) for tool in optional_objects(document, "tools")]
    if not tools:
        return
    request["tools"] = tools
    choice = document.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = required(choice, "allowed_tools", dict)
        names = {_tool(tool)["name"] for tool in optional_objects(allowed, "tools")}
        request["tools"] = [tool for tool in tools if tool["name"] in names]
        choice = required(allowed, "mode", str)
    one_call = optional(document, "parallel_tool_calls", bool) is False
    if choice is not None or one_call:
        request["tool_choice"] = _tool_choice("auto" if choice is None else choice)
        if one_call and choice != "none":
            request["tool_choice"]["disable_parallel_tool_use"] = True


def _tool(tool: Json) -> Json:
    if tool.get("type") == "custom" and "custom" in tool:
        raise InvalidRequest("free-form `custom` tools cannot be sent to a Messages upstream")
    if tool.get("type") != "function" and "function" not in tool:
        return {**tool, "name": required(tool, "name", str)}  # One of Anthropic's own.
    function = required(tool, "function", dict)
    result: Json = {"name": required(function, "name", str)}
    if description := optional(function, "description", str):
        result["description"] = description
    schema = optional(function, "parameters", dict) or {"properties": {}}
    result["input_schema"] = schema if "type" in schema else {"type": "object", **schema}
    if optional(function, "strict", bool):
        result["strict"] = True
    if marker := tool.get("cache_control") or function.get("cache_control"):
        result["cache_control"] = marker
    return result


def _tool_choice(choice: object) -> Json:
    if isinstance(choice, str) and choice in _TOOL_CHOICES:
        return {"type": _TOOL_CHOICES[choice]}
    if isinstance(choice, dict) and "function" in choice:
        return {"type": "tool", "name": required(required(choice, "function", dict), "name", str)}
    raise InvalidRequest("`tool_choice` must be auto, none, required or a function")


def _add_format(request: Json, response_format: Json) -> None:
    match response_format.get("type"):
        case "json_schema":
            schema = required(required(response_format, "json_schema", dict), "schema", dict)
            _configure_output(request, format={"type": "json_schema", "schema": schema})
        case "json_object":
            request.setdefault("system", []).append(text_block(_JSON_ONLY))
        case "text" | None:
            pass
        case _:
            raise InvalidRequest("`response_format.type` must be text, json_object or json_schema")


def _configure_output(request: Json, **settings: object) -> None:
    request["output_config"] = settings | (optional(request, "output_config", dict) or {})


def _add_thinking(request: Json, document: Json, profile: ModelProfile) -> None:
    reasoning = optional(document, "reasoning", dict) or {}
    effort = optional(document, "reasoning_effort", str) or optional(reasoning, "effort", str)
    budget = optional(reasoning, "max_tokens", int)
    if (
        effort == "none"
        or reasoning.get("enabled") is False
        or not (effort or budget or reasoning.get("enabled"))
    ):
        return
    if effort and effort not in _BUDGETS:
        raise InvalidRequest(f"the reasoning effort must be none, {', '.join(_BUDGETS)}")
    if profile.adaptive_thinking and effort:
        _configure_output(request, effort="low" if effort == "minimal" else effort)
    if request.get("tool_choice", {}).get("type") in ("any", "tool"):
        return  # Messages refuses to think before a forced call.
    if profile.adaptive_thinking:
        request["thinking"] = {"type": "adaptive"}
    elif request["max_tokens"] > _MIN_BUDGET and not _continues_without_thinking(request["messages"]):
        budget = min(budget or _BUDGETS[effort or "medium"], request["max_tokens"] * 4 // 5)
        request["thinking"] = {"type": "enabled", "budget_tokens": max(budget, _MIN_BUDGET)}
    if reasoning.get("exclude") and request.get("thinking"):
        request["thinking"]["display"] = "omitted"


def _continues_without_thinking(turns: list[Json]) -> bool:
    """A thinking budget is refused in a tool round or prefill whose thinking the client did not keep."""
    opening = None
    for turn in reversed(turns):
        if turn["role"] != "assistant":
            continue
        if turn is not turns[-1] and turn["content"][-1]["type"] != "tool_use":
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
    if kept := [sequence for sequence in sequences if sequence.strip()]:  # Messages refuses blank ones.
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
