"""Decides whether a turn gets its summary now, and sees that only one job writes it."""

import logging
import secrets
from contextlib import suppress
from dataclasses import replace

from prometheus_client import Counter

from warmline.auth import Caller
from warmline.dialects import Prompt, dialect_of
from warmline.errors import Forbidden, Unavailable
from warmline.models.prices import believable, context_window
from warmline.prompt.blocks import fingerprint, tokens_of
from warmline.prompt.outline import Outline
from warmline.prompt.owner import Owner
from warmline.prompt.summary_binding import Binding, History
from warmline.runtime import Runtime
from warmline.settings import Settings
from warmline.storage.database import DatabaseDown
from warmline.upstreams.resolving import Upstreams
from warmline.v1.common_pb2 import Route
from warmline.v1.summarizer_pb2 import CompressRequest, CompressResponse
from warmline_summarizer.configuration import summary_endpoint
from warmline_summarizer.daily.catalogue import Catalogue
from warmline_summarizer.summaries.agents import is_agent_loop
from warmline_summarizer.summaries.corrections import Corrections
from warmline_summarizer.summaries.finding import Found, find
from warmline_summarizer.summaries.planning import Conversation, Limits, Plan, plan_for
from warmline_summarizer.summaries.policy import (
    is_known_chat,
    takes_summaries,
    urgency_at,
)
from warmline_summarizer.summaries.store import Pause, Store, Summary, Superseded, of_session
from warmline_summarizer.summaries.timing import backoff_seconds, reason_to_wait, rewrites_after
from warmline_summarizer.writing import wording
from warmline_summarizer.writing.job import Job, Turn
from warmline_summarizer.writing.model import Endpoint

log = logging.getLogger(__name__)

BUDGET_SPENT = "the daily budget is spent, so no summary is written; see `router.daily_budget_usd`"

_MOST_JOBS = 256
_SMALLEST_WINDOW = 2048
_REFUSED = Counter("warmline_summary_jobs_refused", "Summaries put off because too many were being written")


class Compressor:
    def __init__(self, runtime: Runtime, store: Store, daily: Catalogue) -> None:
        self._runtime, self._store, self._daily = runtime, store, daily
        self._settings = settings = runtime.settings
        self.budget = runtime.budget
        self._running: set[str] = set()
        # A process that has the database to itself need not wait out the lease of its former self.
        self._holder = None if settings.replicated else "sole"
        runtime.follow_settings(self._configure)

    def _configure(self, settings: Settings) -> None:
        self._upstreams, self._other_endpoint = Upstreams(settings), summary_endpoint(settings)

    def conversation(
        self, prompt: Outline, route: Route, found: Found, daily: str, ratio: float = 1
    ) -> Conversation:
        limits = Limits.of(self._settings.summaries, context_window(route.known_model or prompt.model))
        added = daily + wording.served(found)
        return Conversation(prompt, limits, found.replaced, tokens_of(added), ratio)

    async def compress(
        self, request: CompressRequest, caller: Caller, settings: Settings
    ) -> CompressResponse:
        if self._other_endpoint and not (caller.is_service or caller.may_use_configured_keys):
            raise Forbidden("summaries are written with a configured key, which needs a gateway key")
        endpoint = self._other_endpoint or Endpoint.named_by(
            caller, request.route, request.provider_headers, self._upstreams
        )
        endpoint = replace(endpoint, allowance=caller.allowance)
        prompt = dialect_of(request.route.dialect).read(request.body)
        outline, headers = prompt.outline, request.headers or request.provider_headers
        if not takes_summaries(outline, request.options, headers, settings):
            return CompressResponse(reason="this client is left alone")
        history = History(outline, Owner.of(outline, request.options, headers), prompt.text_of)
        session = request.session or request.options.session or fingerprint(outline.history[:3]).hex()[:16]
        if (pause := await self._store.pause_of(caller.tenant, session)) and pause.is_asking:
            request.now = True
        if not request.now and (reason := await self._why_left_alone(request, caller, prompt, history)):
            return CompressResponse(reason=reason)
        name = self._store.name_of(caller.tenant, session)
        busy = CompressResponse(reason="another job is writing it", running=True)
        if name in self._running:
            return busy
        if len(self._running) >= _MOST_JOBS:
            _REFUSED.inc()
            return CompressResponse(reason="too many summaries are being written", running=True)
        self._running.add(name)
        try:
            async with self._runtime.leases.hold(f"summary {name}", self._holder) as is_mine:
                if not is_mine:
                    return busy
                return await self._compress(
                    Turn(request, prompt, history, endpoint), caller, session, settings
                )
        finally:
            self._running.discard(name)

    async def _why_left_alone(
        self, request: CompressRequest, caller: Caller, prompt: Prompt, history: History
    ) -> str:
        if not request.options.compaction and is_agent_loop(history.outline, prompt):
            return "an agent loop is left alone"
        # A summary, even a void one, shows that it once was seen to grow.
        if is_known_chat(request) or find(history, await self._store.of(caller.tenant)).newest:
            return ""
        return "it has not been seen to grow as a chat does"

    async def _compress(
        self, turn: Turn, caller: Caller, session: str, settings: Settings
    ) -> CompressResponse:
        request, history, records = turn.request, turn.history, await self._store.of(caller.tenant)
        found = find(history, records)
        daily = self._daily.picked(caller.tenant, request.options.daily)
        conversation = self._as_measured(request, history.outline, found, daily.text if daily else "")
        pause = await self._store.pause_of(caller.tenant, session)
        latest = next(iter(of_session(records, session)), None)
        urgency = urgency_at(conversation.fullness * conversation.ratio, settings)
        if reason := reason_to_wait(request, urgency, pause, found, latest, self._runtime.clock.now()):
            return CompressResponse(reason=reason)

        async def save(text: str, binding: Binding, anchors: list[bytes]) -> Summary:
            after = found.newest
            summary = Summary(
                secrets.token_hex(8),
                session,
                text,
                binding,
                anchors,
                self._runtime.clock.now(),
                rewrites=rewrites_after(latest, found),
                hides_system=job.hides_system,
                edits=after.corrections if after else Corrections(),
                outlives_history=bool(
                    after and (after.outlives_history or history.lost_start_of(after.binding))
                ),
            )
            return await self._store.add(caller, summary, after)

        job = Job(self._runtime, turn, self._runtime.vault.pin(caller.tenant), conversation, found, save)
        at_any_size = request.now or bool(found.to_revise)
        plan = plan_for(conversation, history, job.lasting, job.unreadable, at_any_size=at_any_size)
        if plan is None:
            return CompressResponse(reason="too little could be summarised")
        if request.now or request.overflowed:  # Asked for, or part of answering the request.
            return await self._run(job, plan, caller, session, pause)
        if request.HasField("return_chance") and not job.pays(plan, request.return_chance):
            return CompressResponse(reason="it is not expected to pay")
        if not await self.budget.reserve(caller.tenant, likely := job.likely_usd(plan)):
            return CompressResponse(reason=BUDGET_SPENT)
        response = await self._run(job, plan, caller, session, pause)
        with suppress(DatabaseDown):  # The reservation then stands.
            await self.budget.settle(caller.tenant, likely, job.spent_usd)
        return response

    def _as_measured(
        self, request: CompressRequest, prompt: Outline, found: Found, daily: str
    ) -> Conversation:
        conversation = self.conversation(prompt, request.route, found, daily, believable(request.token_ratio))
        if not request.overflowed:
            return conversation
        # Whatever is listed for the model, its window is smaller than this prompt.
        window = min(conversation.limits.window, round(conversation.tokens_sent * conversation.ratio))
        return replace(
            conversation, limits=Limits.of(self._settings.summaries, max(window, _SMALLEST_WINDOW))
        )

    async def _run(
        self, job: Job, plan: Plan, caller: Caller, session: str, pause: Pause | None
    ) -> CompressResponse:
        try:
            summary = await job.run(plan)
        except Superseded:
            return CompressResponse(reason="its user changed the summary in the meantime", calls=job.calls)
        except Unavailable as error:
            await self._back_off(caller, session, pause, error)
            return CompressResponse(reason=str(error), calls=job.calls)
        if pause:
            await self._store.pause(caller, Pause(session, until=self._runtime.clock.now()))
        log.info("SUMMARY %s now stands in for %d messages", summary.id, len(summary.binding.replaced))
        return CompressResponse(compressed=True, calls=job.calls)

    async def _back_off(self, caller: Caller, session: str, pause: Pause | None, error: Unavailable) -> None:
        failures = (pause.failures if pause else 0) + 1
        wait = backoff_seconds(failures)
        log.warning("No summary was made, so the history stays as it is for at least %d s: %s", wait, error)
        await self._store.pause(caller, Pause(session, self._runtime.clock.now() + wait, failures))
