"""Figures and outcomes in words, the same on the page and in the terminal."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from warmline.v1 import common_pb2 as common
from warmline.v1 import stats_pb2 as pb
from warmline.verdicts import VERDICTS
from warmline_stats.usage.accounting import STORED_LAYERS, has_failed

UNKNOWN = "unknown"
LAYERS: dict[int, str] = {
    pb.LAYER_RESULT: "Result cache",
    pb.LAYER_SEMANTIC: "Semantic cache",
    pb.LAYER_UNSPECIFIED: "Prompt cache",
    pb.LAYER_KV: "KV cache",
}

_PURPOSES: dict[int, str] = {
    common.PURPOSE_PING: "keep-warm ping",
    common.PURPOSE_SUMMARY: "summary",
    common.PURPOSE_DAILY_DIGEST: "daily digest",
}
_EDITS: dict[int, str] = {
    common.EDIT_ADDED_MARKERS: "added markers",
    common.EDIT_PINNED: "pinned",
    common.EDIT_SORTED_TOOLS: "sorted tools",
    common.EDIT_PLACED_VOLATILE: "placed volatile text",
    common.EDIT_MOVED_SYSTEM_LINES: "moved changing system lines",
    common.EDIT_RESPELT_SYSTEM: "kept the system text's first spelling",
    common.EDIT_ADDED_DAILY: "added the daily text",
    common.EDIT_APPLIED_SUMMARY: "applied a summary",
    common.EDIT_RECALLED_TURNS: "recalled summarised turns",
    common.EDIT_HELD_WINDOW: "held dropped turns",
    common.EDIT_REPLAYED_INJECTIONS: "replayed injected text",
    common.EDIT_DROPPED_THINKING: "dropped thinking",
}
_HARMLESS = (
    common.VERDICT_BUILDING,
    common.VERDICT_UNDER_MINIMUM,
    common.VERDICT_NOT_WORTH_WRITING,
    common.VERDICT_SUMMARISED,
)


class Figure(NamedTuple):
    name: str
    value: str
    context: str
    estimated: bool = False


class Outcome(NamedTuple):
    label: str
    tone: str  # "good", "bad" or "quiet".


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "\N{REPLACEMENT CHARACTER}" for letter in text)


def dollars(usd: float) -> str:
    size = abs(usd)
    if 0 < size < 0.00005:
        return "≈$0"
    digits = 0 if size >= 1000 else 2 if size >= 0.995 or not size else 3 if size >= 0.01 else 4
    text = f"{'−' if usd < 0 else ''}${size:,.{digits}f}"
    return text.removesuffix("0") if digits > 2 else text


def money(message: Any, field: str) -> str:
    return dollars(getattr(message, field)) if message.HasField(field) else UNKNOWN


def percent(message: Any, field: str) -> str:
    if not message.HasField(field):
        return UNKNOWN
    rate = getattr(message, field)
    return f"{int(rate * 1000) / 10:g}%" if 0.99 < rate < 1 else f"{rate:.0%}".replace("-", "−")


def seconds(message: Any, field: str) -> str:
    if not message.HasField(field):
        return UNKNOWN
    wait = getattr(message, field)
    return f"{wait:.1f} s" if wait >= 1 else f"{wait * 1000:.0f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ago(elapsed: float) -> str:
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if elapsed >= size:
            return f"{elapsed // size:.0f} {unit} ago"
    return "just now"


def headline(totals: pb.Totals) -> list[Figure]:
    estimated = bool(totals.estimated_calls)
    saving_rate = f"{percent(totals, 'saving_rate')} of the uncached price"
    ours = Figure(
        "Added by Warmline",
        money(totals, "added_usd"),
        "beyond going direct",
        estimated or bool(totals.estimated_added_calls),
    )
    if totals.HasField("estimated_would_add_usd") and not totals.added_usd:
        ours = Figure("Warmline would add", money(totals, "estimated_would_add_usd"), "only observing", True)
    return [
        Figure(
            "Saved by caching",
            money(totals, "saved_usd"),
            saving_rate if totals.HasField("saving_rate") else "net of write premiums",
            estimated,
        ),
        ours,
        Figure("Spent", money(totals, "cost_usd"), f"on {counted(totals.requests, 'request')}", estimated),
        Figure(
            "Token hit rate",
            percent(totals, "token_hit_rate"),
            f"requests that hit: {percent(totals, 'request_hit_rate')}",
        ),
        Figure(
            "First token on a hit",
            seconds(totals, "hit_first_token_seconds"),
            f"on a miss: {seconds(totals, 'miss_first_token_seconds')}",
        ),
    ]


def notes(totals: pb.Totals) -> Iterator[str]:
    """What the headline figures include, leave out or only estimate."""
    if totals.saved_usd < 0:
        yield "Caching has cost more than it saved so far: a write pays only once a later turn reads it."
    if totals.gateway_calls:
        calls, cost = counted(totals.gateway_calls, "call"), money(totals, "gateway_cost_usd")
        yield f"Savings are net of Warmline's own pings and summaries: {calls}, {cost}."
    if totals.estimated_summary_saving_usd:
        saving = money(totals, "estimated_summary_saving_usd")
        yield f"Summaries shortened prompts by an estimated {saving}, which is not counted above."
    if totals.HasField("estimated_would_add_usd") and totals.added_usd:
        saving = money(totals, "estimated_would_add_usd")
        yield f"On requests that it only observed, Warmline would have added an estimated {saving}."
    if totals.estimated_calls:
        yield (
            f"Money is an estimate for {counted(totals.estimated_calls, 'call')}, such as those at list "
            "prices on a relay. Put a relay's own prices under `[prices]`."
        )
    if totals.unknown_cost_calls:
        yield (
            f"Money leaves out {counted(totals.unknown_cost_calls, 'call')} with no known price or no usage. "
            "Add missing prices under `[prices]`."
        )
    if (unknown := totals.unknown_saving_calls - totals.unknown_cost_calls) > 0:
        yield f"Savings leave out {counted(unknown, 'call')} with no cache figures or no list price."
    if totals.failed_calls:
        yield f"{counted(totals.failed_calls, 'call')} failed."


def misses(stats: pb.GetStatsResponse) -> list[pb.VerdictTotals]:
    return [row for row in stats.verdicts if row.verdict != common.VERDICT_HIT]


def outcome(record: pb.UsageRecord) -> Outcome:
    if has_failed(record):
        return Outcome(f"failed, {record.status}" if record.status else "failed", "bad")
    if record.purpose:
        return Outcome(_PURPOSES.get(record.purpose, "gateway call"), "quiet")
    if record.layer in STORED_LAYERS:
        return Outcome(LAYERS[record.layer].lower(), "good")
    if record.HasField("would_be"):
        return Outcome("observed", "quiet")
    if record.verdict == common.VERDICT_HIT or (not record.verdict and record.usage.read_tokens):
        return Outcome("hit", "good")
    if not record.verdict or record.verdict not in VERDICTS:
        return Outcome("broken off" if record.partial else "not judged", "quiet")
    return Outcome(VERDICTS[record.verdict].label, "quiet" if record.verdict in _HARMLESS else "bad")


def changes(record: pb.UsageRecord) -> str:
    if record.purpose:
        return "Warmline's own call"
    if record.layer in STORED_LAYERS:
        return "answered from storage"
    return ", ".join(_EDITS.get(edit, "edited") for edit in record.edits) or "left as it was"
