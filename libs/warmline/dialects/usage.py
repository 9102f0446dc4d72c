"""Every provider's token counts as one `Usage`, whose input counts never overlap."""

from decimal import Decimal
from typing import TypeGuard

from warmline.dialects.shapes import as_count, as_object, as_objects
from warmline.jsonio import Json
from warmline.v1.common_pb2 import Usage

_MESSAGES_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_READS = ("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
_WRITES = ("cache_write_tokens", "cache_creation_input_tokens", "created_cache_tokens")
_MAX_COST = 1_000_000


def read_usage(document: Json, *, cache_is_inside_input: bool) -> Usage | None:
    """The shape tells the format, except that Messages and Responses give `input_tokens` two meanings."""
    counts = as_object(document.get("usage"))
    timings = as_object(document.get("timings"))
    if "inputTokens" in counts:
        usage = _bedrock(counts)
    elif "input_tokens" in counts and not cache_is_inside_input:
        usage = _messages(counts)
    elif counts or "prompt_n" in timings:
        usage = _openai(counts, timings)
    elif metadata := as_object(document.get("usageMetadata")):
        usage = _gemini(metadata)
    else:
        return None
    if _is_cost(cost := counts.get("cost")):
        # With the user's own provider key, OpenRouter's `cost` is only its fee.
        billed_upstream = counts.get("is_byok") and as_object(counts.get("cost_details")).get(
            "upstream_inference_cost"
        )
        usage.cost_usd = sum(float(part) for part in (cost, billed_upstream) if _is_cost(part))
    return usage


def merge_counts(earlier: Json, later: Json) -> Json:
    """Streamed Messages counts are running totals. Some relays send zero for inputs they omit."""
    has_input = as_count(*map(later.get, _MESSAGES_INPUTS))
    return earlier | {
        key: value
        for key, value in later.items()
        if value is not None and (has_input or key not in _MESSAGES_INPUTS or key not in earlier)
    }


def _is_cost(value: object) -> TypeGuard[int | Decimal]:
    return isinstance(value, int | Decimal) and not isinstance(value, bool) and 0 <= value < _MAX_COST


def _messages(counts: Json) -> Usage:
    # The top level leaves compaction out; `iterations` has every step.
    steps = as_objects(counts.get("iterations")) or [counts]
    splits = [as_object(step.get("cache_creation")) for step in steps]
    if not any(splits):
        splits = [as_object(counts.get("cache_creation"))]
    plain, read, written = (_total(steps, key) for key in _MESSAGES_INPUTS)
    hour = _total(splits, "ephemeral_1h_input_tokens")
    written = written or hour + _total(splits, "ephemeral_5m_input_tokens")
    return Usage(
        plain_tokens=plain,
        read_tokens=read,
        write_5m_tokens=max(written - hour, 0),
        write_1h_tokens=min(hour, written),
        output_tokens=_total(steps, "output_tokens"),
        cache_reported=bool(read or written)
        or any(counts.get(key) is not None for key in _MESSAGES_INPUTS[1:]),
        ttl_reported=any(splits),
    )


def _total(rows: list[Json], key: str) -> int:
    return sum(as_count(row.get(key)) for row in rows)


def _openai(counts: Json, timings: Json) -> Usage:
    details = as_object(counts.get("prompt_tokens_details") or counts.get("input_tokens_details"))
    reads = [source.get(key) for source in (details, counts) for key in _READS] + [timings.get("cache_n")]
    writes = [source.get(key) for source in (details, counts) for key in _WRITES]
    read, written = as_count(*reads), as_count(*writes)
    prompt = as_count(counts.get("prompt_tokens"), counts.get("input_tokens"))
    prompt = prompt or read + as_count(timings.get("prompt_n"), counts.get("prompt_cache_miss_tokens"))
    if max(read, written) > prompt:  # A relay that passes on Anthropic's count, which leaves the cache out.
        prompt += read + written
    elif read + written > prompt:  # Gemini counts what it has just written as read too.
        written = max(written - read, 0)
    split = as_object(details.get("cache_creation_token_details") or details.get("cache_creation"))
    hour = min(as_count(split.get("ephemeral_1h_input_tokens")), written)
    return Usage(
        plain_tokens=prompt - read - written,
        read_tokens=read,
        write_5m_tokens=written - hour,
        write_1h_tokens=hour,
        output_tokens=as_count(
            counts.get("completion_tokens"), counts.get("output_tokens"), timings.get("predicted_n")
        ),
        cache_reported=any(figure is not None for figure in reads + writes),
        ttl_reported=bool(split),
    )


def _bedrock(counts: Json) -> Usage:
    return _messages(
        {
            "input_tokens": counts.get("inputTokens"),
            "cache_read_input_tokens": counts.get("cacheReadInputTokens"),
            "cache_creation_input_tokens": counts.get("cacheWriteInputTokens"),
            "output_tokens": counts.get("outputTokens"),
        }
    )


def _gemini(metadata: Json) -> Usage:
    counts = {
        "prompt_tokens": metadata.get("promptTokenCount"),
        "cached_tokens": metadata.get("cachedContentTokenCount"),
        "completion_tokens": sum(
            as_count(metadata.get(k)) for k in ("candidatesTokenCount", "thoughtsTokenCount")
        ),
    }
    return _openai(counts, {})
