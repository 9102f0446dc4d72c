"""How full a conversation is, where to cut it, and whether a summary pays. Nothing here does I/O."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate

import msgspec
from propcache.api import cached_property

from warmline.models.prices import Rates
from warmline.prompt.blocks import Block, tokens_in
from warmline.prompt.outline import Outline
from warmline.prompt.summary_binding import History, exchanges_of
from warmline.settings.summaries import SummarySettings
from warmline.v1.common_pb2 import Usage

_RECENT_EXCHANGES = 2


class Limits(msgspec.Struct, frozen=True):
    """In the provider's tokens."""

    window: int
    threshold: int
    summary: int
    recent: int
    document: int
    document_budget: int

    @staticmethod
    def of(settings: SummarySettings, window: int) -> "Limits":
        """A small window lowers them, to leave room for documents, the next turn and its reply."""
        threshold = min(settings.threshold_tokens, window * 3 // 4)
        return Limits(
            window=window,
            threshold=threshold,
            summary=min(settings.summary_tokens, threshold // 8),
            recent=min(settings.recent_tokens, threshold // 8),
            document=settings.document_tokens,
            document_budget=min(settings.document_budget_tokens, (window - threshold) // 2),
        )


@dataclass(frozen=True)
class Conversation:
    """A client's request, with the summary that is bound to it."""

    prompt: Outline
    limits: Limits
    replaced: Collection[int]
    added_tokens: int  # BP2 and BP3.
    ratio: float = 1.0

    @cached_property
    def live(self) -> list[Block]:
        """The history that is still sent word for word."""
        gone, history = set(self.replaced), self.prompt.history
        return [block for block in history if block.message not in gone] if gone else history

    @cached_property
    def tokens_replaced(self) -> int:
        return tokens_in(self.prompt.history) - tokens_in(self.live) if self.replaced else 0

    @property
    def tokens_sent(self) -> int:
        return self.prompt.tokens - self.tokens_replaced + self.added_tokens

    @cached_property
    def documents(self) -> list[Block]:
        """What the user pasted or attached, newest first, as far as the budget goes."""
        large, room, kept = self.limits.document, self.limits.document_budget / self.ratio, []
        for block in reversed([each for each in self.live if each.tokens >= large or each.kind != "text"]):
            is_pasted = block.role == "user" and block.kind in ("text", "document")
            if is_pasted and block.tokens <= room:
                kept.append(block)
                room -= block.tokens
        return kept

    @property
    def fullness(self) -> float:
        """Before calibration."""
        return (self.tokens_sent - tokens_in(self.documents)) / self.limits.threshold


@dataclass(frozen=True, slots=True)
class Plan:
    cut: int  # Messages before this one are summarised,
    kept: set[int]  # and these stay all the same.
    tokens_freed: int


def plan_for(
    conversation: Conversation, history: History, lasting: int, unreadable: set[int], *, at_any_size: bool
) -> Plan | None:
    """Cut ahead of the newest turns, and of any note that slides: it follows the first `lasting` blocks."""
    limits, ratio = conversation.limits, conversation.ratio
    ahead = _tokens_ahead(conversation)
    cuts = list(_cuts(history, ahead, limits.threshold / 2 / ratio))
    cuts = [cut for cut in cuts if lasting and cut <= history.blocks[lasting - 1].message]
    if not cuts:
        return None
    recent = min(limits.recent, ahead[-1] * ratio / 2)
    cut = next((cut for cut in cuts if (ahead[-1] - ahead[cut]) * ratio <= recent), cuts[-1])
    # An opening that was replaced is what a trimming client has in front today, and will lose tomorrow.
    kept = {0, *unreadable} - set(conversation.replaced)
    kept |= {block.message for block in conversation.documents}
    freed = round(sum(ahead[index + 1] - ahead[index] for index in history.removable(cut, kept)) * ratio)
    least = 1 if at_any_size else max(2 * limits.summary, limits.threshold // 8)
    return Plan(cut, kept, freed) if freed >= least else None


def pays_while_idle(
    conversation: Conversation, plan: Plan, return_chance: float, rates: Rates, usd: float
) -> bool:
    """A user who returns rewrites less, and is spared most of the summary that would soon have been due."""
    not_rewritten = rates.cost(Usage(write_5m_tokens=plan.tokens_freed - conversation.limits.summary))
    brought_forward = min(1.0, conversation.fullness * conversation.ratio) * usd
    return return_chance * (not_rewritten + brought_forward) > usd


def _tokens_ahead(conversation: Conversation) -> list[int]:
    """For each message, and for the end, the live tokens before it."""
    sizes = [0] * conversation.prompt.messages
    for block in conversation.live:
        sizes[block.message] += block.tokens
    return list(accumulate(sizes, initial=0))


def _cuts(history: History, ahead: list[int], longest_exchange: float) -> Iterator[int]:
    """Between exchanges; between tool rounds too, if the newest exchanges alone are too long to keep."""
    exchanges = exchanges_of(history.messages)
    starts = [min(each.frame + [indexes[0] for indexes in each.rounds]) for each in exchanges]
    yield from starts[: 1 - _RECENT_EXCHANGES]
    if starts and ahead[-1] - ahead[starts[-_RECENT_EXCHANGES:][0]] > longest_exchange:
        rounds = [indexes[0] for each in exchanges[-_RECENT_EXCHANGES:] for indexes in each.rounds]
        yield from rounds[: 1 - _RECENT_EXCHANGES]
