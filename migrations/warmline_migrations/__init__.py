"""The one Alembic history of all services."""
