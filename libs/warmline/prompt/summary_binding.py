"""Ties a summary to a history, and says which messages it stands in for.

A summary holds for its owner, while the system text and every block that its writer was shown are still
there, in order. Notes may come between the blocks, and the oldest may have been trimmed away, or even all,
and white space may differ. Whatever is left out goes as whole exchanges and whole tool rounds, so roles still
alternate and every tool call keeps its result.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import count, takewhile
from typing import NamedTuple

import msgspec
from propcache.api import cached_property

from warmline.prompt.blocks import LOOSE_BYTES, Block, digests_of, loose_digest, says_something, tokens_in
from warmline.prompt.clauses import Clause, clauses_in, has_lost
from warmline.prompt.outline import Outline
from warmline.prompt.owner import Owner

_DIGEST_BYTES = 32
# What is left of a trimmed history must be too much for another conversation to share.
_TELLING_BLOCKS, _TELLING_TOKENS = 3, 200
_OLDEST_BLOCKS, _NEWEST_BLOCKS = 8, 24
_SHORTEST_TRAIL, _LONGEST_TRAIL = 10, 64  # In blocks.
_BLOCKS_BETWEEN_TRAILS = 16


class Binding(msgspec.Struct, frozen=True, gc=False):
    shown: bytes  # The digests of the blocks that the writer was shown, joined.
    covered: int  # How many of those the summary may stand in for,
    kept: frozenset[int]  # apart from these: the opening message and pasted documents.
    cut: int  # As written: the message of the first block that is not covered,
    replaced: list[int]  # and the messages that were left out.
    named: str  # The client's own name for the conversation, if it gave one.
    asides: frozenset[int]  # Shown blocks that may be notes, and so may have slid to a later place.
    owner: bytes = b""  # Its digest. The oldest summaries have only `named`.
    system: frozenset[Clause] = frozenset()  # What the writer saw of the client's system text.
    loose: bytes = b""  # `shown` again, as digests that ignore white space.
    trail: list[bytes] = []  # Its chat's latest blocks, by which that is known once `shown` is trimmed away.

    @property
    def last_shown(self) -> bytes:
        return self.shown[-_DIGEST_BYTES:]


class Said(NamedTuple):
    """A message, as far as the shape of a history goes."""

    is_reply: bool
    calls_tools: bool


class Exchange(msgspec.Struct, gc=False):
    """A user's turn and all that answers it, as message indexes."""

    frame: list[int]  # The turn with its notes, and the final reply.
    rounds: list[list[int]]  # In between: each tool call with its results.


class History:
    def __init__(self, outline: Outline, owner: Owner, text_of: Callable[[Block], str] | None = None) -> None:
        """Without `text_of`, `lacked_text` tells afterwards whether an answer might have been another."""
        self.outline, self._owner, self._text_of, self.lacked_text = outline, owner, text_of, False
        self.blocks = list(filter(says_something, outline.history))
        self.digests = [block.digest for block in self.blocks]

    @cached_property
    def messages(self) -> list[Said]:
        calling = {block.message for block in self.outline.history if block.kind == "call"}
        roles = {block.message: block.role for block in self.outline.history}
        for number in sorted(calling):  # Reasoning and words that lead up to a call stay or go with it.
            while roles.get(number := number - 1) == "assistant" and number not in calling:
                calling.add(number)
        return [Said(role == "assistant", number in calling) for number, role in roles.items()]

    @cached_property
    def _present(self) -> set[bytes]:
        return set(self.digests)

    @cached_property
    def _answered(self) -> int:
        """How many blocks there are ahead of the newest reply, which may yet be regenerated."""
        places = reversed(range(len(self.blocks)))
        return next((at for at in places if self.blocks[at].role == "assistant"), 0)

    def trail(self) -> list[bytes]:
        blocks = self.blocks[: self._answered][-_LONGEST_TRAIL:]
        while len(blocks) > _SHORTEST_TRAIL and tokens_in(blocks[1:]) >= 2 * _TELLING_TOKENS:
            del blocks[0]
        return [block.digest for block in blocks]

    def has_left_behind(self, trail: list[bytes]) -> bool:
        """The shorter a client keeps its history, the sooner a trail must be renewed."""
        reach = min(_BLOCKS_BETWEEN_TRAILS, len(self.blocks) // 4) + len(trail)
        recent = set(self.digests[: self._answered][-reach:])
        return not trail or not recent.issuperset(trail)

    def bind(self, shown: int, cut: int, kept: Collection[int], system: frozenset[Clause]) -> Binding:
        """For a writer that saw `shown` blocks, and a summary of the messages before `cut` but `kept`."""
        covered = sum(block.message < cut for block in self.blocks)
        blocks = self.blocks[: max(shown, covered + 1)]
        return Binding(
            shown=digests_of(blocks),
            covered=covered,
            kept=frozenset(at for at, block in enumerate(self.blocks[:covered]) if block.message in kept),
            cut=self.blocks[covered].message,
            replaced=self.removable(cut, kept),
            named=self._owner.session,
            asides=frozenset(filter(self._may_be_note, range(covered, shown))),
            owner=self._owner.digest,
            system=system,
            loose=b"".join(self._loose(block) for block in blocks),
            trail=self.trail(),
        )

    def _is_owner_of(self, binding: Binding) -> bool:
        if binding.owner:
            return binding.owner == self._owner.digest
        return not self._owner.session or binding.named in ("", self._owner.session)

    def carries_on(self, binding: Binding) -> bool:
        """Whether this is the conversation that a summary was written for, though it may have been edited."""
        newest = _split(binding.shown[-_NEWEST_BLOCKS * _DIGEST_BYTES :])
        is_same_line = self._has_most_of(newest) or self._is_on(binding.trail)
        if not (is_same_line and self._is_owner_of(binding)):
            return False
        return 2 * len(binding.system & clauses_in(self.outline.texts)) >= len(binding.system)

    def lost_start_of(self, binding: Binding) -> bool:
        return not self._has_most_of(_split(binding.shown[: _OLDEST_BLOCKS * _DIGEST_BYTES]))

    def lost_system_text_of(self, binding: Binding) -> bool:
        return has_lost(self.outline.texts, binding.system)

    def replaced_by(self, binding: Binding) -> list[int] | None:
        """The messages to leave out, or `None` if the summary does not belong to this history."""
        if not self._is_owner_of(binding) or self.lost_system_text_of(binding):
            return None
        joined = b"".join(self.digests)
        if joined.startswith(binding.shown) and self.blocks[binding.covered].message == binding.cut:
            return binding.replaced
        shown = _split(binding.shown)
        places = self._find(shown, binding)
        if places is None and self._is_on(binding.trail) and self._has_outlived(shown):
            return []
        if places is None and (respelled := self._respelled(shown, binding)) != shown:
            places = self._find(respelled, binding)
        if places is None:
            return None
        free = {place for at, place in places.items() if at < binding.covered and at not in binding.kept}
        cut = self.blocks[max(free)].message + 1 if free else 0
        kept = {block.message for at, block in enumerate(self.blocks) if at not in free}
        gone = self.removable(cut, kept)
        return gone if 1 in places else self._with_steady_opening(gone, kept)

    def removable(self, cut: int, kept: Collection[int]) -> list[int]:
        """The messages before `cut` that can go without breaking up what is `kept`."""

        def is_free(indexes: list[int]) -> bool:
            return all(index < cut and index not in kept for index in indexes)

        gone: list[int] = []
        for exchange in exchanges_of(self.messages[: cut + 1]):
            rounds = [indexes for indexes in exchange.rounds if is_free(indexes)]
            gone += [index for indexes in rounds for index in indexes]
            if len(rounds) == len(exchange.rounds) and is_free(exchange.frame):
                gone += exchange.frame
        return sorted(gone)

    def _with_steady_opening(self, gone: list[int], kept: Collection[int]) -> list[int]:
        """Trimming changes the reply to an opening line, so the last summarised one stays in its place."""
        opening = exchanges_of(self.messages[: gone[0] + 1])[0].frame if gone else []
        stay = [index for index in opening if index in kept]
        if not stay or any(map(self._is_reply, stay)):
            return gone
        free = {*gone, *opening} - {*stay}
        last = next(index for index in count(stay[-1]) if index + 1 not in free)
        ends_exchange = self._is_reply(last) and not self.messages[last].calls_tools
        reply = takewhile(lambda index: index in free and self._is_reply(index), count(last, -1))
        return sorted(free - {*reply}) if ends_exchange else gone

    def _is_reply(self, index: int) -> bool:
        return self.messages[index].is_reply

    def _loose(self, block: Block) -> bytes:
        assert self._text_of is not None
        return loose_digest(block, self._text_of(block))

    def _has_most_of(self, digests: list[bytes]) -> bool:
        return 2 * len(self._present.intersection(digests)) > len(set(digests))

    def _is_on(self, trail: list[bytes]) -> bool:
        if not self._has_most_of(trail):
            return False
        wanted = set(trail)
        return _is_telling({each.digest: each for each in self.blocks if each.digest in wanted}.values())

    def _has_outlived(self, shown: list[bytes]) -> bool:
        """Nothing that the writer saw is left, but for what a client repeats and the last block or two."""
        newest = shown[-_NEWEST_BLOCKS:]
        replies = {block.digest for block in self.blocks if block.role == "assistant"}
        return not self._has_most_of(newest) and len(replies.intersection(newest)) < _TELLING_BLOCKS

    def _respelled(self, shown: list[bytes], binding: Binding) -> list[bytes]:
        """`shown`, as this history spells the blocks that differ only in white space."""
        self.lacked_text |= bool(binding.loose) and self._text_of is None
        if not (binding.loose and self._text_of):
            return shown
        loose = _split(binding.loose, LOOSE_BYTES)
        missing = {old: each for old, each in zip(shown, loose, strict=True) if old not in self._present}
        known = set(shown)
        new = (block for block in self.blocks if block.digest not in known)
        spellings = {self._loose(block): block.digest for block in new}
        return [spellings.get(missing.get(old, b""), old) for old in shown]

    def _find(self, shown: list[bytes], binding: Binding) -> dict[int, int] | None:
        return self._follow(shown, binding.asides, 0, 0) or self._follow_trimmed(shown, binding)

    def _may_be_note(self, at: int) -> bool:
        """A turn that stands alone between two replies is no note."""
        block, neighbours = self.blocks[at], self.blocks[max(0, at - 1) : at + 2]
        return block.role != "assistant" and sum(each.role != "assistant" for each in neighbours) > 1

    def _follow(
        self, shown: Sequence[bytes], asides: Collection[int], first: int, place: int
    ) -> dict[int, int] | None:
        """Where each of `shown[first:]` is, from `place` on. Anything but a reply may come between."""
        places, digests = {}, self.digests
        latest = {digest: at for at, digest in enumerate(digests)} if asides else {}
        for at in range(first, len(shown)):
            if at in asides and latest.get(shown[at], -1) >= place:
                continue
            while place < len(digests) and digests[place] != shown[at]:
                if self.blocks[place].role == "assistant":
                    return None
                place += 1
            if place == len(digests):
                return None
            places[at], place = place, place + 1
        return places

    def _follow_trimmed(self, shown: Sequence[bytes], binding: Binding) -> dict[int, int] | None:
        """The oldest blocks are gone, perhaps from behind an opening line that the client keeps in front."""
        opening = takewhile(lambda block: block.role != "assistant", self.blocks)
        head = sum(
            1 for _ in takewhile(lambda pair: pair[0].digest == pair[1], zip(opening, shown, strict=False))
        )
        starts = [(head, head + 1)]
        if not head and self.blocks and self.blocks[0].role != "assistant":
            starts.append((1, _TELLING_BLOCKS))  # The client adds that line only once it trims.
        for place, earliest in starts:
            resumes = self.digests[place : place + 2]
            for first in (at for at in range(earliest, len(shown)) if shown[at : at + 2] == resumes):
                places = self._follow(shown, binding.asides, first, place)
                if places and (
                    _is_telling([self.blocks[at] for at in places.values()]) or self._is_on(binding.trail)
                ):
                    return {at: at for at in range(head)} | places
        return None


def exchanges_of(messages: Sequence[Said]) -> list[Exchange]:
    exchanges: list[Exchange] = []
    in_round, after_reply = False, True
    for index, (is_reply, calls_tools) in enumerate(messages):
        if not exchanges or (after_reply and not is_reply and not in_round):
            exchanges.append(Exchange([], []))
        exchange = exchanges[-1]
        # Neighbouring assistant messages are one turn, so a round ends only after its results.
        if is_reply and not (in_round and after_reply) and (in_round := calls_tools):
            exchange.rounds.append([])
        (exchange.rounds[-1] if in_round else exchange.frame).append(index)
        after_reply = is_reply
    return exchanges


def _is_telling(blocks: Collection[Block]) -> bool:
    return len(blocks) >= _TELLING_BLOCKS and tokens_in(blocks) >= _TELLING_TOKENS


def _split(digests: bytes, size: int = _DIGEST_BYTES) -> list[bytes]:
    return [digests[at : at + size] for at in range(0, len(digests), size)]
