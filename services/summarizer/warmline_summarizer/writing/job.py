"""One compression: from a turn that is due, to a stored summary."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from warmline.dialects import Prompt, dialect_of
from warmline.errors import Unavailable
from warmline.models.prices import Rates, context_window
from warmline.prompt.blocks import BYTES_PER_TOKEN
from warmline.prompt.clauses import Clause, clauses_in
from warmline.prompt.summary_binding import Binding, History
from warmline.runtime import Runtime
from warmline.upstreams.calls import with_salt
from warmline.v1.common_pb2 import PURPOSE_SUMMARY, Usage
from warmline.v1.summarizer_pb2 import CompressRequest, ModelCall
from warmline_summarizer.summaries.finding import Found
from warmline_summarizer.summaries.planning import Conversation, Plan, pays_while_idle
from warmline_summarizer.summaries.store import Summary
from warmline_summarizer.writing import wording
from warmline_summarizer.writing.model import Endpoint, TooLong, ask, with_room
from warmline_summarizer.writing.transcript import Chunk, Transcript

_LONGEST_OVERRUN = 4  # Models count words loosely, and tokens differ by language.
_SHORTEST_OVERRUN_TOKENS = 4000
_SMALLEST_CHUNK_BYTES = 1024
_ANCHOR_BLOCKS = 6


class Turn(NamedTuple):
    """The request whose history is to be summarised, and where the writer is asked."""

    request: CompressRequest
    prompt: Prompt
    history: History
    endpoint: Endpoint


class Job:
    def __init__(
        self,
        runtime: Runtime,
        turn: Turn,
        tenant_pin: str,
        conversation: Conversation,
        found: Found,
        save: Callable[[str, Binding, list[bytes]], Awaitable[Summary]],
    ) -> None:
        """`save` stores a text with its binding and its anchors."""
        self.calls: list[ModelCall] = []
        request, self._prompt, history, endpoint = turn
        self._tenant_pin = tenant_pin
        self._runtime, self._request, self._endpoint, self._save = runtime, request, endpoint, save
        self._conversation, self._history, self._previous = (
            conversation,
            history,
            found.to_revise or found.summary,
        )
        self._limits, self._settings = conversation.limits, runtime.settings.summaries
        self._model = self._settings.model or conversation.prompt.model
        self._known_model = self._settings.model or request.route.known_model or self._model
        self._window = context_window(self._model) if self._settings.model else self._limits.window
        # System text that keeps changing would void one summary after another.
        self.hides_system = found.lost_system_text or bool(found.newest and found.newest.hides_system)
        self._instruction = wording.instruction(self._limits.summary, found)
        self._is_revision = found.to_revise is not None
        # The assembler's view of what lasts is then about the cache, and says little about the turns.
        self._is_uncached = request.overflowed or request.history_shifts

    @cached_property
    def _sent(self) -> Prompt | None:
        request = self._request
        if not request.sent_body or self._is_uncached:
            return None
        dialect = dialect_of(request.route.dialect)
        return dialect.read(request.sent_body, self._prompt.addressed(dialect.endpoint))

    @cached_property
    def prefix(self) -> Prompt | None:
        """What the provider has cached of this turn, and will still be there on the next."""
        return self._sent and self._sent.first(self._request.lasting_blocks or len(self._sent.outline.blocks))

    @property
    def _has_open_call(self) -> bool:
        """Whether the prefix ends between a tool's call and the last of its results."""
        assert self._sent and self.prefix
        kept, history = self.prefix.outline.history, self._sent.outline.history
        last_turn = takewhile(lambda block: block.role == "assistant", reversed(kept))
        return any(block.kind == "call" for block in last_turn) or any(
            block.is_result for block in history[len(kept) :][:1]
        )

    @cached_property
    def lasting(self) -> int:
        """How many of the history's blocks are in that prefix. Its last message may be there in part."""
        is_told = self._request.lasting_blocks and not self._is_uncached
        messages = self._request.lasting_messages if is_told else len(self._history.messages)
        in_prefix = {block.digest for block in self.prefix.outline.history} if self.prefix else set()
        surely = messages - 1 if self.prefix else messages
        places = (
            place + 1
            for place, block in enumerate(self._history.blocks)
            if block.message < surely or (block.message <= messages and block.digest in in_prefix)
        )
        return max(places, default=0)

    @property
    def unreadable(self) -> set[int]:
        """The messages with pictures or files, unless the writer is the model that has read them before."""
        prompt, is_own_model = self._prompt, self._model == self._conversation.prompt.model
        if is_own_model and not self._settings.upstream:
            return set()
        return {number for number, message in enumerate(prompt.messages) if any(prompt.media_in(message))}

    @cached_property
    def _rates(self) -> Rates:
        upstream, now = self._endpoint.route.upstream, self._runtime.clock.now()
        return self._runtime.prices.rates_or_typical(self._known_model, upstream, now)

    @property
    def spent_usd(self) -> float:
        return sum(call.usage.cost_usd or self._rates.cost(call.usage) for call in self.calls)

    def likely_usd(self, plan: Plan) -> float:
        if self._cached_prefix(plan):
            tokens = round(self._conversation.tokens_sent * self._conversation.ratio)
            return self._rates.cost(Usage(read_tokens=tokens, output_tokens=self._limits.summary))
        chunks = 1 + 2 * plan.tokens_freed // self._window
        return self._rates.cost(
            Usage(plain_tokens=plan.tokens_freed, output_tokens=chunks * self._limits.summary)
        )

    def pays(self, plan: Plan, return_chance: float) -> bool:
        prices, route, now = self._runtime.prices, self._request.route, self._runtime.clock.now()
        chat = prices.rates_or_typical(
            route.known_model or self._conversation.prompt.model, route.upstream, now
        )
        return pays_while_idle(self._conversation, plan, return_chance, chat, self.likely_usd(plan))

    async def run(self, plan: Plan) -> Summary:
        if prefix := self._cached_prefix(plan):
            prompt = prefix.asking(self._instruction, wording.PAUSE)
            seen = clauses_in(prefix.outline.texts) & clauses_in(self._history.outline.texts)
            with suppress(TooLong):
                return await self._keep(await self._ask(prompt), plan, self.lasting, seen)
        return await self._run_in_chunks(plan)

    def _cached_prefix(self, plan: Plan) -> Prompt | None:
        """The prefix, if the writer can be asked on top of it and would see all that the summary replaces."""
        prefix = self.prefix
        if prefix is None or self._settings.model or prefix.outline.traits.wants_data:
            return None
        if self.hides_system or self._is_revision or not prefix.messages or self._has_open_call:
            return None
        unseen = {
            block.digest
            for block in self._history.blocks
            if block.message < plan.cut and block.role != "system"
        }
        unseen -= {block.digest for block in prefix.outline.history}
        if not unseen:
            return prefix
        record = wording.fenced(self._previous.text) if self._previous else None
        is_folded = record is not None and any(record in text for text in prefix.outline.texts)
        return (
            prefix
            if is_folded and unseen.isdisjoint(block.digest for block in self._conversation.live)
            else None
        )

    async def _run_in_chunks(self, plan: Plan) -> Summary:
        """Each chunk's record is folded into the next. A chunk that the upstream finds too long is halved."""
        gone = set(self._conversation.replaced)
        messages = [index for index in range(plan.cut) if index not in gone]
        transcript = Transcript(self._prompt, messages, plan.kept)
        size = int(self._window / 2 / self._conversation.ratio) * BYTES_PER_TOKEN
        record = before = self._previous.text if self._previous else ""
        while (reached := transcript.next_message) is not None:
            chunk = transcript.chunk(size)
            try:
                record = await self._ask(self._transcript_prompt(record, chunk))
                transcript.mark_done(chunk)
            except Unavailable as error:
                size = min(size, chunk.size) // 2
                if isinstance(error, TooLong) and size >= _SMALLEST_CHUNK_BYTES:
                    continue
                # What has been paid for is kept, so that the next try goes on from here.
                if record != before and len(self._history.removable(reached, plan.kept)) > len(gone):
                    await self._keep(record, replace(plan, cut=reached), self._shown_by_transcript(reached))
                raise
        return await self._keep(record, plan, self._shown_by_transcript(plan.cut))

    def _transcript_prompt(self, record: str, chunk: Chunk) -> Prompt:
        text = wording.transcript_request(record, chunk.text.decode(), self._instruction)
        if self._settings.upstream:
            return dialect_of(self._endpoint.route.dialect).question(self._model, text)
        prompt = (self.prefix or self._prompt).asking_alone(text, self._model)
        return chunk.attached_to(prompt) if chunk.media else prompt

    async def _ask(self, prompt: Prompt) -> str:
        if self._endpoint.route.cache_salt:
            prompt = with_salt(prompt, self._tenant_pin)
        prompt = with_room(prompt, self._known_model, 2 * self._limits.summary)
        text = await ask(self._runtime, self._endpoint, prompt, PURPOSE_SUMMARY, self.calls)
        longest = max(_LONGEST_OVERRUN * self._limits.summary, _SHORTEST_OVERRUN_TOKENS)
        if len(text.encode()) > longest * BYTES_PER_TOKEN:
            raise Unavailable("the reply was far over the summary's budget")
        return text

    def _shown_by_transcript(self, cut: int) -> int:
        """A transcript ends at the cut. The exchange after it is bound only so that it can be found.

        The record that is folded in may tell of later turns, so all that its own writer saw is bound too.
        """
        last_folded = self._previous.binding.last_shown if self._previous else None
        places = (
            place + 1
            for place, block in enumerate(self._history.blocks)
            if block.message <= cut + 2 or block.digest == last_folded
        )
        return min(self.lasting, max(places))

    async def _keep(
        self, text: str, plan: Plan, shown: int, seen: frozenset[Clause] = frozenset()
    ) -> Summary:
        if self._previous:
            seen |= self._previous.binding.system
        binding = self._history.bind(shown, plan.cut, plan.kept, seen)
        blocks = self._history.blocks[:shown]
        # The first outlives any trimming; the second is more likely to be this conversation's alone.
        runs = (blocks[binding.covered :], blocks[-_ANCHOR_BLOCKS:])
        anchors = sorted({max(run, key=lambda block: block.tokens).digest for run in runs if run})
        return await self._save(text, binding, [*anchors, self._history.outline.traits.anchor])
