"""The typed `Conversation` as provider JSON."""

from warmline import jsonio
from warmline.dialects.translate.content import text_block
from warmline.dialects.translate.reply import chat_tool_call
from warmline.errors import InvalidRequest
from warmline.jsonio import Json
from warmline.v1.common_pb2 import (
    DIALECT_CHAT,
    DIALECT_RESPONSES,
    ROLE_ASSISTANT,
    ROLE_USER,
    Conversation,
    Dialect,
    Tool,
    ToolCall,
    Turn,
)

_DEFAULT_MAX_TOKENS = 1024
_ROLES = {ROLE_USER: "user", ROLE_ASSISTANT: "assistant"}


def typed_request(conversation: Conversation, dialect: Dialect.ValueType) -> Json:
    _check(conversation, dialect)
    parameters = _object(conversation.parameters_json, "parameters_json")
    request: Json = {"model": conversation.model}
    if "max_completion_tokens" not in parameters:
        request["max_tokens"] = conversation.max_tokens or parameters.get("max_tokens", _DEFAULT_MAX_TOKENS)
    parameters.pop("max_tokens", None)
    request |= _chat(conversation) if dialect == DIALECT_CHAT else _messages(conversation)
    if repeated := request.keys() & parameters.keys():
        raise InvalidRequest(f"`parameters_json` repeats `{min(repeated)}`, which the conversation sets")
    return request | parameters


def _check(conversation: Conversation, dialect: Dialect.ValueType) -> None:
    if dialect == DIALECT_RESPONSES:
        raise InvalidRequest("a typed conversation can be sent as Messages or Chat, not as Responses")
    if not conversation.model or not conversation.history:
        raise InvalidRequest("a conversation needs `model` and `history`")
    if conversation.max_tokens < 0:
        raise InvalidRequest("`max_tokens` must not be negative")
    for position, turn in enumerate(conversation.history):
        if turn.role not in _ROLES:
            raise InvalidRequest(f"history[{position}] needs a `role`")
        if turn.tool_calls if turn.role == ROLE_USER else turn.tool_results:
            raise InvalidRequest(
                f"history[{position}]: the assistant makes tool calls and the user answers them"
            )
        if not (turn.text.strip() or turn.tool_calls or turn.tool_results):
            raise InvalidRequest(f"history[{position}] is empty")


def _messages(conversation: Conversation) -> Json:
    request: Json = {}
    if conversation.tools:
        request["tools"] = [_tool(tool, "input_schema") for tool in conversation.tools]
    if conversation.persona.strip():
        request["system"] = [text_block(conversation.persona)]
    request["messages"] = [
        {"role": _ROLES[turn.role], "content": _blocks(turn)} for turn in conversation.history
    ]
    return request


def _blocks(turn: Turn) -> list[Json]:
    return [
        *({"type": "tool_result", "tool_use_id": r.call_id, "content": r.text} for r in turn.tool_results),
        *([text_block(turn.text)] if turn.text.strip() else []),
        *({"type": "tool_use", "id": c.id, "name": c.name, "input": _input(c)} for c in turn.tool_calls),
    ]


def _chat(conversation: Conversation) -> Json:
    request: Json = {}
    if conversation.tools:
        request["tools"] = [
            {"type": "function", "function": _tool(t, "parameters")} for t in conversation.tools
        ]
    messages: list[Json] = []
    if conversation.persona.strip():
        messages.append({"role": "system", "content": conversation.persona})
    for turn in conversation.history:
        messages += (
            {"role": "tool", "tool_call_id": r.call_id, "content": r.text} for r in turn.tool_results
        )
        if turn.tool_calls:
            calls = [chat_tool_call(c.id, c.name, jsonio.dumps(_input(c)).decode()) for c in turn.tool_calls]
            messages.append({"role": "assistant", "content": turn.text or None, "tool_calls": calls})
        elif turn.text.strip():
            messages.append({"role": _ROLES[turn.role], "content": turn.text})
    return request | {"messages": messages}


def _tool(tool: Tool, schema_key: str) -> Json:
    schema = _object(tool.input_schema_json, "input_schema_json") or {"type": "object", "properties": {}}
    description = {"description": tool.description} if tool.description else {}
    return {"name": tool.name, **description, schema_key: schema}


def _input(call: ToolCall) -> Json:
    return _object(call.input_json, "input_json")


def _object(data: bytes, field: str) -> Json:
    try:
        return jsonio.loads(data or b"{}")
    except InvalidRequest as error:
        raise InvalidRequest(f"`{field}`: {error}") from None
