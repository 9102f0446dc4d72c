"""`warmline refresh-daily`."""

from typing import TYPE_CHECKING, Any

import click

from warmline_cli.options import run_with_runtime, storage_options

if TYPE_CHECKING:
    from warmline.runtime import Runtime


@click.command("refresh-daily")
@click.option("--force", is_flag=True, help="Even if the sources and the date have not changed.")
@storage_options
def refresh_daily(force: bool, **flags: Any) -> None:
    """Rebuild the daily content (BP2) from its sources, once."""
    from warmline_summarizer.daily.file import FILE_NAME
    from warmline_summarizer.daily.refresher import Refresher
    from warmline_summarizer.daily.text import DailyText

    async def refresh(runtime: "Runtime") -> str:
        response = await Refresher(runtime, DailyText(runtime)).refresh(force=force)
        if not response.refreshed:
            return f"Not refreshed: {response.reason}."
        return f"Refreshed {runtime.settings.data_dir / FILE_NAME} ({len(response.text)} characters)."

    click.echo(run_with_runtime(flags, refresh))


COMMANDS = [refresh_daily]
