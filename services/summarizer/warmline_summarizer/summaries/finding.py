"""Finds a history's summary by its content."""

from collections.abc import Sequence
from typing import NamedTuple

from warmline.prompt.summary_binding import History
from warmline.storage.records import TenantRecords
from warmline_summarizer.summaries.corrections import Corrections
from warmline_summarizer.summaries.store import Summary, newest_first


class Found(NamedTuple):
    summary: Summary | None = None  # The newest that holds,
    replaced: Sequence[int] = ()  # and the messages that it stands in for.
    voided: Summary | None = None  # A newer one of this conversation, which held until something changed.
    is_trimmed: bool = False  # That one tells of turns that the client no longer sends.
    lost_system_text: bool = False  # That is what voided it.

    @property
    def newest(self) -> Summary | None:
        return self.voided or self.summary

    @property
    def to_revise(self) -> Summary | None:
        """The voided summary, where nothing else remembers the trimmed turns."""
        return self.voided if self.is_trimmed and not (self.replaced or self.lost_system_text) else None

    @property
    def missing_corrections(self) -> Corrections:
        """Those that the summary which holds has not taken in."""
        if not self.voided or (self.summary and self.summary.corrections == self.voided.corrections):
            return Corrections()
        return self.voided.corrections


def find(history: History, records: TenantRecords[Summary]) -> Found:
    probes = map(hash, [*history.digests, history.outline.traits.anchor])
    keys = {key for keys in filter(None, map(records.find, probes)) for key in keys}
    found = Found()
    for summary in newest_first(list(filter(None, map(records.get, keys)))):
        if (replaced := history.replaced_by(summary.binding)) is not None:
            return found._replace(summary=summary, replaced=replaced)
        if found.voided is None and history.carries_on(summary.binding):
            found = Found(
                voided=summary,
                is_trimmed=summary.outlives_history or history.lost_start_of(summary.binding),
                lost_system_text=history.lost_system_text_of(summary.binding),
            )
    return found
