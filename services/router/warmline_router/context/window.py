"""`--hold-window`: puts back what a sliding window has just dropped, so that its start moves in steps."""

from dataclasses import dataclass
from itertools import dropwhile, islice

from warmline.dialects import Prompt
from warmline.dialects.writing import with_start_of
from warmline.models.prices import context_window
from warmline.prompt.blocks import Block, says_something
from warmline.prompt.owner import Owner
from warmline.runtime import Runtime
from warmline.v1.assembler_pb2 import AssembleResponse
from warmline.v1.common_pb2 import BLOCK_KIND_BP4
from warmline_router.attempt import Attempt, Choice
from warmline_router.context.chat_cache import ChatCache
from warmline_router.context.layouts import Layouts
from warmline_router.context.sliding import Overlap, Window, overlap_of, seam, window_after
from warmline_router.context.summaries import Summaries
from warmline_router.request import NOTHING_HELD, HeldTurns, Request

_MOST_GROWTH = 1.45  # Half as much again, less a margin, since sizes are estimates.
_MOST_OF_CONTEXT = 0.9
_PROBED_REPLIES = 24
_BLOCK_BYTES = 200
_FRESH_START = HeldTurns(holds_from_here=True)


@dataclass(slots=True, repr=False)
class _Chat:
    """A conversation's last request, without its text."""

    blocks: list[Block]  # The client's.
    window: Window | None = None
    held_messages: int = 0
    session: str = ""
    was_cached: bool = False


class Windows:
    def __init__(self, runtime: Runtime, summaries: Summaries, layouts: Layouts) -> None:
        self._is_on, self._summaries, self._layouts = runtime.settings.hold_window, summaries, layouts
        half = runtime.settings.router.window_megabytes << 19
        self._chats = ChatCache[_Chat](
            runtime, "windows", half, lambda chat: _BLOCK_BYTES * len(chat.blocks), days=30
        )
        self._bodies = ChatCache[bytes](runtime, "held_turns", half, len)  # Only of chats with a window.

    async def hold(self, request: Request, choice: Choice, *, dry_run: bool = False) -> Request:
        if choice.limits.unedited or not (keys := self._keys(request)):
            return request
        caller, chat = request.caller, _Chat(list(filter(says_something, request.prompt.outline.history)))
        key, last = next(
            ((key, last) for key in keys if (last := self._chats.get(caller, key))), (None, None)
        )
        is_named = bool(_owner(request).session)
        if last and (overlap := overlap_of(last.blocks, chat.blocks, last.window, is_named=is_named)):
            chat.window = window_after(last.blocks, chat.blocks, overlap, last.window)
            if chat.window and (overlap.dropped or last.held_messages):
                longer = _lengthened(request, self._bodies.get(caller, key), last, chat, overlap)
                held = await self._if_it_pays(request, longer, choice, last) if longer else _FRESH_START
                request, chat.held_messages = request.with_(held=held), held.messages
        if not dry_run:
            self._drop(request, key, keys[0])
            self._chats.put(caller, keys[0], chat)
            if chat.window:
                self._bodies.put(caller, keys[0], request.held.body or request.body)
        return request

    def note(self, attempt: Attempt) -> None:
        request, layout = attempt.request, attempt.layout
        if not (keys := self._keys(request)):
            return
        if layout is None:  # Perhaps the held turns were refused.
            self._drop(request, keys[0])
        elif chat := self._chats.get(request.caller, keys[0]):
            chat.session, chat.was_cached = layout.session, _caches_history(layout)
            self._chats.name(request.caller, keys[0], layout.session)
            self._bodies.name(request.caller, keys[0], layout.session)

    def _keys(self, request: Request) -> list[object]:
        """A conversation is filed under its owner and its newest reply, and sought under the last few."""
        if not self._is_on or request.is_untouched or request.prompt.outline.traits.is_partial:
            return []
        owner, newest_first = _owner(request).digest, reversed(request.prompt.outline.history)
        answered = dropwhile(lambda block: block.role == "assistant", newest_first)  # Past any prefill.
        replies = (block for block in answered if block.role == "assistant" and says_something(block))
        return [(request.dialect.id, owner, block.digest) for block in islice(replies, _PROBED_REPLIES)]

    def _drop(self, request: Request, *keys: object) -> None:
        for key in keys:
            self._chats.drop(request.caller, key)
            self._bodies.drop(request.caller, key)

    async def _if_it_pays(self, request: Request, longer: Prompt, choice: Choice, last: _Chat) -> HeldTurns:
        """Held turns are there to be read from the cache. Once it is cold, a step costs nothing."""
        own, tokens = request.prompt.outline, longer.outline.tokens
        room = context_window(choice.target.model) * _MOST_OF_CONTEXT - (longer.reply_limit or 0)
        if tokens > min(room, own.tokens * _MOST_GROWTH):
            return NOTHING_HELD
        held = HeldTurns(longer.body, longer.outline.messages - own.messages, tokens - own.tokens)
        holding = request.with_(held=held)
        context = await self._summaries.gather(holding, choice, dry_run=True)
        preview = await self._layouts.lay_out(holding, context, choice, dry_run=True)
        if preview is None or preview.session != last.session:
            return NOTHING_HELD
        # Writes that were stopped resume only once the prefix is seen to stand still.
        resumes = not last.was_cached and _caches_history(preview)
        is_bound = (
            last.held_messages and own.signatures and own.in_tool_round
        )  # A step would void its thinking.
        is_read = _reaches_history(preview, preview.expected.read_tokens)
        return held if is_read or resumes or is_bound else _FRESH_START


def _lengthened(
    request: Request, sent: bytes | None, last: _Chat, chat: _Chat, overlap: Overlap
) -> Prompt | None:
    """The last request as it was sent, up to where this one takes over. So tool calls keep their results."""
    is_same_window = last.window and chat.window and last.window.opening == chat.window.opening
    if not (sent and is_same_window and (numbers := seam(last.blocks, chat.blocks, overlap))):
        return None
    earlier = request.dialect.read(sent, request.path)
    return with_start_of(request.prompt, earlier, (numbers[0] + last.held_messages, numbers[1]))


def _owner(request: Request) -> Owner:
    return Owner.of(request.prompt.outline, request.options, request.passed_headers)


def _caches_history(layout: AssembleResponse) -> bool:
    usage = layout.expected
    return _reaches_history(layout, usage.read_tokens + usage.write_5m_tokens + usage.write_1h_tokens)


def _reaches_history(layout: AssembleResponse, tokens: int) -> bool:
    """Whether a prefix of this size has at least half of the history."""
    ahead = sum(block.tokens for block in layout.blocks if block.kind < BLOCK_KIND_BP4)
    return 2 * (tokens - ahead) >= sum(
        block.tokens for block in layout.blocks if block.kind == BLOCK_KIND_BP4
    )
