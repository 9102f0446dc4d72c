"""`warmline invalidate`."""

from typing import Any

import click

from warmline_cli.options import run_with_runtime, storage_options


@click.command()
@click.option("--version", help="Answers stored under this x-warmline-version.")
@click.option("--model", help="Answers of this model, as the requests spelled it.")
@click.option("--tag", help="Answers that carry this tag.")
@click.option("--tenant", help="Only this tenant's answers. Alone, it selects all of them.")
@click.option("--all", "everything", is_flag=True, help="Every answer.")
@storage_options
def invalidate(
    version: str | None,
    model: str | None,
    tag: str | None,
    tenant: str | None,
    everything: bool,
    **flags: Any,
) -> None:
    """Remove the stored answers that match every given option."""
    if not everything and {version, model, tag, tenant} == {None}:
        raise click.UsageError("give --version, --model, --tag, --tenant or --all")
    from warmline.v1.answers_pb2 import InvalidateRequest
    from warmline_answers.service import Answers

    chosen = InvalidateRequest(version=version, model=model, tag=tag, everything=True)
    removed = run_with_runtime(flags, lambda runtime: Answers(runtime).remove(chosen, tenant))
    click.echo(f"Removed {removed} stored answer{'' if removed == 1 else 's'}.")


COMMANDS = [invalidate]
