"""Which conversations get a summary, and how urgently."""

from collections.abc import Mapping

from warmline.prompt.outline import Outline
from warmline.settings import Settings
from warmline.v1.common_pb2 import Options
from warmline.v1.summarizer_pb2 import (
    URGENCY_NOW,
    URGENCY_UNSPECIFIED,
    URGENCY_WHEN_IDLE,
    CompressRequest,
    Urgency,
)

IDLE_FULLNESS = 0.75

_OWN_CONTEXT_HEADERS = ("x-claude-code-session-id", "x-parent-session-id", "x-codex-turn-metadata")
_TURNS_TO_WATCH = 5


def takes_summaries(
    prompt: Outline, options: Options, headers: Mapping[str, str], settings: Settings
) -> bool:
    """Whether a summary may stand in for this request's old turns."""
    if settings.observe or options.bypass or prompt.traits.is_partial:
        return False
    if options.HasField("compaction"):
        return options.compaction
    return settings.compaction and not (
        prompt.traits.manages_context or any(map(headers.get, _OWN_CONTEXT_HEADERS)) or prompt.marks_itself
    )


def is_known_chat(request: CompressRequest) -> bool:
    """Examples, a grading job and an import arrive whole. A caller that counts no turns is asking."""
    is_asked = request.options.compaction or not request.HasField("turns_watched")
    return is_asked or request.turns_watched >= _TURNS_TO_WATCH


def urgency_at(fullness: float, settings: Settings) -> Urgency.ValueType:
    if fullness >= 1:
        return URGENCY_NOW
    return (
        URGENCY_WHEN_IDLE if fullness >= IDLE_FULLNESS and settings.idle_compaction else URGENCY_UNSPECIFIED
    )
