"""Typed conversations and replies: what is the same in every format. Each dialect's `typed` has the rest."""

import re
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from warmline import jsonio
from warmline.dialects.shapes import as_object, as_text
from warmline.errors import InvalidRequest
from warmline.jsonio import Json
from warmline.models.profiles import profile_for
from warmline.v1 import common_pb2 as pb

# Google's stand-in for the signature of a call that Gemini did not make.
UNSIGNED_CALL = "skip_thought_signature_validator"

_REPLY_TOKENS = 1024
_ROLES = {pb.ROLE_USER: "user", pb.ROLE_ASSISTANT: "assistant"}
_EFFORTS = {number: name.removeprefix("EFFORT_").lower() for name, number in pb.Effort.items() if number}
_SPEAKERS = {"image": "user", "document": "user", "thinking": "assistant", "tool_call": "assistant"}
_STRICT_SCHEMAS_LACK = frozenset({"oneOf", "allOf", "not", "if", "patternProperties", "uniqueItems"})


class Piece(NamedTuple):
    """A part of a turn, in wire form."""

    kind: str  # As in `Part`, or "result". Empty for what only its own provider understands.
    wire: Json


class Writer(ABC):
    """Writes one conversation, without its `volatile`. `model` is the well-known name."""

    DIALECT: ClassVar[pb.Dialect.ValueType]
    CARRIES_THINKING_OF: ClassVar[tuple[str, ...]] = ()  # These makers, whichever format it came in.

    def __init__(self, conversation: pb.Conversation, model: str) -> None:
        if not conversation.model or not conversation.history:
            missing = "history" if conversation.model else "model"
            raise InvalidRequest("a conversation needs `model` and `history`", missing)
        if conversation.max_tokens < 0:
            raise InvalidRequest("`max_tokens` must not be negative", "max_tokens")
        self.conversation, self.maker, self.profile = conversation, _maker_of(model), profile_for(model)
        self.persona = conversation.persona if conversation.persona.strip() else ""
        self.effort = _EFFORTS.get(conversation.effort, "")
        self.schema = _json_in(conversation.output_schema_json, "output_schema_json")
        self.parameters = _json_in(conversation.parameters_json, "parameters_json")
        thinks = self.effort not in ("", "none")
        self.limit = conversation.max_tokens or (self.profile.max_output if thinks else _REPLY_TOKENS)

    @abstractmethod
    def document(self) -> Json:
        """The request, but for its model, the limit on its reply and the caller's parameters."""

    @abstractmethod
    def turn(self, role: str, pieces: list[Piece]) -> list[Json]:
        """The messages that say it."""

    @abstractmethod
    def attachment(self, kind: str, attachment: pb.Attachment) -> Json: ...

    @abstractmethod
    def thinking(self, thinking: pb.Thinking, extra: Json) -> Json | None:
        """`extra` is what `Reader.part` kept for this format. `None` if it cannot be replayed."""

    @abstractmethod
    def call(self, call: pb.ToolCall, arguments: Json, extra: Json) -> Json: ...

    @abstractmethod
    def result(self, result: pb.ToolResult) -> Json: ...

    def text(self, text: str, extra: Json) -> Json:
        return {"type": "text", "text": text, **extra}

    def say(self, role: str, text: str) -> Json:
        return {"role": role, "content": text}

    def fields(self, sections: Container[str]) -> Json:
        document = self.document()
        for name in self.parameters:
            if name == "model" or (name in sections and name in document):
                message = f"`parameters_json` repeats `{name}`, which the conversation sets"
                raise InvalidRequest(message, "parameters_json")
        return _merged(document, self.parameters)

    def tools(self, schema_key: str) -> list[Json]:
        tools = []
        for number, tool in enumerate(self.conversation.tools):
            schema = _json_in(tool.input_schema_json, f"tools[{number}].input_schema_json")
            description = {"description": tool.description} if tool.description else {}
            schema = schema or {"type": "object", "properties": {}}
            tools.append({"name": tool.name, **description, schema_key: schema})
        return tools

    def history(self) -> list[Json]:
        messages = []
        for number, turn in enumerate(self.conversation.history):
            if (role := _ROLES.get(turn.role)) is None:
                raise InvalidRequest(f"history[{number}] needs a `role`", f"history[{number}].role")
            fields = turn.ListFields()
            if len(fields) == 2 and type(text := fields[1][1]) is str and not text.isspace():
                messages.append(self.say(role, text))  # Most of any long chat.
                continue
            try:
                messages += self._messages_of(role, turn)
            except InvalidRequest as error:
                field = f"history[{number}].{error.field}".rstrip(".")
                raise InvalidRequest(f"history[{number}]: {error}", field) from None
        return messages

    def _messages_of(self, role: str, turn: pb.Turn) -> list[Json]:
        if turn.tool_calls if role == "user" else turn.tool_results:
            raise InvalidRequest("the assistant makes tool calls and the user answers them")
        pieces = [Piece("result", self.result(result)) for result in turn.tool_results]
        for number, part in enumerate(turn.parts):
            kind = part.WhichOneof("kind") or ""
            try:
                if _SPEAKERS.get(kind, role) != role:
                    raise InvalidRequest(f"`{kind}` belongs in a turn of the {_SPEAKERS[kind]}")
                if wire := self._wire(kind, part):
                    pieces.append(Piece(kind, wire))
            except InvalidRequest as error:
                raise InvalidRequest(str(error), f"parts[{number}]") from None
        if (text := turn.text).strip():
            pieces.append(Piece("text", self.text(text, {})))
        for number, call in enumerate(turn.tool_calls):
            arguments = _json_in(call.input_json, f"tool_calls[{number}].input_json")
            pieces.append(Piece("tool_call", self.call(call, arguments, {})))
        # A reply may be empty, or cut off in mid-thought. Providers refuse to read either back.
        while pieces and pieces[-1].kind == "thinking":
            pieces.pop()
        if not pieces and role == "user":
            raise InvalidRequest("the turn is empty")
        return self.turn(role, pieces) if pieces else []

    def _wire(self, kind: str, part: pb.Part) -> Json | None:
        extra: Json = {}
        if part.HasField("origin"):
            origin = part.origin
            is_same_maker = _maker_of(origin.model) == self.maker
            if is_same_maker and origin.dialect == self.DIALECT:
                extra = _json_in(origin.extra_json, "extra_json")
            elif kind == "thinking" and not (is_same_maker and self.maker in self.CARRIES_THINKING_OF):
                return None  # Its signature could not be checked.
        match kind:
            case "text":
                return self.text(text, extra) if (text := part.text).strip() or extra else None
            case "tool_call":
                return self.call(part.tool_call, _json_in(part.tool_call.input_json, "input_json"), extra)
            case "thinking":
                return self.thinking(part.thinking, extra)
            case "image" | "document":
                return self.attachment(kind, _checked(getattr(part, kind)))
        return extra


class Delta(NamedTuple):
    kind: str  # "text", "thinking" or "tool_call".
    text: str
    call: int = 0  # Which of the reply's calls.
    call_id: str = ""
    name: str = ""


class Reader(ABC):
    """Reads one reply, whole or streamed."""

    DIALECT: ClassVar[pb.Dialect.ValueType]

    def __init__(self, model: str) -> None:
        self.model = model

    @abstractmethod
    def parts(self, reply: Json) -> Iterator[pb.Part]: ...

    @abstractmethod
    def deltas(self, event: Json) -> Iterator[Delta]:
        """What a stream's next event adds."""

    @abstractmethod
    def streamed(self) -> Json:
        """The events so far, as a reply that `parts` can read."""

    def part(self, source: Json, understood: Container[str], **kind: Any) -> pb.Part:
        """The rest of `source` is kept, since its provider may need it back."""
        extra = {
            name: value for name, value in source.items() if name not in understood and value is not None
        }
        if not extra and "thinking" not in kind:
            return pb.Part(**kind)
        origin = pb.Origin(dialect=self.DIALECT, model=self.model, extra_json=jsonio.dumps(extra))
        return pb.Part(origin=origin, **kind)


def call_in(call_id: object, name: object, arguments: object) -> pb.ToolCall:
    input_json = jsonio.dumps(arguments_in(arguments))
    return pb.ToolCall(id=as_text(call_id), name=as_text(name), input_json=input_json)


def arguments_in(arguments: object) -> Json:
    """Arguments that the model garbled stay in the history, and must not fail every later turn."""
    if not isinstance(arguments, str):
        return as_object(arguments)
    try:
        return jsonio.loads(arguments.strip().encode() or b"{}")
    except InvalidRequest:
        return {"arguments": arguments}


def error_in(document: Json) -> str:
    """What an upstream's error, or the event that ends a failed stream, says."""
    match as_object(document.get("response")) or document:
        case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
            return message
    return ""


def result_text(result: pb.ToolResult) -> str:
    """For a format that cannot flag a failure."""
    return f"Error: {result.text}" if result.is_error else result.text


def encoded(attachment: pb.Attachment) -> str:
    return b64encode(attachment.data).decode()


def address_of(attachment: pb.Attachment) -> str:
    return attachment.url or f"data:{attachment.media_type};base64,{encoded(attachment)}"


def plain_text_in(attachment: pb.Attachment) -> str | None:
    """`None` unless it is a text file."""
    if attachment.url or not re.match(r"text/|.*[/+-](json|xml|yaml)\b", attachment.media_type.lower()):
        return None
    try:
        return attachment.data.decode("utf-8-sig")
    except ValueError:
        raise InvalidRequest("a text file must be UTF-8") from None


def as_document(name: str, text: str) -> str:
    """A text file for a format that takes none, told apart from the user's own words."""
    body = text.replace("</document", "<\\/document")
    return f"<document name={jsonio.dumps(name).decode()}>\n{body}\n</document>"


def named_schema(schema: Json) -> Json:
    """OpenAI enforces only a strict schema, and refuses one that cannot be."""
    return {"name": "reply", "schema": schema, "strict": "properties" in schema and _is_strict(schema)}


def _is_strict(schema: object) -> bool:
    if isinstance(schema, list):
        return all(map(_is_strict, schema))
    if not isinstance(schema, dict) or schema.keys().isdisjoint(("type", "$ref", "anyOf")):
        return False
    named = as_object(schema.get("properties"))
    if "object" in str(schema.get("type")):
        required = schema.get("required")
        is_closed = schema.get("additionalProperties") is False
        if not (is_closed and isinstance(required, list) and all(name in required for name in named)):
            return False
    inner = [*named.values(), *as_object(schema.get("$defs")).values()]
    inner += [schema[name] for name in ("items", "anyOf") if name in schema]
    return _STRICT_SCHEMAS_LACK.isdisjoint(schema) and _is_strict(inner)


def _checked(attachment: pb.Attachment) -> pb.Attachment:
    if not (attachment.url or (attachment.HasField("data") and attachment.media_type)):
        raise InvalidRequest("an attachment needs a `url`, or `data` and a `media_type`")
    return attachment


def _json_in(data: bytes, field: str) -> Json:
    try:
        return jsonio.loads(data) if data else {}
    except InvalidRequest as error:
        raise InvalidRequest(f"`{field}`: {error}", field) from None


def _merged(ours: Json, theirs: Json) -> Json:
    both = (name for name, value in theirs.items() if type(value) is type(ours.get(name)) is dict)
    return ours | theirs | {name: _merged(ours[name], theirs[name]) for name in both}


@lru_cache(maxsize=1024)
def _maker_of(model: str) -> str:
    if (family := profile_for(model).family) not in ("automatic", "other"):
        return family
    return re.split(r"[^a-z]", model.lower().rpartition("/")[2])[0]
