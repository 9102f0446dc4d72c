"""What a wire format is made of: its facts, its requests (`Prompt`) and its replies."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from warmline import jsonio
from warmline.dialects.outcome import Outcome
from warmline.dialects.prompt import Prompt
from warmline.dialects.shapes import as_objects, parse
from warmline.dialects.sse import StreamReader, all_events, event_data
from warmline.dialects.typed import Reader, Writer
from warmline.errors import InvalidRequest
from warmline.jsonio import Json
from warmline.models.profiles import ModelProfile
from warmline.prompt.edits import MarkerStyle
from warmline.v1 import common_pb2 as pb

_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class Unfoldable(Exception):
    """The stream holds something that its plain form would lose."""


class Replies(ABC):
    """Whatever an upstream sends, reading it never raises."""

    @abstractmethod
    def outcome(self, reply: Json) -> Outcome: ...

    @abstractmethod
    def text(self, reply: Json) -> str:
        """What the model said, without its thinking or tool calls."""

    @abstractmethod
    def uses_tools(self, reply: Json) -> bool:
        """The stop reason does not show tools that the provider ran itself, such as a web search."""

    @abstractmethod
    def open_stream(self, *, hides_usage: bool = False) -> StreamReader: ...

    @abstractmethod
    def error(self, status: int, message: str) -> Json: ...

    @abstractmethod
    def error_event(self, message: str) -> bytes:
        """Ends a stream that broke."""

    @abstractmethod
    def reissued(self, reply: Json, request_id: str, *, with_thinking: bool) -> Json:
        """A stored reply under a new id, and with no usage. Clients take two replies with one id for one."""

    @abstractmethod
    def folded(self, events: list[Json]) -> Json:
        """A stream's events as the plain reply that says the same. Raises `Unfoldable`."""

    @abstractmethod
    def unfolded(self, reply: Json, *, with_usage: bool) -> Iterator[bytes]:
        """A plain reply as a stream."""

    def as_stream(self, reply: Json, query: str, *, with_usage: bool) -> tuple[str, bytes]:
        """The content type and the body, in the form that a request's query asks for."""
        return "text/event-stream", b"".join(self.unfolded(reply, with_usage=with_usage))

    def payloads(self, data: bytes) -> Iterable[bytes]:
        """The JSON texts of a whole stream."""
        return (each for each in map(event_data, all_events(data)) if each not in (b"", b"[DONE]"))

    def model_list(self, lists: Iterable[Json]) -> Json:
        """Several upstreams' lists as one."""
        models = {str(model.get("id")): model for each in lists for model in as_objects(each.get("data"))}
        return {"object": "list", "data": list(models.values()), "has_more": False}

    def fold_stream(self, data: bytes) -> bytes | None:
        """`None` unless the stream is complete, and nothing of it is lost."""
        reader = self.open_stream()
        reader.feed(data)
        reader.finish()
        if not (reader.outcome.complete and reader.outcome.stop_reason):
            return None
        try:
            return jsonio.dumps(self.folded(list(map(jsonio.loads, self.payloads(data)))))
        except (Unfoldable, InvalidRequest, RecursionError):
            return None


@dataclass(frozen=True, eq=False, kw_only=True)
class Dialect:
    id: pb.Dialect.ValueType
    name: str
    endpoint: str  # What follows the version in an address; with the version, if clients choose that.
    counting_endpoint: str = ""
    stream_query: str = ""  # Without it, a stream is JSON and not events.
    prompts: type[Prompt]
    replies: Replies
    writer: type[Writer]  # These two are for typed calls.
    reader: type[Reader]
    usual_mode: str  # On a host of which nothing is known.
    key_headers: Sequence[str] = ("authorization",)  # On such a host.
    headers: Mapping[str, str] = field(default_factory=dict)  # Required, so a request that has them is of it.
    marker_styles: Sequence[MarkerStyle] = ()
    binds_with_betas: bool = False  # The provider can be asked to hide old notes, and to drop stale thinking.
    is_strict: bool = False  # An unknown field is refused, so none is added for a pin or a salt.
    is_rare: bool = False  # Among known providers, only those that say so speak it.
    stored_as: object  # In the keys of stored answers.

    @property
    def pattern(self) -> str:
        """A regular expression for what follows the version in an address of its endpoint."""
        return re.escape(self.endpoint)

    def endpoint_at(self, path: str) -> str:
        """Which of its two endpoints the path is, if either."""
        return path if path in (self.endpoint, self.counting_endpoint) else ""

    def claims(self, path: str, query: str, header_names: Container[str]) -> bool:
        """Whether a request to some other endpoint comes from a client of this dialect."""
        return any(name in header_names for name in self.headers)

    def received(self, path: str, query: str) -> tuple[str, str, dict[str, str]]:
        """A client's path and query as they are passed on, and as headers what must not stay in them."""
        return path, query, {}

    def model_of(self, body: bytes, path: str) -> str:
        """Even of a request that a provider would refuse."""
        return str(jsonio.loads(body).get("model", ""))

    def read(self, body: bytes, path: str = "") -> Prompt:
        prompt = self.prompts.read(fields := jsonio.loads(body), path)
        if prompt.fields is fields:
            vars(prompt)["body"] = body  # Unedited, it is sent byte for byte.
        return prompt

    def typed(self, conversation: pb.Conversation, known_model: str = "") -> Prompt:
        """Without the conversation's `volatile`."""
        writer = self.writer(conversation, known_model or conversation.model)
        prompt = self.prompts.read(writer.fields(self.prompts.SECTIONS) | {"model": conversation.model})
        if prompt.reply_limit is not None and not conversation.max_tokens:
            return prompt
        return prompt.limit_reply(writer.limit, writer.profile)

    def question(self, model: str, text: str) -> Prompt:
        return self.prompts(model, {}, [], [], []).asking_alone(text, model)

    def error_body(self, status: int, message: str) -> bytes:
        return jsonio.dumps(self.replies.error(status, message))


class Translation:
    """Between one client's request and its upstream. This one is for when both speak the same dialect."""

    is_needed = False

    def __init__(self, upstream: Dialect, asked: Prompt | None = None) -> None:
        self.upstream, self._wants_usage = upstream, asked is None or asked.wants_streamed_usage

    def request(self, prompt: Prompt, profile: ModelProfile, *, system_messages: bool) -> Prompt:
        """`system_messages` says whether the host honours that role in mid-conversation."""
        return prompt

    def reply(self, body: bytes) -> tuple[bytes, Outcome]:
        return body, self.upstream.replies.outcome(parse(body))

    def open_stream(self, *, we_asked_for_usage: bool = False) -> StreamReader:
        """A client that gets the upstream's own stream, as it asked for it, gets all of it."""
        return self.upstream.replies.open_stream(hides_usage=we_asked_for_usage and not self._wants_usage)

    def error(self, body: bytes, status: int) -> bytes:
        return body

    def models(self, body: bytes) -> bytes:
        return body


def error_type(status: int) -> str:
    return _ERROR_TYPES.get(status, "invalid_request_error" if 400 <= status < 500 else "api_error")
