"""The summarizer service: BP2 and BP3."""

from collections.abc import Callable
from functools import partial

import msgspec

from warmline.auth import Caller
from warmline.dialects import Prompt, dialect_of
from warmline.models.prices import HIGHEST_RATIO, LOWEST_RATIO
from warmline.prompt.blocks import tokens_of
from warmline.prompt.outline import Outline
from warmline.prompt.owner import Owner
from warmline.prompt.summary_binding import History
from warmline.rpc.policy import Policies
from warmline.runtime import Runtime
from warmline.settings import Settings
from warmline.v1 import summarizer_pb2 as pb
from warmline.v1.common_pb2 import AppliedSummary
from warmline_summarizer.daily.catalogue import Catalogue
from warmline_summarizer.summaries.agents import is_agent_loop
from warmline_summarizer.summaries.editor import Editor
from warmline_summarizer.summaries.finding import Found, find
from warmline_summarizer.summaries.planning import Conversation
from warmline_summarizer.summaries.policy import (
    IDLE_FULLNESS,
    takes_summaries,
    urgency_at,
)
from warmline_summarizer.writing import wording
from warmline_summarizer.writing.compressor import BUDGET_SPENT, Compressor


class Summarizer(Editor):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._policies = Policies(runtime.settings)
        self._daily = Catalogue(runtime)
        self._daily.keep_current()
        self._compressor = Compressor(runtime, self._store, self._daily)

    async def get_context(self, request: pb.GetContextRequest, caller: Caller) -> pb.GetContextResponse:
        if (response := await self._daily.context_for(caller.tenant, request.options.daily)).daily_unknown:
            return response
        settings = self._policies.settings_under(request.policy)
        prompt = None if request.outline else dialect_of(request.route.dialect).read(request.body)
        outline = prompt.outline if prompt else Outline.unpack(request.outline)
        if outline.messages > 2 and takes_summaries(outline, request.options, request.headers, settings):
            if (found := await self._find(request, outline, prompt, caller)) is None:
                return pb.GetContextResponse(needs_body=True)
            response.asking_sessions.extend(await self._store.asking_sessions(caller.tenant))
            conversation = self._compressor.conversation(
                outline, request.route, found, response.context.daily
            )
            _add_summary(response, conversation, found)
            is_agent = partial(is_agent_loop, outline, prompt)
            _add_urgency(
                response, conversation, found, settings, lambda: not request.options.compaction and is_agent()
            )
            if response.urgency and self._compressor.budget.is_spent(caller.tenant):
                response.withheld = BUDGET_SPENT
        if self._daily.unreported and caller.is_service and not request.dry_run:
            response.daily_calls.extend(self._daily.take_unreported())
        return response

    async def compress(self, request: pb.CompressRequest, caller: Caller) -> pb.CompressResponse:
        return await self._compressor.compress(request, caller, self._policies.settings_under(request.policy))

    async def refresh_daily(self, request: pb.RefreshDailyRequest, caller: Caller) -> pb.RefreshDailyResponse:
        return await self._daily.refresh(request, caller)

    async def _find(
        self, request: pb.GetContextRequest, outline: Outline, prompt: Prompt | None, caller: Caller
    ) -> Found | None:
        """`None` if it takes the history's text to tell."""
        if not (records := await self._store.of(caller.tenant)).held:
            return Found()
        owner = Owner.of(outline, request.options, request.headers)
        found = find(history := History(outline, owner, prompt.text_of if prompt else None), records)
        if history.lacked_text:
            return None
        if found.summary and not request.dry_run:
            self._store.renew(caller, records, found.summary)
            self._store.follow(caller, records, found.summary, history)
        return found


def _add_summary(response: pb.GetContextResponse, conversation: Conversation, found: Found) -> None:
    response.was_summarised = found.newest is not None
    if (summary := found.summary or found.voided) and (text := wording.served(found)):
        response.context.summary.CopyFrom(
            AppliedSummary(id=summary.id, text=text, replaced_messages=found.replaced)
        )
        response.binding = msgspec.msgpack.encode(summary.binding) if found.summary else b""
        response.tokens_saved = max(0, conversation.tokens_replaced - tokens_of(text))


def _add_urgency(
    response: pb.GetContextResponse,
    conversation: Conversation,
    found: Found,
    settings: Settings,
    is_left_alone: Callable[[], bool],
) -> None:
    response.fullness = fullness = conversation.fullness
    if found.to_revise:
        fullness = max(fullness, 1 / LOWEST_RATIO)  # Due, whatever the provider counts.
    if fullness * HIGHEST_RATIO < IDLE_FULLNESS:
        return
    if is_left_alone():
        response.fullness = 0
        return
    overflows = conversation.tokens_sent > conversation.limits.window
    response.urgency = pb.URGENCY_OVERFLOWING if overflows else urgency_at(fullness, settings)
    response.now_from_ratio = 1 / fullness
    if settings.idle_compaction:
        response.idle_from_ratio = IDLE_FULLNESS / fullness
