"""`--hold-window`: puts back what a sliding window has just dropped, so that its start moves in steps."""

from dataclasses import dataclass
from itertools import islice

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
from warmline_router.request import HeldTurns, Request

_MOST_GROWTH = 1.45  # Half as much again, less a margin, since sizes are estimates.
_MOST_OF_CONTEXT = 0.9
_PROBED_REPLIES = 24
_BLOCK_BYTES = 200


@dataclass(slots=True, repr=False)
class _Chat:
    """A conversation's last request."""

    blocks: list[Block]  # The client's.
    window: Window | None = None
    body: bytes = b""  # With any held turns. No text is kept of a client that shows no window.
    held_messages: int = 0
    session: str = ""
    was_cached: bool = False


class Windows:
    def __init__(self, runtime: Runtime, summaries: Summaries, layouts: Layouts) -> None:
        self._is_on, self._summaries, self._layouts = runtime.settings.hold_window, summaries, layouts
        self._chats = ChatCache[_Chat](
            runtime,
            "held_windows",
            runtime.settings.router.window_megabytes,
            lambda chat: len(chat.body) + _BLOCK_BYTES * len(chat.blocks),
        )

    async def hold(self, request: Request, choice: Choice, *, dry_run: bool = False) -> Request:
        if not self._applies_to(request) or choice.limits.unedited or not (keys := _keys(request)):
            return request
        chat = _Chat(list(filter(says_something, request.prompt.outline.history)))
        found = ((key, last) for key in keys if (last := self._chats.get(request.caller, key)))
        key, last = next(found, (None, None))
        is_named = bool(_owner(request).session)
        if last and (overlap := overlap_of(last.blocks, chat.blocks, last.window, is_named=is_named)):
            chat.window = window_after(last.blocks, chat.blocks, overlap, last.window)
            if longer := _lengthened(request, last, chat, overlap):
                request = await self._if_it_pays(request, longer, choice, last)
        if not dry_run:
            if chat.window:
                chat.body, chat.held_messages = request.held.body or request.body, request.held.messages
            self._chats.drop(request.caller, key)
            self._chats.put(request.caller, keys[0], chat)
        return request

    def note(self, attempt: Attempt) -> None:
        request, layout = attempt.request, attempt.layout
        if not self._applies_to(request) or not (keys := _keys(request)):
            return
        if layout is None:  # Perhaps the held turns were refused.
            self._chats.drop(request.caller, keys[0])
        elif chat := self._chats.get(request.caller, keys[0]):
            chat.session, chat.was_cached = layout.session, _caches_history(layout)
            self._chats.name(request.caller, keys[0], layout.session)

    def _applies_to(self, request: Request) -> bool:
        return self._is_on and not (request.is_untouched or request.prompt.outline.traits.is_partial)

    async def _if_it_pays(self, request: Request, longer: Prompt, choice: Choice, last: _Chat) -> Request:
        """Held turns are there to be read from the cache. Once it is cold, a step costs nothing."""
        own, tokens = request.prompt.outline, longer.outline.tokens
        room = context_window(choice.target.model) * _MOST_OF_CONTEXT - (longer.reply_limit or 0)
        if tokens > min(room, own.tokens * _MOST_GROWTH):
            return request
        holding = request.holding(
            HeldTurns(longer.body, longer.outline.messages - own.messages, tokens - own.tokens)
        )
        context = await self._summaries.gather(holding, choice, dry_run=True)
        preview = await self._layouts.lay_out(holding, context, choice, dry_run=True)
        if preview is None or preview.session != last.session:
            return request
        # Writes that were stopped resume only once the prefix is seen to stand still.
        resumes = not last.was_cached and _caches_history(preview)
        if resumes or _reaches_history(preview, preview.expected.read_tokens):
            return holding
        return request.holding(HeldTurns(slid_while_cold=True))


def _lengthened(request: Request, last: _Chat, chat: _Chat, overlap: Overlap) -> Prompt | None:
    """The last request as it was sent, up to where this one takes over. So tool calls keep their results."""
    is_same_window = last.window and chat.window and last.window.opening == chat.window.opening
    if not is_same_window or not (overlap.dropped or last.held_messages):
        return None
    if (numbers := seam(last.blocks, chat.blocks, overlap)) is None:
        return None
    earlier = request.dialect.read(last.body, request.path)
    return with_start_of(request.prompt, earlier, (numbers[0] + last.held_messages, numbers[1]))


def _owner(request: Request) -> Owner:
    return Owner.of(request.prompt.outline, request.options, request.passed_headers)


def _keys(request: Request) -> list[object]:
    """A conversation is filed under its owner and its newest reply, and sought under the last few."""
    history, owner = request.prompt.outline.history, _owner(request).digest
    end = len(history)
    while end and history[end - 1].role == "assistant":  # A prefill.
        end -= 1
    replies = (
        block for block in reversed(history[:end]) if block.role == "assistant" and says_something(block)
    )
    return [(request.dialect.id, owner, block.digest) for block in islice(replies, _PROBED_REPLIES)]


def _caches_history(layout: AssembleResponse) -> bool:
    usage = layout.expected
    return _reaches_history(layout, usage.read_tokens + usage.write_5m_tokens + usage.write_1h_tokens)


def _reaches_history(layout: AssembleResponse, tokens: int) -> bool:
    """Whether a prefix of this size has at least half of the history."""
    ahead = sum(block.tokens for block in layout.blocks if block.kind < BLOCK_KIND_BP4)
    return 2 * (tokens - ahead) >= sum(
        block.tokens for block in layout.blocks if block.kind == BLOCK_KIND_BP4
    )
