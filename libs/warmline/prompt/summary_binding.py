"""Ties a summary to a history, and says which messages it stands in for.

A summary holds for its owner, while the system text and every block that its writer was shown are still
there, in order. Notes may come between the blocks, and the oldest may have been trimmed away. Whatever is
left out goes as whole exchanges and whole tool rounds, so roles still alternate and every tool call keeps
its result.
"""

from collections.abc import Collection, Sequence
from itertools import takewhile

import msgspec

from warmline.jsonio import Json
from warmline.prompt.blocks import THINKING_KINDS, Block, Prompt, parts_of, tokens_in
from warmline.prompt.clauses import Clause, has_lost
from warmline.prompt.owner import Owner

_DIGEST_BYTES = 32
# What is left of a trimmed history must be too much for another conversation to share.
_TELLING_BLOCKS, _TELLING_TOKENS = 3, 200
_LONGEST_DELETION = 2
_NEWEST_BLOCKS = 24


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

    @property
    def last_shown(self) -> bytes:
        return self.shown[-_DIGEST_BYTES:]


class Exchange(msgspec.Struct, gc=False):
    """A user's turn and all that answers it, as message indexes."""

    frame: list[int]  # The turn with its notes, and the final reply.
    rounds: list[list[int]]  # In between: each tool call with its results.


class History:
    def __init__(self, prompt: Prompt, owner: Owner) -> None:
        self.prompt, self._owner = prompt, owner
        self.messages = messages = prompt.messages
        # Clients drop old thinking and other fields as they please, and those hold nothing that was said.
        self.blocks = [
            block
            for block in prompt.history
            if block.tokens
            and block.kind not in THINKING_KINDS
            and (block.part >= 0 or calls_tools(messages[block.message]))
        ]
        self.digests = [block.digest for block in self.blocks]

    def bind(self, shown: int, cut: int, kept: Collection[int], system: frozenset[Clause]) -> Binding:
        """For a writer that saw `shown` blocks, and a summary of the messages before `cut` but `kept`."""
        covered = sum(block.message < cut for block in self.blocks)
        return Binding(
            shown=b"".join(self.digests[: max(shown, covered + 1)]),
            covered=covered,
            kept=frozenset(at for at, block in enumerate(self.blocks[:covered]) if block.message in kept),
            cut=self.blocks[covered].message,
            replaced=self.removable(cut, kept),
            named=self._owner.session,
            asides=frozenset(filter(self._may_be_note, range(covered, shown))),
            owner=self._owner.digest,
            system=system,
        )

    def is_owner_of(self, binding: Binding) -> bool:
        if binding.owner:
            return binding.owner == self._owner.digest
        return not self._owner.session or binding.named in ("", self._owner.session)

    def carries_on(self, binding: Binding) -> bool:
        """Whether this is the conversation that a summary was written for, though it may have been edited."""
        newest = set(_split(binding.shown[-_NEWEST_BLOCKS * _DIGEST_BYTES :]))
        return self.is_owner_of(binding) and 2 * len(newest.intersection(self.digests)) > len(newest)

    def lost_system_text_of(self, binding: Binding) -> bool:
        return has_lost(system_texts(self.prompt), binding.system)

    def replaced_by(self, binding: Binding) -> list[int] | None:
        """The messages to leave out, or `None` if the summary does not belong to this history."""
        if not self.is_owner_of(binding) or self.lost_system_text_of(binding):
            return None
        joined = b"".join(self.digests)
        if joined.startswith(binding.shown) and self.blocks[binding.covered].message == binding.cut:
            return binding.replaced
        shown = _split(binding.shown)
        places = self._follow(shown, binding.asides, 0, 0)
        if places is None:
            places = self._follow_trimmed(shown, binding)
        if places is None:
            return None
        free = {place for at, place in places.items() if at < binding.covered and at not in binding.kept}
        cut = self.blocks[max(free)].message + 1 if free else 0
        return self.removable(cut, {block.message for at, block in enumerate(self.blocks) if at not in free})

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
        earliest = head + _LONGEST_DELETION + 1 if head else 1
        resumes = self.digests[head : head + 2]
        first = next(
            (at for at in range(earliest, binding.covered + 1) if shown[at : at + 2] == resumes), None
        )
        if first is None or (places := self._follow(shown, binding.asides, first, head)) is None:
            return None
        if (
            len(places) < _TELLING_BLOCKS
            or tokens_in(self.blocks[at] for at in places.values()) < _TELLING_TOKENS
        ):
            return None
        return {at: at for at in range(head)} | places


def system_texts(prompt: Prompt) -> list[str]:
    return [
        text for each in prompt.system for part in parts_of(each) if type(text := part.get("text")) is str
    ]


def text_of(prompt: Prompt, block: Block) -> str:
    """Of a block of the history; empty unless it is text."""
    if block.kind != "text":
        return ""
    content = prompt.messages[block.message]["content"]
    return content if isinstance(content, str) else str(content[block.part].get("text"))


def exchanges_of(messages: Sequence[Json]) -> list[Exchange]:
    exchanges: list[Exchange] = []
    in_round, after_reply = False, True
    for index, message in enumerate(messages):
        is_reply = message.get("role") == "assistant"
        if not exchanges or (after_reply and not is_reply and not in_round):
            exchanges.append(Exchange([], []))
        exchange = exchanges[-1]
        # Neighbouring assistant messages are one turn, so a round ends only after its results.
        if is_reply and not (in_round and after_reply) and (in_round := calls_tools(message)):
            exchange.rounds.append([])
        (exchange.rounds[-1] if in_round else exchange.frame).append(index)
        after_reply = is_reply
    return exchanges


def calls_tools(message: Json) -> bool:
    content = message.get("content")
    if isinstance(content, list) and any(part.get("type") == "tool_use" for part in content):
        return True
    return bool(message.get("tool_calls") or message.get("function_call"))


def _split(digests: bytes) -> list[bytes]:
    return [digests[at : at + _DIGEST_BYTES] for at in range(0, len(digests), _DIGEST_BYTES)]
