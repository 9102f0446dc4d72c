"""Table shapes that several revisions create. Released revisions depend on them, so they never change."""

import sqlalchemy as sa
from alembic import op


def create_records_table(name: str) -> None:
    op.create_table(
        name,
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("tenant", sa.String, nullable=False),
        sa.Column("key", sa.String, nullable=False),
        sa.Column("sealed", sa.LargeBinary),
        sa.Column("writer", sa.Integer, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False, index=True),
        sa.UniqueConstraint("tenant", "key"),
        sqlite_autoincrement=True,
    )
    op.create_index(f"ix_{name}_changes", name, ["tenant", "id"])
