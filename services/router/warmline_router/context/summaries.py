"""The router's side of BP2 and BP3: asking for them, doing without the summarizer, and overflow."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from warmline import dialects
from warmline.auth import LOCAL_TENANT, Caller
from warmline.bounds import CountedCache
from warmline.errors import InvalidRequest
from warmline.prompt.blocks import Prompt
from warmline.prompt.owner import Owner
from warmline.prompt.summary_binding import Binding, History
from warmline.runtime import Runtime
from warmline.storage.erasures import Scope
from warmline.upstreams.client import Reply
from warmline.upstreams.overflow import is_overflow
from warmline.v1.common_pb2 import AppliedSummary
from warmline.v1.summarizer_pb2 import CompressResponse, GetContextResponse
from warmline_router import outgoing
from warmline_router.background.upkeep import Upkeep, compress_request
from warmline_router.messages import Response
from warmline_router.peers import Peers
from warmline_router.reporting import accounting
from warmline_router.reporting.outbox import Outbox
from warmline_router.turn import Turn

_REMEMBERED_BYTES = 32 << 20
_REMEMBERED_SECONDS = 86_400
_PATIENCE_SECONDS = 45.0  # Proxies often give up on a silent request after a minute.
_RETRY_HEADERS = {"content-type": "application/json", "retry-after": "20", "x-should-retry": "true"}
_RETRY_MESSAGE = (
    "This conversation does not fit the model until Warmline has summarised it. Try again shortly."
)


@dataclass(frozen=True, slots=True, repr=False)
class _Seen:
    id: str
    text: str
    binding: Binding
    scope: Scope


class Summaries:
    def __init__(self, runtime: Runtime, peers: Peers, outbox: Outbox, upkeep: Upkeep) -> None:
        self._runtime, self._summarizer, self._outbox, self._upkeep = (
            runtime,
            peers.summarizer,
            outbox,
            upkeep,
        )
        self._daily = ""
        self._seen = CountedCache[tuple[str, str], _Seen](
            "seen_summaries",
            _REMEMBERED_BYTES,
            _REMEMBERED_SECONDS,
            size_of=lambda seen: len(seen.text) + 2 * len(seen.binding.shown),
        )
        runtime.erasures.subscribe(self._drop_erased)

    async def add_context(self, turn: Turn, prompt: Prompt, dry_run: bool) -> None:
        question, caller = (
            outgoing.context_request(turn, prompt, dry_run),
            Caller(turn.tenant, is_service=True, generation=turn.request.caller.generation),
        )
        answer = await self._summarizer.ask("get_context", question, caller, size=len(turn.request.body))
        turn.lacks_summarizer = answer is None
        turn.context = answer or self._from_memory(turn, prompt)
        self._daily = turn.context.context.daily
        for call in turn.context.daily_calls:
            self._outbox.add(accounting.own_call(call, LOCAL_TENANT, turn.started_at))

    def remember(self, turn: Turn) -> None:
        """Once the assembler has named the session."""
        key, summary = (turn.tenant, turn.session), turn.context.context.summary
        if turn.lacks_summarizer:
            return
        if not turn.context.binding:
            self._seen.pop(key, None)
        elif (seen := self._seen.get(key)) and seen.id == summary.id:
            self._seen[key] = seen
        elif len(turn.context.binding) < _REMEMBERED_BYTES // 4:
            binding = msgspec.msgpack.decode(turn.context.binding, type=Binding)
            scope = Scope(turn.tenant, generation=turn.request.caller.generation)
            self._seen[key] = _Seen(summary.id, summary.text, binding, scope)

    def _drop_erased(self) -> None:
        for (tenant, session), seen in list(self._seen.items()):
            if self._runtime.erasures.is_erased(seen.scope, session, seen.id):
                self._seen.pop((tenant, session), None)

    async def make_room(self, turn: Turn, reply: Reply) -> bool:
        """Whether a refused request now has a summary, and is worth sending again."""
        if not (reply.status >= 400 and turn.layout and is_overflow(reply.status, await reply.read())):
            return False
        if turn.lacks_summarizer:
            turn.awaits_summary = self._had_summary(turn)
            return False
        request = compress_request(turn, token_ratio=0)
        request.overflowed, request.body = True, turn.gist.body
        response = CompressResponse(running=True)

        async def compress() -> None:
            nonlocal response
            response = await self._upkeep.compress(request, turn.request.caller, turn.target.is_relay)

        await asyncio.wait([self._runtime.spawn(compress())], timeout=_PATIENCE_SECONDS)
        turn.awaits_summary = response.running
        if response.compressed and turn.prompt:
            await self.add_context(turn, turn.prompt, dry_run=False)
        return response.compressed

    def retry_later(self, turn: Turn) -> Response:
        return Response(
            503, dict(_RETRY_HEADERS), dialects.error_body(turn.request.dialect, 503, _RETRY_MESSAGE)
        )

    def _had_summary(self, turn: Turn) -> bool:
        assert turn.prompt is not None
        history = History(turn.prompt, Owner.of(turn.prompt, turn.request.options, turn.headers))
        return any(
            history.carries_on(seen.binding) for key, seen in self._seen.items() if key[0] == turn.tenant
        )

    def _from_memory(self, turn: Turn, prompt: Prompt) -> GetContextResponse:
        response = GetContextResponse()
        response.context.daily = self._daily
        theirs = [seen for (tenant, _), seen in self._seen.items() if tenant == turn.tenant]
        options = turn.request.options
        if theirs and (options.compaction or not options.HasField("compaction")):
            with suppress(InvalidRequest):  # The upstream will say what is wrong with it.
                if summary := _bound(theirs, History(prompt, Owner.of(prompt, options, turn.headers))):
                    response.context.summary.CopyFrom(summary)
        return response


def _bound(candidates: list[_Seen], history: History) -> AppliedSummary | None:
    present = set(history.digests)
    likely = [
        seen for seen in candidates if not present.isdisjoint([seen.binding.last_shown, *seen.binding.trail])
    ]
    for seen in sorted(likely, key=lambda seen: seen.binding.covered, reverse=True):
        if (replaced := history.replaced_by(seen.binding)) is not None:
            return AppliedSummary(id=seen.id, text=seen.text, replaced_messages=replaced)
    return None
