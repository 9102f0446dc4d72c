"""Calls to the summarizer, which alone decides about summaries. Its last answers serve in an outage."""

import asyncio
from dataclasses import dataclass
from functools import partial

import msgspec

from warmline.auth import LOCAL_TENANT, Caller
from warmline.bounds import CountedCache
from warmline.errors import NotFound
from warmline.prompt.owner import Owner
from warmline.prompt.summary_binding import Binding, History
from warmline.rpc.clients import SummarizerClient
from warmline.rpc.policy import policy_of
from warmline.runtime import Runtime
from warmline.storage.erasures import Scope
from warmline.v1.common_pb2 import AppliedSummary
from warmline.v1.summarizer_pb2 import (
    CompressRequest,
    CompressResponse,
    GetContextRequest,
    GetContextResponse,
)
from warmline_router.attempt import Attempt, Choice, Context
from warmline_router.context.daily import DailyMemory
from warmline_router.peers import Peer
from warmline_router.reporting import accounting
from warmline_router.reporting.metrics import OVERFLOW
from warmline_router.reporting.outbox import Outbox
from warmline_router.request import Request

_REMEMBERED_BYTES = 32 << 20
_REMEMBERED_SECONDS = 86_400
_MOST_JOBS = 64  # In flight; each holds two request bodies.
_PATIENCE_SECONDS = 45.0  # Proxies often give up on a silent request after a minute.


@dataclass(frozen=True, slots=True, repr=False)
class _Seen:
    id: str
    text: str
    binding: Binding
    scope: Scope


class Summaries:
    def __init__(self, runtime: Runtime, summarizer: Peer[SummarizerClient], outbox: Outbox) -> None:
        self._runtime, self._peer, self._summarizer, self._outbox = (
            runtime,
            summarizer,
            summarizer.service,
            outbox,
        )
        self._policy, self._daily = policy_of(runtime.settings), DailyMemory()
        self._jobs: dict[asyncio.Task[object], tuple[Caller, str]] = {}  # With their caller and session.
        self._seen = CountedCache[tuple[str, str], _Seen](
            "seen_summaries",
            _REMEMBERED_BYTES,
            _REMEMBERED_SECONDS,
            size_of=lambda seen: len(seen.text) + 2 * len(seen.binding.shown),
        )
        runtime.erasures.subscribe(self._drop_erased)

    async def gather(self, request: Request, choice: Choice, *, dry_run: bool = False) -> Context:
        if request.is_untouched or choice.limits.unedited:
            return Context()
        prompt = request.spoken_to(choice.target).prompt
        question = GetContextRequest(
            outline=prompt.outline.packed,
            route=choice.route,
            options=request.options,
            headers=request.passed_headers,
            policy=self._policy,
            dry_run=dry_run,
        )
        ask = partial(
            self._peer.ask, self._summarizer.get_context, question, request.as_router, size=len(request.body)
        )
        if (answer := await ask()) and answer.needs_body:
            question.outline, question.body = b"", prompt.portable
            answer = await ask()
        if answer is None:
            return Context(self._from_memory(request, choice), is_from_memory=True)
        self._daily.note(request, answer)
        if answer.daily_unknown:
            raise NotFound(f"no daily text has the name {request.options.daily[:80]!r}")
        for call in answer.daily_calls:
            self._outbox.add(accounting.own_call(call, LOCAL_TENANT, request.started_at))
        return Context(answer)

    def remember(self, attempt: Attempt) -> None:
        """Once the assembler has named the session."""
        caller, context = attempt.request.caller, attempt.context
        key, summary = (caller.tenant, attempt.session), context.summary
        if context.is_from_memory:
            return
        if not context.answer.binding:
            self._seen.pop(key, None)
        elif (seen := self._seen.get(key)) and seen.id == summary.id:
            self._seen[key] = seen
        elif len(context.answer.binding) < _REMEMBERED_BYTES // 4:
            binding = msgspec.msgpack.decode(context.answer.binding, type=Binding)
            self._seen[key] = _Seen(summary.id, summary.text, binding, attempt.request.as_router)

    async def compress(self, attempt: Attempt, question: CompressRequest) -> CompressResponse:
        """`question` says why; the attempt gives the rest. Never raises: a lost job restarts next turn."""
        caller, session = attempt.request.as_router, attempt.session
        if self._runtime.erasures.is_erased(caller, session):
            return CompressResponse(reason="the conversation was erased")
        if len(self._jobs) >= _MOST_JOBS:
            OVERFLOW.labels("summaries").inc()
            return CompressResponse(reason="too many summaries are being written", running=True)
        question.MergeFrom(self._described(attempt, was_answered=not question.overflowed))
        job, started_at = asyncio.current_task(), self._runtime.clock.now()
        assert job is not None
        self._jobs[job] = caller, session
        try:
            response = await self._peer.or_none(self._summarizer.compress(question, caller))
        finally:
            del self._jobs[job]
        for call in response.calls if response else ():
            record = accounting.own_call(call, caller.tenant, started_at)
            record.session, record.generation = session, caller.generation
            record.via_relay = attempt.target.is_relay and call.upstream == attempt.target.name
            self._outbox.add(record)
        return response or CompressResponse(reason="the summarizer failed")

    async def make_room(self, attempt: Attempt) -> CompressResponse:
        """For a request that did not fit. `running` says that it will, once a summary has been written."""
        if attempt.context.is_from_memory:
            history = _history(attempt.request, attempt.choice)
            had_one = any(history.carries_on(seen.binding) for seen in self._seen_by(attempt.request))
            return CompressResponse(running=had_one)
        response = CompressResponse(running=True)

        async def compress() -> None:
            nonlocal response
            response = await self.compress(attempt, CompressRequest(overflowed=True))

        job = self._runtime.spawn(compress())
        if attempt.context.answer.was_summarised or (attempt.layout and attempt.layout.turns_watched):
            await asyncio.wait([job], timeout=_PATIENCE_SECONDS)
            return response
        # A whole import takes minutes, so its client waits only to hear whether it will be summarised.
        await asyncio.wait([job], timeout=self._runtime.settings.cluster.deadline_seconds)
        return CompressResponse(running=response.running or response.compressed)

    def _described(self, attempt: Attempt, *, was_answered: bool) -> CompressRequest:
        request, layout = attempt.request, attempt.layout
        assert layout is not None
        body = request.spoken_to(attempt.target).prompt.portable
        request.release()
        return CompressRequest(
            body=body,
            sent_body=attempt.call.body if was_answered else b"",
            route=attempt.choice.route,
            options=request.options,
            headers=request.passed_headers,
            provider_headers=attempt.call.headers | attempt.credentials,
            policy=self._policy,
            session=layout.session,
            lasting_blocks=layout.lasting_blocks,
            lasting_messages=layout.lasting_messages,
            turns_watched=layout.turns_watched,
            history_shifts=layout.history_shifts,
        )

    def _from_memory(self, request: Request, choice: Choice) -> GetContextResponse:
        response = GetContextResponse(context=self._daily.context_for(request))
        is_refused = request.options.HasField("compaction") and not request.options.compaction
        if is_refused or not (theirs := self._seen_by(request)):
            return response
        present = set((history := _history(request, choice)).digests)
        likely = [
            seen for seen in theirs if not present.isdisjoint([seen.binding.last_shown, *seen.binding.trail])
        ]
        for seen in sorted(likely, key=lambda seen: seen.binding.covered, reverse=True):
            if (replaced := history.replaced_by(seen.binding)) is not None:
                summary = AppliedSummary(id=seen.id, text=seen.text, replaced_messages=replaced)
                response.context.summary.CopyFrom(summary)
                break
        return response

    def _seen_by(self, request: Request) -> list[_Seen]:
        return [seen for (tenant, _), seen in self._seen.items() if tenant == request.tenant]

    def _drop_erased(self) -> None:
        is_erased = self._runtime.erasures.is_erased
        for job, (caller, session) in self._jobs.items():
            if is_erased(caller, session):
                job.cancel()
        for (tenant, session), seen in list(self._seen.items()):
            if is_erased(seen.scope, session, seen.id):
                self._seen.pop((tenant, session), None)


def _history(request: Request, choice: Choice) -> History:
    prompt = request.spoken_to(choice.target).prompt
    return History(
        prompt.outline, Owner.of(prompt.outline, request.options, request.passed_headers), prompt.text_of
    )
