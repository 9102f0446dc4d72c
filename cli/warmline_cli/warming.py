"""Reads requests that are to be warmed, prices them, and sends them through a gateway."""

import asyncio
import codecs
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from warmline import dialects, jsonio, trace
from warmline.auth import CREDENTIAL_HEADERS
from warmline.dialects.shapes import as_object
from warmline.errors import InvalidRequest, Unauthenticated, Unavailable
from warmline.jsonio import Json
from warmline.models.prices import PriceList, written_tokens
from warmline.models.profiles import profile_for
from warmline.prompt.blocks import Prompt
from warmline.settings import Settings
from warmline.upstreams.client import Provider, Reply
from warmline.upstreams.hosts import ENDPOINTS
from warmline.v1.common_pb2 import DIALECT_CHAT, DIALECT_MESSAGES, DIALECT_RESPONSES, Usage

_SHORTEST_REPLY = 16  # Reasoning models accept no less, and a single token would mark a side request.
_ASSUMED_REPLY = 1024
_LIMITS = ("max_tokens", "max_completion_tokens")
_MOST_FILE_BYTES = 256 << 20
_ATTEMPTS = 5
_LONGEST_WAIT_SECONDS = 60
_NOT_COPIED = {*CREDENTIAL_HEADERS, "host", "content-length", "content-encoding", "idempotency-key"}
_ALWAYS = {"content-type": "application/json", "x-warmline-priority": "low", "x-warmline-compaction": "off"}
_DIALECTS = {f"/v1{path}": dialect for dialect, path in ENDPOINTS.items()}


@dataclass(frozen=True, slots=True)
class Job:
    line: int
    path: str
    headers: dict[str, str]
    prompt: Prompt
    tokens: int

    @property
    def wants_answer(self) -> bool:
        return _wants_answer(self.headers)

    @property
    def reply_tokens(self) -> int:
        limits = (self.prompt.fields.get(name) for name in _LIMITS)
        return next((limit for limit in limits if isinstance(limit, int)), _ASSUMED_REPLY)


def read(path: Path, headers: Mapping[str, str]) -> list[Job]:
    """The whole file is checked before anything is spent. `headers` win over each line's own."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MOST_FILE_BYTES:
        raise InvalidRequest(f"{path} is larger than 256 MB")
    jobs: dict[object, Job] = {}
    for number, line in enumerate(data.splitlines(), 1):
        if line := line.removeprefix(codecs.BOM_UTF8).strip():
            try:
                job = _job(number, line, headers)
            except (InvalidRequest, ValueError) as error:
                raise InvalidRequest(f"{path}, line {number}: {error}") from None
            jobs.setdefault((job.path, job.prompt.body, frozenset(job.headers.items())), job)
    if not jobs:
        raise InvalidRequest(f"{path} holds no requests")
    return list(jobs.values())


def quote(jobs: Sequence[Job], settings: Settings, ttl: str) -> str:
    """As if nothing were cached yet, no two prompts shared a prefix, and every reply ran to its limit."""
    prices, now, usd, unpriced = PriceList(settings.prices), time.time(), 0.0, set()
    for job in jobs:
        usage = Usage(output_tokens=job.reply_tokens)
        setattr(usage, f"write_{ttl}_tokens", job.tokens)
        if rates := prices.rates(job.prompt.model, "", now, job.tokens):
            usd += rates.cost(usage)
        else:
            unpriced.add(job.prompt.model)
    answers, tokens = sum(job.wants_answer for job in jobs), sum(job.tokens for job in jobs)
    missing = f" No price is known for {', '.join(map(repr, sorted(unpriced)))}." if unpriced else ""
    cost = "unknown" if unpriced and not usd else f"up to ${usd:,.4f} at list prices"
    return (
        f"Prompts to cache: {len(jobs)} (about {tokens:,} tokens). Answers to store: {answers}.\n"
        f"Estimated cost: {cost}.{missing}"
    )


async def send_all(jobs: Sequence[Job], url: str, key: str, show: Callable[[str], None]) -> int:
    """One at a time, so that each reads what the others wrote. Returns how many failed."""
    provider, failed = Provider(), 0
    try:
        for job in jobs:
            reply = await _send(provider, job, url, key)
            is_warm, text = _result(job, reply, await reply.read())
            failed += not is_warm
            show(f"line {job.line}: {text}")
    except Unavailable:
        raise Unavailable(f"no gateway answers at {url}; start `warmline serve`, or give --url") from None
    finally:
        await provider.close()
    return failed


def _job(number: int, line: bytes, chosen: Mapping[str, str]) -> Job:
    try:
        row = jsonio.loads(line)
    except InvalidRequest as error:
        raise ValueError(f"each line must be one JSON object, in UTF-8 ({error})") from None
    if not {"path", "body"} <= row.keys():
        raise ValueError('a line must look like {"path": "/v1/messages", "body": {...}}')
    call = trace.parse(number, jsonio.dumps(row | {"at": 0}))
    assert call is not None
    if (dialect := _DIALECTS[call.path.partition("?")[0]]) == DIALECT_RESPONSES:
        raise ValueError("Responses requests pass through the gateway, so it cannot warm them")
    own = {name: value for name, value in call.headers.items() if name not in _NOT_COPIED}
    headers = own | _ALWAYS | dict(chosen)
    fields = {name: value for name, value in row["body"].items() if name not in ("stream", "stream_options")}
    for name in _LIMITS:
        if not isinstance(limit := fields.get(name) or 0, int) or limit < 0:
            raise ValueError(f"`{name}` must be a whole number, without quotes or a decimal point")
    if not _wants_answer(headers):
        fields |= _shortest_reply(fields, is_chat=dialect == DIALECT_CHAT)
    prompt = Prompt.of(fields, dialect)
    if not prompt.messages:
        prompt = prompt.with_(messages=[{"role": "user", "content": "."}])
    return Job(number, call.path, headers, prompt, prompt.tokens)


def _wants_answer(headers: Mapping[str, str]) -> bool:
    return headers.get("x-warmline-answers", "").lower() not in ("", "creative")


def _shortest_reply(fields: Json, *, is_chat: bool) -> Json:
    """A thinking budget is part of the cache key, so it stays, and the limit must exceed it."""
    if isinstance(budget := as_object(fields.get("thinking")).get("budget_tokens"), int):
        return {"max_tokens": budget + 1}
    if is_chat and (fields.get("reasoning") or fields.get("reasoning_effort")):
        return {}  # Some hosts derive the budget from the limit.
    is_openai = is_chat and profile_for(str(fields.get("model"))).family == "openai"
    usual = "max_completion_tokens" if is_openai else "max_tokens"
    return dict.fromkeys([name for name in _LIMITS if name in fields] or [usual], _SHORTEST_REPLY)


async def _send(provider: Provider, job: Job, url: str, key: str) -> Reply:
    name, value = (
        ("x-api-key", key) if job.prompt.dialect == DIALECT_MESSAGES else ("authorization", f"Bearer {key}")
    )
    headers = job.headers | ({name: value} if key else {})
    for attempts_left in reversed(range(_ATTEMPTS)):
        reply = await provider.send(url + job.path, headers, job.prompt.body)
        if reply.status != 429 or not attempts_left:
            break
        await reply.close()
        wait = reply.headers.get("retry-after", "")
        await asyncio.sleep(min(int(wait) if wait.isdecimal() else 5, _LONGEST_WAIT_SECONDS))
    return reply


def _result(job: Job, reply: Reply, body: bytes) -> tuple[bool, str]:
    if reply.status != 200:
        problem = f"the gateway answered {reply.status}: {body[:300].decode(errors='replace')!r}"
        if reply.status == 401:
            raise Unauthenticated(f"{problem}. Check WARMLINE_KEY")
        return False, problem
    if reply.headers.get("x-warmline-cache", "").endswith("hit"):
        return True, "its answer is already stored"
    outcome = dialects.read_reply(body, job.prompt.dialect, job.prompt.dialect)[1]
    written, reused = written_tokens(outcome.usage), outcome.usage.read_tokens
    tokens = f"{written:,} tokens written, {reused:,} read"
    if job.wants_answer:
        is_whole = outcome.stop_reason == "end"
        return (
            is_whole,
            f"answered; {tokens}" if is_whole else f"not stored: it ended in {outcome.stop_reason}",
        )
    if written or reused:
        return True, tokens
    if profile_for(job.prompt.model).takes_markers:
        return (
            False,
            "nothing was cached: the prompt is under the model's minimum, or the upstream ignores markers",
        )
    return True, "sent; this upstream does not report what it writes"
