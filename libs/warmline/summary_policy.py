"""Which conversations get a summary, and when. The router and the summarizer must agree on this."""

import re
from collections.abc import Mapping
from itertools import groupby

from warmline.prompt.blocks import Prompt, tokens_in
from warmline.settings import Settings
from warmline.v1.common_pb2 import Options
from warmline.v1.summarizer_pb2 import URGENCY_NOW, URGENCY_UNSPECIFIED, URGENCY_WHEN_IDLE, Urgency

IDLE_FULLNESS = 0.75
LOWEST_RATIO, HIGHEST_RATIO = 0.6, 3.0

_OWN_CONTEXT_FIELDS = ("context_management", "compaction", "transforms")
_OWN_CONTEXT_HEADERS = ("x-claude-code-session-id", "x-parent-session-id")
_ROUNDS_PER_CHAT_TURN = 2  # At most.
_ROUNDS_PER_AGENT_TURN = 0.5  # At least.
_ROUNDS_OF_WORKING_ALONE = 4
_TURNS_THAT_SHOW_A_CHAT = 8
TOO_LONG = re.compile(
    rb"(prompt|input) is too long|context.(length|size|window|limit)|maximum (context|prompt|model) len"
    rb"|input token count.{0,30}exceeds|range of input length|exceeded model token limit",
    re.IGNORECASE,
)


def takes_summaries(prompt: Prompt, options: Options, headers: Mapping[str, str], settings: Settings) -> bool:
    """Whether a summary may stand in for this request's old turns."""
    if settings.observe or options.bypass or prompt.fields.get("thread"):  # A thread is no full history.
        return False
    if options.HasField("compaction"):
        return options.compaction
    return settings.compaction and not (
        any(map(prompt.fields.get, _OWN_CONTEXT_FIELDS))
        or any(map(headers.get, _OWN_CONTEXT_HEADERS))
        or prompt.marks_itself
    )


def is_unasked_agent_loop(prompt: Prompt, options: Options) -> bool:
    """An agent mostly answers its tools; a chat that merely has tools mostly answers its user."""
    if options.compaction or not prompt.tools:
        return False
    results = [block for block in prompt.history if block.kind == "tool_result" or block.role == "tool"]
    with_results = {block.message for block in results}
    replies = sorted({block.message for block in prompt.history if block.role == "assistant"})
    calls_tool = [reply + 1 in with_results for reply in replies]
    rounds, turns = calls_tool.count(True), calls_tool.count(False) + 1
    # A few large results fill a history before its rhythm shows. A chat is summarised some turns later.
    if turns < _TURNS_THAT_SHOW_A_CHAT and 2 * tokens_in(results) > tokens_in(prompt.history):
        return True
    longest_run = max((len(list(run)) for is_call, run in groupby(calls_tool) if is_call), default=0)
    works_alone = longest_run >= _ROUNDS_OF_WORKING_ALONE
    return rounds > turns * (_ROUNDS_PER_AGENT_TURN if works_alone else _ROUNDS_PER_CHAT_TURN)


def believable(token_ratio: float) -> float:
    """No tokenizer is further than this from our estimate, so such usage says nothing about the prompt."""
    return token_ratio if LOWEST_RATIO <= token_ratio <= HIGHEST_RATIO else 1.0


def urgency_at(fullness: float, token_ratio: float, settings: Settings) -> Urgency.ValueType:
    fullness *= believable(token_ratio)
    if fullness >= 1:
        return URGENCY_NOW
    return (
        URGENCY_WHEN_IDLE if fullness >= IDLE_FULLNESS and settings.idle_compaction else URGENCY_UNSPECIFIED
    )


def says_too_long(status: int, error_body: bytes) -> bool:
    """Whether a provider refused a prompt for not fitting the model's window."""
    return status in (400, 413, 422) and TOO_LONG.search(error_body) is not None
