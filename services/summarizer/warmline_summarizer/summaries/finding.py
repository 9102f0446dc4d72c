"""Finds a history's summary by its content."""

from collections.abc import Sequence
from typing import NamedTuple

from warmline.prompt.summary_binding import History
from warmline.storage.records import TenantRecords
from warmline_summarizer.summaries.store import Summary, newest_first


class Found(NamedTuple):
    summary: Summary | None = None  # The newest that holds,
    replaced: Sequence[int] = ()  # and the messages that it stands in for.
    voided: Summary | None = None  # A newer one of this conversation, which held until something changed.


def find(history: History, records: TenantRecords[Summary]) -> Found:
    keys = {key for keys in filter(None, map(records.find, map(hash, history.digests))) for key in keys}
    voided = None
    for summary in newest_first(list(filter(None, map(records.get, keys)))):
        if (replaced := history.replaced_by(summary.binding)) is not None:
            return Found(summary, replaced, voided)
        if voided is None and history.carries_on(summary.binding):
            voided = summary
    return Found(voided=voided)
