"""A finished turn, as the assembler, stats and the log are told of it."""

import logging

from warmline.models.prices import prompt_tokens, written_tokens
from warmline.v1.assembler_pb2 import AssembleResponse, ObserveRequest, ObserveResponse
from warmline.v1.common_pb2 import EDIT_APPLIED_SUMMARY, VERDICT_HIT, Usage
from warmline.v1.stats_pb2 import LAYER_KV, LAYER_UNSPECIFIED, UsageRecord
from warmline.v1.summarizer_pb2 import ModelCall
from warmline.verdicts import VERDICTS
from warmline_router.turn import Turn

log = logging.getLogger("warmline.requests")

_SHOWN_CHARACTERS = 80


def observation(turn: Turn, layout: AssembleResponse) -> ObserveRequest:
    outcome = turn.outcome
    request = ObserveRequest(receipt=layout.receipt, calls_tool=outcome.stop_reason == "tool_call")
    if turn.untouched:  # The assembler goes on as if its layout had been sent.
        if would_be := _would_be(turn):
            request.usage.CopyFrom(would_be)
    elif turn.sent_layout and turn.status == 200:
        request.thinking_signature, request.served_by = outcome.thinking_signature, outcome.served_by
        if outcome.complete or prompt_tokens(outcome.usage):
            request.usage.CopyFrom(outcome.usage)
    return request


def usage_record(turn: Turn, observed: ObserveResponse) -> UsageRecord:
    record = UsageRecord(
        request_id=turn.id,
        tenant=turn.tenant,
        generation=turn.request.caller.generation,
        started_at=turn.started_at,
        upstream=turn.target.host.name,
        model=turn.model,
        session=turn.session,
        status=turn.status,
        partial=turn.status < 300 and not turn.outcome.complete,
        usage=turn.outcome.usage,
        first_token_seconds=turn.first_byte_seconds,
        would_be=_would_be(turn),
        layer=LAYER_KV if turn.target.self_hosted else LAYER_UNSPECIFIED,
        missed_layers=turn.missed_layers,
        via_relay=turn.target.is_relay,
        cached_without_us=is_cached_without_us(turn),
        client_marked_share=turn.gist.client_marked_share,
    )
    if layout := turn.sent_layout:
        details = filter(None, (observed.detail, turn.context.withheld))
        record.verdict, record.detail = observed.verdict, "; ".join(details)
        record.missed_tokens = observed.missed_tokens
        record.blocks.extend(layout.blocks)
        record.edits.extend(layout.edits)
        if EDIT_APPLIED_SUMMARY in layout.edits and turn.status == 200:
            record.tokens_saved_by_summary = turn.context.tokens_saved
    return record


def own_call(call: ModelCall, tenant: str, started_at: float) -> UsageRecord:
    """What the summarizer spent."""
    return UsageRecord(
        request_id=call.id,
        tenant=tenant,
        started_at=started_at,
        upstream=call.upstream,
        model=call.model,
        purpose=call.purpose,
        status=200,
        usage=call.usage,
    )


def log_line(turn: Turn, record: UsageRecord) -> None:
    if not log.isEnabledFor(logging.INFO):
        return
    notes = []
    if EDIT_APPLIED_SUMMARY in record.edits:
        notes.append(
            f"a summary stands in for {len(turn.context.context.summary.replaced_messages)} messages"
        )
    if turn.refusals and turn.status == 200:
        notes.append(f"healed by {turn.step}")
    if record.partial and turn.status:
        notes.append("broken off")
    notes.append(_reason(turn, record))  # Last, since it may end in a sentence of advice.
    where = f"{one_line(record.model)} on {record.upstream}"
    session = f", session {one_line(record.session)}" if record.session else ""
    log.info("%s %s [%s%s]", headline(record), "; ".join(notes), where, session)


def headline(record: UsageRecord) -> str:
    read, total = record.usage.read_tokens, prompt_tokens(record.usage)
    return (
        f"HIT {read * 100 // total}% ({read}/{total})"
        if read
        else f"MISS (created {written_tokens(record.usage)})"
    )


def _reason(turn: Turn, record: UsageRecord) -> str:
    if record.status != 200:
        return f"the upstream answered {record.status}" if record.status else "cancelled, or no answer came"
    if record.HasField("would_be"):
        return f"observed; Warmline would have read about {record.would_be.read_tokens}"
    if not record.verdict:
        return "bypassed" if turn.untouched else "passed through"
    text = VERDICTS[record.verdict]
    reason = f"{text.label}: {record.detail}" if record.detail else text.label
    return f"{reason}. {text.remedy}" if text.remedy and record.verdict != VERDICT_HIT else reason


def _would_be(turn: Turn) -> Usage | None:
    """Under --observe: the layout's expected split, at the size that the provider really counted."""
    if not turn.untouched or turn.layout is None:
        return None
    expected, actual = turn.layout.expected, turn.outcome.usage
    if not (total := prompt_tokens(actual)) or not (estimate := prompt_tokens(expected)):
        return None
    read, write_5m, write_1h = (
        tokens * total // estimate
        for tokens in (expected.read_tokens, expected.write_5m_tokens, expected.write_1h_tokens)
    )
    return Usage(
        plain_tokens=total - read - write_5m - write_1h,
        read_tokens=read,
        write_5m_tokens=write_5m,
        write_1h_tokens=write_1h,
        output_tokens=actual.output_tokens,
        cache_reported=True,
        ttl_reported=True,
    )


def is_cached_without_us(turn: Turn) -> bool:
    """Only Claude caches nothing unless it is marked."""
    return not turn.target.is_claude or turn.gist.client_marked_share is not None


def one_line(text: str) -> str:
    text = text[:_SHOWN_CHARACTERS]
    return text if text.isprintable() else ascii(text)
