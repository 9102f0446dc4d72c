"""`warmline demo`."""

import click


@click.command()
@click.option("--serve", is_flag=True, help="Stay running, with days of made-up traffic on /cache-stats.")
@click.option("--http-port", type=click.IntRange(0, 65535), default=0, help="[default: a free one]")
def demo(serve: bool, http_port: int) -> None:
    """Watch a long chat hit the cache of a simulated provider. Needs no key."""
    import asyncio

    from warmline_cli.demo import run

    asyncio.run(run(keep_serving=serve, http_port=http_port))


COMMANDS = [demo]
