"""Whether a summary may be written now, and how long to wait when one has come to nothing."""

from warmline.v1.summarizer_pb2 import URGENCY_NOW, CompressRequest, Urgency
from warmline_summarizer.summaries.finding import Found
from warmline_summarizer.summaries.store import DAY, Pause, Summary

_FIRST_BACKOFF_SECONDS = 60
_FIRST_REWRITE_WAIT_SECONDS = 3600
_LONGEST_PAUSE_SECONDS = 2 * DAY  # A longer one was dated by a clock that ran ahead.


def reason_to_wait(
    request: CompressRequest,
    urgency: Urgency.ValueType,
    pause: Pause | None,
    found: Found,
    latest: Summary | None,
    now: float,
) -> str:
    """Empty if a summary is due. `latest` is the newest of the session, whether or not it holds."""
    if request.now:
        return ""
    # An overflowing chat is unusable without a summary, so its user's pause does not hold that back.
    if (
        pause
        and 0 < pause.until - now < _LONGEST_PAUSE_SECONDS
        and (pause.failures or not request.overflowed)
    ):
        return "backing off after a failure" if pause.failures else "its user paused summaries"
    if request.overflowed:
        return ""
    if request.history_shifts and not found.newest:
        return "the history keeps shifting"
    if latest and rewrites_after(latest, found) > 1:
        wait = _growing(_FIRST_REWRITE_WAIT_SECONDS, latest.rewrites, 7 * DAY)
        if now < latest.created_at + wait:
            return "the history keeps changing under its summaries"
    is_idle = request.HasField("return_chance")
    if found.to_revise or urgency == URGENCY_NOW or (urgency and is_idle):
        return ""
    return "no summary is due"


def rewrites_after(latest: Summary | None, found: Found) -> int:
    """How many summaries in a row were voided before they were of use."""
    return 0 if latest is None or latest is found.summary or latest.has_served else latest.rewrites + 1


def backoff_seconds(failures: int) -> float:
    return _growing(_FIRST_BACKOFF_SECONDS, failures, DAY)


def _growing(first: float, attempt: int, longest: float) -> float:
    return min(first * 4.0 ** min(attempt - 1, 10), longest)
