"""Detail rows, and their roll-ups. All have the same keys and sums, so one query fits any of them."""

from typing import Any

import sqlalchemy as sa

from warmline.storage.database import metadata
from warmline_stats.usage.tally import Tally

TEXTS = ("tenant", "model", "upstream", "session")
CODES = ("verdict", "layer", "missed_layers")  # missed_layers has one bit for each Layer.
KEYS = (*TEXTS, *CODES)


def _shared_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("time_ms", sa.BigInteger, nullable=False),
        *(sa.Column(name, sa.String, nullable=False) for name in TEXTS),
        *(sa.Column(name, sa.Integer, nullable=False) for name in CODES),
        *(sa.Column(name, sa.Double, nullable=False) for name in Tally._fields),
    ]


def _roll_up(name: str, owner: str) -> sa.Table:
    return sa.Table(
        name,
        metadata,
        sa.Column("tier", sa.Integer, nullable=False),
        *_shared_columns(),
        sa.PrimaryKeyConstraint("tier", "time_ms", *KEYS),
        sa.Index(f"ix_{name}_owner", owner, "tier", "time_ms"),
        sqlite_with_rowid=False,
    )


calls = sa.Table(
    "usage_calls",
    metadata,
    sa.Column(
        "id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True, autoincrement=False
    ),
    sa.Column("request_id", sa.String, nullable=False),
    *_shared_columns(),
    sa.Column("record", sa.LargeBinary, nullable=False),  # The UsageRecord.
    sa.UniqueConstraint("request_id", "tenant"),
    # Holds every filter, so that the search for a rare model never leaves the index.
    sa.Index("ix_usage_calls_time", "time_ms", "id", "tenant", "model", "upstream", "verdict"),
    sa.Index("ix_usage_calls_session", "session", "time_ms", "id"),
)
totals = _roll_up("usage_totals", "tenant")
sessions = _roll_up("usage_sessions", "session")

# A single row. Every writer updates it first, so writers take turns and ids commit in order.
progress = sa.Table(
    "usage_progress",
    metadata,
    sa.Column("last_id", sa.BigInteger, nullable=False),
    sa.Column("folded_id", sa.BigInteger, nullable=False),  # Calls up to this one are in the roll-ups.
    sa.Column("details_from_ms", sa.BigInteger, nullable=False),  # Before this, only daily totals are left.
    sa.Column("minutes_from_ms", sa.BigInteger, nullable=False),
)
