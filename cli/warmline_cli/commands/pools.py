"""`warmline pools`."""

from typing import TYPE_CHECKING, Any

import click

from warmline_cli.options import settings_from, storage_options

if TYPE_CHECKING:
    from warmline.upstreams.hosts import Host
    from warmline_router.reporting.server_metrics import Reading


@click.command(short_help="Show self-hosted servers' KV cache figures.")
@click.option("--upstream", "upstream_urls", multiple=True, metavar="URL", help="A server; may be repeated.")
@storage_options
def pools(**flags: Any) -> None:
    """Show what each self-hosted server publishes about its KV cache."""
    import asyncio

    from warmline.upstreams.hosts import Hosts, is_private
    from warmline_router.reporting.server_metrics import FIGURES

    def is_server(host: "Host") -> bool:
        chosen = host.settings.self_hosted
        return bool(flags["upstream_urls"]) or (is_private(host.hostname) if chosen is None else chosen)

    if not (servers := [*filter(is_server, Hosts(settings_from(**flags)).configured)]):
        raise click.ClickException("no upstream is self-hosted; set `self_hosted`, or give --upstream URL")
    for host, reading in zip(servers, asyncio.run(_read_all(servers)), strict=True):
        click.echo(f"{host.name}: {reading.server}")
        for name, value in reading.figures.items():
            shape = ".1%" if name.endswith("_ratio") else ".3f" if name.endswith("_seconds") else ",.0f"
            click.echo(f"  {FIGURES[name]:<42}{value:>14{shape}}")


async def _read_all(servers: "list[Host]") -> "list[Reading]":
    import asyncio

    from warmline.upstreams.client import Provider
    from warmline_router.reporting.server_metrics import read

    provider = Provider()
    try:
        return await asyncio.gather(*(read(provider, host) for host in servers))
    finally:
        await provider.close()


COMMANDS = [pools]
