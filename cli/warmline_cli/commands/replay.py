"""`warmline replay`."""

from pathlib import Path
from typing import Any

import click

from warmline_cli.options import gateway_options, settings_from


@click.command()
@click.argument("path", metavar="TRACE", type=click.Path(path_type=Path))
@gateway_options
def replay(path: Path, **flags: Any) -> None:
    """Run a recorded trace through the gateway, on a virtual clock."""
    import asyncio
    from urllib.parse import urlsplit

    from warmline import trace
    from warmline.settings import LOOPBACK_HOSTS
    from warmline_cli.replay import live
    from warmline_cli.replay.survey import survey

    settings, found = settings_from(**flags), survey(path)
    if {urlsplit(url).hostname in LOOPBACK_HOSTS for url in flags["upstream_urls"]} != {True}:
        raise click.UsageError("an --upstream on loopback is required")
    for failure in asyncio.run(live.run(settings, trace.read(path), found.first_at)):
        click.echo(f"line {failure.line}: {failure.status} {failure.message}", err=True)


COMMANDS = [replay]
