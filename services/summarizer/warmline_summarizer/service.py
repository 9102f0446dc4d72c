"""The summarizer service: BP2 and BP3."""

import msgspec

from warmline.auth import Caller
from warmline.errors import Forbidden
from warmline.models.prices import HIGHEST_RATIO, LOWEST_RATIO
from warmline.prompt.blocks import BYTES_PER_TOKEN, Prompt
from warmline.prompt.owner import Owner
from warmline.prompt.summary_binding import History
from warmline.runtime import Runtime
from warmline.v1 import summarizer_pb2 as pb
from warmline.v1.common_pb2 import DIALECT_RESPONSES, AppliedSummary
from warmline_summarizer.daily.refresher import Refresher
from warmline_summarizer.daily.text import DailyText
from warmline_summarizer.summaries.editor import Editor
from warmline_summarizer.summaries.finding import Found, find
from warmline_summarizer.summaries.policy import (
    IDLE_FULLNESS,
    is_unasked_agent_loop,
    takes_summaries,
    urgency_at,
)
from warmline_summarizer.writing import wording
from warmline_summarizer.writing.compressor import BUDGET_SPENT, Compressor


class Summarizer(Editor):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._settings = runtime.settings
        self._daily = DailyText(runtime)
        self._refresher = Refresher(runtime, self._daily)
        self._refresher.keep_schedule()
        self._compressor = Compressor(runtime, self._store, self._daily)

    async def get_context(self, request: pb.GetContextRequest, caller: Caller) -> pb.GetContextResponse:
        response = pb.GetContextResponse()
        response.context.daily = await self._daily.current()
        if self._daily.unreported and caller.is_service and not request.dry_run:
            response.daily_calls.extend(self._daily.take_unreported())
        if request.route.dialect != DIALECT_RESPONSES:
            prompt = Prompt.parse(request.body, request.route.dialect)
            if len(prompt.messages) > 2 and takes_summaries(
                prompt, request.options, request.headers, self._settings
            ):
                await self._add_summary(response, request, prompt, caller)
        return response

    async def compress(self, request: pb.CompressRequest, caller: Caller) -> pb.CompressResponse:
        return await self._compressor.compress(request, caller)

    async def refresh_daily(self, request: pb.RefreshDailyRequest, caller: Caller) -> pb.RefreshDailyResponse:
        if not (caller.is_operator or (caller.may_use_configured_keys and not request.force)):
            raise Forbidden("a refresh needs a gateway key, and a forced one the operator")
        return await self._refresher.refresh(force=request.force)

    async def _add_summary(
        self, response: pb.GetContextResponse, request: pb.GetContextRequest, prompt: Prompt, caller: Caller
    ) -> None:
        records = await self._store.of(caller.tenant)
        response.asking_sessions.extend(await self._store.asking_sessions(caller.tenant))
        found = Found()
        if records.held:
            history = History(prompt, Owner.of(prompt, request.options, request.headers))
            found = find(history, records)
            if found.summary and not request.dry_run:
                self._store.renew(caller, records, found.summary)
                self._store.follow(caller, records, found.summary, history)
        conversation = self._compressor.conversation(prompt, request.route, found)
        if (summary := found.summary or found.voided) and (text := wording.served(found)):
            response.context.summary.CopyFrom(
                AppliedSummary(id=summary.id, text=text, replaced_messages=found.replaced)
            )
            response.binding = msgspec.msgpack.encode(summary.binding) if found.summary else b""
            response.tokens_saved = max(
                0, conversation.tokens_replaced - len(text.encode()) // BYTES_PER_TOKEN
            )
        response.fullness = fullness = conversation.fullness
        if found.to_revise:
            fullness = max(fullness, 1 / LOWEST_RATIO)  # Due, whatever the provider counts.
        if fullness * HIGHEST_RATIO < IDLE_FULLNESS:
            return
        if is_unasked_agent_loop(prompt, request.options):
            response.fullness = 0
            return
        overflows = conversation.tokens_sent > conversation.limits.window
        response.urgency = pb.URGENCY_OVERFLOWING if overflows else urgency_at(fullness, self._settings)
        response.now_from_ratio = 1 / fullness
        if self._settings.idle_compaction:
            response.idle_from_ratio = IDLE_FULLNESS / fullness
        if response.urgency and self._compressor.budget.is_spent(caller.tenant):
            response.withheld = BUDGET_SPENT
