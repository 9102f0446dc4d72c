"""Everything that reads: sums and detail rows of the calls that match a filter."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import sqlalchemy as sa

from warmline_stats.usage import tiers
from warmline_stats.usage.tables import calls, progress, sessions
from warmline_stats.usage.tally import Tally, added_up
from warmline_stats.usage.tiers import DAY, Piece

Key = tuple[Any, ...]

_SESSION_HOURS_SEARCHED = 20_000
_OF_SESSION = (
    sa.select(calls.c.record)
    .where(calls.c.session == sa.bindparam("session"), calls.c.tenant == sa.bindparam("tenant"))
    .limit(1)
)
_ENDS = sa.select(
    _OF_SESSION.order_by(calls.c.time_ms, calls.c.id).scalar_subquery(),
    _OF_SESSION.order_by(calls.c.time_ms.desc(), calls.c.id.desc()).scalar_subquery(),
)


@dataclass(frozen=True, slots=True)
class Selection:
    since_ms: int
    until_ms: int
    among: Mapping[str, Sequence[str | int]]  # For some key columns, the values that match.


@dataclass(frozen=True, slots=True)
class Reader:
    connection: sa.Connection
    selection: Selection
    details_from_ms: int
    minutes_from_ms: int

    @classmethod
    def open(cls, connection: sa.Connection, selection: Selection) -> Self:
        marks = connection.execute(progress.select()).one()
        if selection.since_ms < marks.details_from_ms:
            selection = replace(selection, since_ms=tiers.floor(selection.since_ms, DAY))
        if selection.until_ms < marks.details_from_ms:
            selection = replace(selection, until_ms=tiers.ceiling(selection.until_ms, DAY))
        return cls(connection, selection, marks.details_from_ms, marks.minutes_from_ms)

    def only(self, key: str, values: Sequence[str]) -> Self:
        return replace(self, selection=replace(self.selection, among={**self.selection.among, key: values}))

    def until(self, time_ms: int) -> Self:
        return replace(self, selection=replace(self.selection, until_ms=time_ms))

    def of_all_time(self, tenant: str | None) -> Self:
        """Without any filter, but for a tenant."""
        among = {} if tenant is None else {"tenant": [tenant]}
        return replace(self, selection=Selection(0, tiers.END_OF_TIME, among))

    def sums(self, *keys: str) -> dict[Key, Tally]:
        return {key: added_up(parts) for key, parts in self._parts(keys, Tally._fields).items()}

    def sums_over_time(self, step_ms: int, measures: Sequence[str] = Tally._fields) -> dict[int, Tally]:
        """Oldest first. The fewer the measures, the quicker."""
        return {
            start: Tally(**dict(zip(measures, map(sum, zip(*parts, strict=True)), strict=True)))
            for (start,), parts in sorted(self._parts((), measures, step_ms).items())
        }

    def busiest(self, key: str) -> list[Any]:
        counts = {
            value: sum(count for (count,) in parts)
            for (value,), parts in self._parts((key,), ("calls",)).items()
        }
        return sorted(counts, key=lambda value: (-counts[value], value))

    def combinations(self, *keys: str) -> list[Key]:
        """The values that these keys have together."""
        return list(self._parts(keys, ("calls",)))

    def ends(self, tenant: str, session: str) -> Sequence[bytes | None]:
        """The records of a session's first and last call, whatever the filter."""
        return self.connection.execute(_ENDS, {"tenant": tenant, "session": session}).one()

    def extent(self, step_ms: int) -> tuple[int, int]:
        """From the start of the first step that has calls to the end of the last one."""
        starts = list(self.sums_over_time(step_ms, ("calls",))) or [0]
        return min(starts), max(starts) + step_ms

    def latest_sessions(self, limit: int) -> tuple[list[Key], bool]:
        """Tenants and sessions, and whether the search stopped short. Some may lie just outside the range."""
        since_ms = tiers.floor(self.selection.since_ms, tiers.HOUR)
        piece = Piece(tiers.SESSION_HOURS, since_ms, self.selection.until_ms)
        newest = (
            sa.select(sessions.c.tenant, sessions.c.session)
            .where(*self._matching(piece))
            .order_by(sessions.c.time_ms.desc())
        )
        for searched in (10 * limit, _SESSION_HOURS_SEARCHED):
            rows = self.connection.execute(newest.limit(searched)).all()
            found = list(dict.fromkeys(map(tuple, rows)))
            if len(found) > limit or len(rows) < searched:
                return found[:limit], len(found) > limit
        return found, True

    def details(self, limit: int, before: tuple[int, int] | None = None) -> Sequence[sa.Row[Any]]:
        """Newest first. `before` is a row's time and id."""
        until_ms = min(self.selection.until_ms, before[0] + 1) if before else self.selection.until_ms
        order = calls.c.time_ms.desc(), calls.c.id.desc()
        piece = Piece(tiers.DETAILS, self.selection.since_ms, until_ms)
        ids = sa.select(calls.c.id).where(*self._matching(piece)).order_by(*order).limit(limit)
        if before:
            ids = ids.where((calls.c.time_ms < before[0]) | (calls.c.id < before[1]))
        return self.connection.execute(calls.select().where(calls.c.id.in_(ids)).order_by(*order)).all()

    def _parts(
        self, keys: Sequence[str], measures: Sequence[str], step_ms: int = 0
    ) -> dict[Key, list[Sequence[float]]]:
        """For each key, or each step of time, its sums in every piece of the range."""
        usable = [
            tier for tier in tiers.tiers_for({*keys, *self.selection.among}) if not step_ms % tier.span_ms
        ]
        parts: dict[Key, list[Sequence[float]]] = defaultdict(list)
        for piece in tiers.cover(
            self.selection.since_ms, self.selection.until_ms, usable, self.minutes_from_ms
        ):
            table = piece.tier.table
            groups = [tiers.start_of(table, step_ms)] if step_ms else [table.c[key] for key in keys]
            sums = [sa.literal_column(f"sum({name})", sa.Float) for name in measures]
            query = sa.select(*groups, *sums).where(*self._matching(piece)).group_by(*groups)
            for row in self.connection.execute(query):
                parts[row[: len(groups)]].append(row[len(groups) :])
        return parts

    def _matching(self, piece: Piece) -> Iterator[sa.ColumnElement[bool]]:
        columns = piece.tier.table.c
        if piece.tier.table is sessions and "session" in self.selection.among:
            yield columns.tier + 0 == piece.tier.id  # Keeps SQLite off the primary key, and on the index.
        elif piece.tier is not tiers.DETAILS:
            yield columns.tier == piece.tier.id
        yield columns.time_ms >= piece.since_ms
        yield columns.time_ms < piece.until_ms
        for key, values in self.selection.among.items():
            yield columns[key].in_(values)
