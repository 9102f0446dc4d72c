"""`warmline migrate`."""

from typing import Any

import click

from warmline_cli.options import settings_from, storage_options


@click.command()
@storage_options
def migrate(**flags: Any) -> None:
    """Bring the database to this release's schema. Every service also does so as it starts."""
    import asyncio
    from contextlib import closing

    from warmline.storage import schema
    from warmline.storage.database import Database

    with closing(Database(settings_from(**flags))) as database:
        asyncio.run(database.run(schema.migrate))
    click.echo("The database is up to date.")


COMMANDS = [migrate]
