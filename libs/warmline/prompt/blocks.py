"""A prompt as a provider's cache sees it: a row of hashed positions."""

from collections.abc import Iterable
from hashlib import sha256
from operator import attrgetter
from typing import Literal

import msgspec

from warmline.v1.common_pb2 import TTL_UNSPECIFIED, Ttl

BYTES_PER_TOKEN = 4
BLOCK_OVERHEAD_TOKENS = 3
LOOSE_BYTES = 8

# "details" are what a message holds beside its content, such as a name.
Kind = Literal["text", "thinking", "call", "result", "document", "details", "other"]

_DIGEST, _TOKENS = attrgetter("digest"), attrgetter("tokens")


class Block(msgspec.Struct, frozen=True, array_like=True, gc=False):
    message: int  # Index within its section: tools, system or history.
    part: int  # Index within that message's content; -1 for what stands beside the content.
    role: str  # "tools", "system", "user", "assistant" or "tool".
    kind: Kind
    digest: bytes  # SHA-256 of what the model reads. Summaries are bound by it, so it must never change.
    tokens: int  # An estimate; 0 for empty text.
    marker: Ttl.ValueType = TTL_UNSPECIFIED  # The client's own.
    takes_marker: bool = True

    @property
    def is_result(self) -> bool:
        return self.kind == "result" or self.role == "tool"


def text_block(
    message: int, part: int, role: str, text: str, marker: Ttl.ValueType = TTL_UNSPECIFIED
) -> Block:
    data = f"{role}\n{text}".encode()
    tokens = len(data) // BYTES_PER_TOKEN + BLOCK_OVERHEAD_TOKENS if text and not text.isspace() else 0
    return Block(message, part, role, "text", sha256(data).digest(), tokens, marker, tokens > 0)


def says_something(block: Block) -> bool:
    """Clients drop old thinking and a message's details as they please."""
    return block.tokens > 0 and block.kind != "thinking" and block.kind != "details"


def loose_digest(block: Block, text: str) -> bytes:
    """Like the block's own, but shorter, and the same whatever its white space."""
    words = " ".join([block.role, *text.split()])
    return (sha256(words.encode()).digest() if block.kind == "text" else block.digest)[:LOOSE_BYTES]


def tokens_in(blocks: Iterable[Block]) -> int:
    return sum(map(_TOKENS, blocks))


def tokens_of(text: str) -> int:
    return len(text.encode()) // BYTES_PER_TOKEN


def digests_of(blocks: Iterable[Block]) -> bytes:
    return b"".join(map(_DIGEST, blocks))


def fingerprint(blocks: Iterable[Block]) -> bytes:
    """SHA-256 of a run of blocks."""
    return sha256(digests_of(blocks)).digest()
