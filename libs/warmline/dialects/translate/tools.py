"""Chat's tools, in all their forms, as Messages tools."""

import msgspec

from warmline.dialects.shapes import as_object, as_objects, as_text, optional, optional_objects, required
from warmline.dialects.translate.schemas import enforceable
from warmline.errors import InvalidRequest
from warmline.jsonio import Json

_CHOICES = {"auto": "auto", "none": "none", "required": "any", "any": "any"}
_MAX_STRICT_TOOLS = 20


class CallStyle(msgspec.Struct, frozen=True):
    """The form in which a Chat client expects calls. A Messages reply does not tell."""

    is_legacy: bool = False  # One `function_call`, for a client that sent `functions`.
    free_form: frozenset[str] = frozenset()  # The tools that take text instead of JSON.


def call_style(document: Json) -> CallStyle:
    tools = as_objects(document.get("tools"))
    names = (as_text(as_object(tool["custom"]).get("name")) for tool in tools if "custom" in tool)
    return CallStyle(bool(document.get("functions")) and not tools, frozenset(names))


def tool_fields(document: Json) -> Json:
    """`tools` and `tool_choice`, where there are any."""
    declared, choice = optional_objects(document, "tools"), document.get("tool_choice")
    one_call = optional(document, "parallel_tool_calls", bool) is False
    if not declared and (functions := optional_objects(document, "functions")):
        declared, choice, one_call = (
            [{"function": each} for each in functions],
            document.get("function_call"),
            True,
        )
    if (search := optional(document, "web_search_options", dict)) is not None:
        declared = [*declared, _web_search(search)]
    tools: dict[str, Json] = {}
    for tool in map(_tool, declared):
        tools.setdefault(tool["name"], tool)  # Messages refuses a name that is declared twice.
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = required(choice, "allowed_tools", dict)
        names = {_name(tool) for tool in optional_objects(allowed, "tools")}
        tools = {name: tool for name, tool in tools.items() if name in names}
        choice = required(allowed, "mode", str)
    if not tools:
        return {}
    for tool in [tool for tool in tools.values() if tool.get("strict")][_MAX_STRICT_TOOLS:]:
        del tool["strict"]
    fields: Json = {"tools": list(tools.values())}
    if choice is not None or one_call:
        fields["tool_choice"] = _choice("auto" if choice is None else choice)
        if one_call and fields["tool_choice"]["type"] != "none":
            fields["tool_choice"]["disable_parallel_tool_use"] = True
    return fields


def _name(tool: Json) -> str:
    return required(optional(tool, "function", dict) or optional(tool, "custom", dict) or tool, "name", str)


def _tool(tool: Json) -> Json:
    if custom := optional(tool, "custom", dict):
        function = _as_function(custom)
    elif tool.get("type") == "function" or "function" in tool:
        function = required(tool, "function", dict)
    else:
        return {**tool, "name": _name(tool)}  # One of Anthropic's own.
    result: Json = {"name": required(function, "name", str)}
    if description := optional(function, "description", str):
        result["description"] = description
    schema = optional(function, "parameters", dict) or {"properties": {}}
    result["input_schema"] = schema = schema if "type" in schema else {"type": "object", **schema}
    if optional(function, "strict", bool) and (narrowed := enforceable(schema)):
        result |= {"input_schema": narrowed, "strict": True}
    if marker := tool.get("cache_control") or function.get("cache_control"):
        result["cache_control"] = marker
    return result


def _as_function(custom: Json) -> Json:
    """A free-form tool becomes a function of one string."""
    text = {"type": "string"}
    if grammar := optional(optional(custom, "format", dict) or {}, "grammar", dict):
        syntax, definition = required(grammar, "syntax", str), required(grammar, "definition", str)
        text["description"] = f"Must match this {syntax} grammar:\n{definition}"
    return custom | {"parameters": {"type": "object", "properties": {"input": text}, "required": ["input"]}}


def _web_search(options: Json) -> Json:
    tool: Json = {"type": "web_search_20250305", "name": "web_search"}
    if place := optional(optional(options, "user_location", dict) or {}, "approximate", dict):
        tool["user_location"] = {"type": "approximate", **place}
    return tool


def _choice(choice: object) -> Json:
    kind = choice.get("type") if isinstance(choice, dict) else choice
    if isinstance(kind, str) and kind in _CHOICES:
        return {"type": _CHOICES[kind]}
    if isinstance(choice, dict):
        return {"type": "tool", "name": _name(choice)}
    raise InvalidRequest("`tool_choice` must be auto, none, required or a tool")
