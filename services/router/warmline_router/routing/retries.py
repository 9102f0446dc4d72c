"""What to try next when an upstream refuses a request. Every path ends at the client's own request."""

from msgspec.structs import replace

from warmline.providers import Refusal
from warmline.v1.assembler_pb2 import UNBIND_DROP_BLOCK, UNBIND_STRIP, UNBIND_UNSPECIFIED
from warmline.v1.common_pb2 import (
    EDIT_ADDED_DAILY,
    EDIT_HELD_WINDOW,
    EDIT_REPLAYED_INJECTIONS,
    TTL_1H,
    TTL_5M,
    TTL_NONE,
)
from warmline_router.attempt import Attempt, Limits

_LOWER = {TTL_1H: TTL_5M, TTL_5M: TTL_NONE}
_ADDS_TEXT = {EDIT_ADDED_DAILY, EDIT_HELD_WINDOW, EDIT_REPLAYED_INJECTIONS}


def lower_limits(attempt: Attempt, refusal: Refusal) -> Limits | None:
    """`None` means that the error is the client's. Relays often hide the reason, so none is required."""
    limits, layout = attempt.choice.limits, attempt.sent_layout
    own = replace(limits, unedited=True, unbind=UNBIND_UNSPECIFIED) if attempt.is_edited else None
    if refusal in (Refusal.UNAVAILABLE, Refusal.ACCOUNT):
        return None
    if refusal in (Refusal.TOO_LONG, Refusal.TOO_LARGE):
        return own if _ADDS_TEXT.intersection(attempt.edits) else None
    if refusal == Refusal.BOUND_THINKING and not (limits.unbind or attempt.request.is_untouched):
        return replace(limits, unbind=UNBIND_DROP_BLOCK)
    if limits.unbind == UNBIND_DROP_BLOCK:
        return replace(limits, unbind=UNBIND_STRIP)
    may_be_markers = refusal in (Refusal.MARKERS, Refusal.UNKNOWN)
    if layout and may_be_markers and (lower := _LOWER.get(min(layout.added_ttl, limits.max_ttl))):
        return replace(limits, max_ttl=lower)
    return own or _unsalted(attempt, refusal)


def _unsalted(attempt: Attempt, refusal: Refusal) -> Limits | None:
    """Last of all, so that a request goes without its salt only if nothing else would be taken."""
    choice, target = attempt.choice, attempt.target
    is_our_guess = choice.route.cache_salt and target.upstream.settings.cache_salt is None
    may_be_salt = refusal == Refusal.SALT or not target.self_hosted
    return replace(choice.limits, unsalted=True) if is_our_guess and may_be_salt else None
