"""What to try next when an upstream refuses a request. Every path ends at the client's own request."""

import re

import msgspec
from msgspec.structs import replace

from warmline.upstreams.overflow import TOO_LONG
from warmline.v1.assembler_pb2 import (
    UNBIND_DROP_BLOCK,
    UNBIND_STRIP,
    UNBIND_UNSPECIFIED,
    AssembleResponse,
    Unbind,
)
from warmline.v1.common_pb2 import EDIT_ADDED_DAILY, EDIT_REPLAYED_INJECTIONS, TTL_1H, TTL_5M, TTL_NONE, Ttl

REFUSALS = (400, 422)

_LOWER = {TTL_1H: TTL_5M, TTL_5M: TTL_NONE}
_ADDS_TEXT = {EDIT_ADDED_DAILY, EDIT_REPLAYED_INJECTIONS}
_BOUND = re.compile(rb"bound to a different conversation|invalid .?signature.? in .?thinking", re.IGNORECASE)
_TOO_LONG = re.compile(TOO_LONG.pattern + rb"|too large|too many tokens", re.IGNORECASE)
_ABOUT_THE_ACCOUNT = re.compile(
    rb"api.?key|authenticat|unauthori[sz]ed|rate.?limit|usage limit|quota|credit balance", re.IGNORECASE
)
# An error may quote the request, and so hold any words at all. Naming a field of ours outweighs them.
_OUR_FIELDS = re.compile(rb"cache_control|prompt_cache_|stream_options|metadata\.user_id|session_id|clear_at")
_ERROR_BYTES = 4096


class Step(msgspec.Struct, frozen=True):
    max_ttl: Ttl.ValueType = TTL_1H
    unbind: Unbind.ValueType = UNBIND_UNSPECIFIED
    own: bool = False  # The client's own request, translated if need be.

    def __str__(self) -> str:
        if self.unbind:
            return "dropping bound thinking"
        if self.own:
            return "sending the client's own request"
        return "leaving markers out" if self.max_ttl == TTL_NONE else "marking for 5m"


def next_step(step: Step, layout: AssembleResponse | None, is_edited: bool, error: bytes) -> Step | None:
    """`None` means that the error is the client's. Relays often hide the reason, so none is required."""
    error = error[:_ERROR_BYTES]
    own = replace(step, own=True, unbind=UNBIND_UNSPECIFIED) if is_edited and not step.own else None
    if _BOUND.search(error) and not step.unbind:
        return replace(step, unbind=UNBIND_DROP_BLOCK)
    cause = b"" if _OUR_FIELDS.search(error) else error
    if _TOO_LONG.search(cause):
        return own if layout and _ADDS_TEXT.intersection(layout.edits) else None
    if _ABOUT_THE_ACCOUNT.search(cause):
        return None
    if step.unbind == UNBIND_DROP_BLOCK:
        return replace(step, unbind=UNBIND_STRIP)
    if layout and not _BOUND.search(error) and (lower := _LOWER.get(min(layout.added_ttl, step.max_ttl))):
        return replace(step, max_ttl=lower)
    return own
