"""The provider's core: accepts or refuses a request and bills it. No I/O, and it is handed the time."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from warmline.errors import InvalidRequest
from warmline.jsonio import Json
from warmline.models.profiles import profile_for
from warmline_cli.simulator import claude_checks, claude_prompt, openai_prompt, openrouter, thinking
from warmline_cli.simulator.backends import Backends
from warmline_cli.simulator.cache import Cache, Writes, bill_automatically, bill_breakpoints, bill_markers
from warmline_cli.simulator.openai_prompt import OpenAIPrompt
from warmline_cli.simulator.prompt import FIVE_MINUTES, HALF_HOUR, HOUR, Marker, Prompt, Usage
from warmline_cli.simulator.rules import Dialect, Flavour, Quirks, Rules

COARSE_INTERVALS = re.compile(r"gpt-5[-.]5")
UNKNOWN_TO_ANTHROPIC = ("session_id", "provider", "prompt_cache_key", "stream_options")
UNKNOWN_TO_OPENAI = ("session_id", "provider", "cache_control", "thinking")


@dataclass(frozen=True, slots=True)
class Bill:
    usage: Usage
    backend: str
    begin: Callable[[], None]  # Call as the response begins: it makes the writes readable.
    dropped: list[Json]  # The thinking blocks that were left out.
    binding: thinking.Binding | None  # Signs the reply's thinking, if thinking is on.
    marked_prompt: Prompt | None  # Set where only markers make the provider cache.


@dataclass(frozen=True, slots=True)
class ClaudePrompt:
    prompt: Prompt
    dropped: list[Json]
    binding: thinking.Binding | None


class Ledger:
    """Header names are expected in lower case."""

    def __init__(
        self,
        flavour: Flavour = "relay",
        backends: int = 1,
        rules: Rules | None = None,
        quirks: Quirks | None = None,
    ) -> None:
        self.flavour = flavour
        self.rules = rules or Rules()
        self.quirks = quirks or Quirks()
        self._backends = Backends(backends)

    def count_tokens(self, headers: Mapping[str, str], body: Json) -> int:
        with _refusing_malformed():
            return _read_claude(body, _betas(headers), "").prompt.tokens

    def bill(self, dialect: Dialect, headers: Mapping[str, str], body: Json, now: float) -> Bill:
        account = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        with _refusing_malformed():
            reading = self._read(dialect, headers, body, account)
            self._apply_quirks(reading.prompt)
            self._check_length(reading.prompt, body["model"])
            if self.flavour == "openrouter":
                backend, session = self._backends.for_openrouter(body, headers, account, now)
            else:
                backend, session = self._backends.for_relay(body), None
        usage, writes = self._charge(backend.cache, reading, body, now)
        if session and (session.named or usage.read or writes):
            self._backends.stick(session, backend, now)
        begin = partial(backend.cache.store, writes, now, now + self.rules.readable_after)
        if isinstance(reading, ClaudePrompt):
            return Bill(usage, backend.name, begin, reading.dropped, reading.binding, reading.prompt)
        return Bill(usage, backend.name, begin, [], None, None)

    def _read(
        self, dialect: Dialect, headers: Mapping[str, str], body: Json, account: str
    ) -> ClaudePrompt | OpenAIPrompt:
        on_openrouter = self.flavour == "openrouter"
        takes_markers = profile_for(body["model"]).takes_markers
        if dialect == "messages":
            _refuse_fields(body, () if on_openrouter else UNKNOWN_TO_ANTHROPIC)
            claude_checks.check_parameters(body, headers.get("anthropic-version", ""))
            return _read_claude(body, _betas(headers), account)
        _refuse_fields(body, UNKNOWN_TO_OPENAI if self.flavour == "openai" else ())
        if (body.get("stream_options") or {}).get("include_usage") and not body.get("stream"):
            raise InvalidRequest("stream_options: only allowed when stream is true")
        if dialect == "responses":
            messages = openai_prompt.messages_of_responses(body)
        elif on_openrouter and takes_markers:
            return _read_claude(openrouter.as_messages(body), [], account)
        else:
            messages = body["messages"]
            openai_prompt.check_tool_pairs(messages)
        return openai_prompt.read(body, messages, account, converts_markers=on_openrouter)

    def _apply_quirks(self, prompt: Prompt) -> None:
        if self.quirks.refuse_markers and prompt.markers:
            raise InvalidRequest("Improperly formed request.")
        if self.quirks.refuse_1h and any(marker.ttl == HOUR for marker in prompt.markers):
            raise InvalidRequest("cache_control.ttl: Extra inputs are not permitted")
        if self.quirks.shorten_1h:
            prompt.markers = [Marker(marker.block, FIVE_MINUTES) for marker in prompt.markers]
        if self.quirks.ignore_markers:
            prompt.markers = []

    def _check_length(self, prompt: Prompt, model: str) -> None:
        window = self.rules.context_window or profile_for(model).context_window
        if prompt.tokens > window:
            raise InvalidRequest(f"prompt is too long: {prompt.tokens} tokens > {window} maximum")

    def _charge(
        self, cache: Cache, reading: ClaudePrompt | OpenAIPrompt, body: Json, now: float
    ) -> tuple[Usage, Writes]:
        prompt, profile = reading.prompt, profile_for(body["model"])
        minimum = profile.min_tokens if self.rules.min_tokens is None else self.rules.min_tokens
        if isinstance(reading, ClaudePrompt):
            return bill_markers(cache, prompt, minimum, self.rules, now)
        if profile.family == "claude":
            return Usage(prompt.tokens), {}
        if profile.family == "openai" and profile.charges_writes:
            return bill_breakpoints(cache, prompt, *reading.breakpoints(), minimum, now)
        interval = 2048 if COARSE_INTERVALS.search(body["model"]) else 128
        ttl = HALF_HOUR if body.get("prompt_cache_retention") == "24h" else FIVE_MINUTES
        return bill_automatically(cache, prompt, interval, ttl, minimum, now)


def _read_claude(body: Json, betas: list[str], account: str) -> ClaudePrompt:
    turns = claude_prompt.turns_of(body)
    claude_checks.check_conversation(body, turns, betas)
    turns, dropped, binding = thinking.verify(body, turns)
    prompt = claude_prompt.read(body, turns, betas, account)
    return ClaudePrompt(prompt, dropped, binding)


def _betas(headers: Mapping[str, str]) -> list[str]:
    return sorted({beta.strip() for beta in headers.get("anthropic-beta", "").split(",")} - {""})


def _refuse_fields(body: Json, names: tuple[str, ...]) -> None:
    for name in names:
        if name in body:
            raise InvalidRequest(f"{name}: Extra inputs are not permitted")


@contextmanager
def _refusing_malformed() -> Iterator[None]:
    """Stands in for a schema: a request that cannot be read is the caller's mistake."""
    try:
        yield
    except KeyError as error:
        raise InvalidRequest(f"{error.args[0]}: Field required") from error
    except (TypeError, AttributeError, RecursionError) as error:
        raise InvalidRequest(f"a field has the wrong type: {error}") from error
