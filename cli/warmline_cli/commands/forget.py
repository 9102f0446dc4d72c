"""`warmline forget`."""

from typing import TYPE_CHECKING, Any

import click

from warmline_cli.commands.keys import read_secret
from warmline_cli.options import run_with_runtime, storage_options

if TYPE_CHECKING:
    from warmline.runtime import Runtime


@click.command()
@click.option("--tenant", help="As stats shows it. Without this, the tenant's key is asked for.")
@click.option("--session", help="Only this session.")
@storage_options
def forget(tenant: str | None, session: str | None, **flags: Any) -> None:
    """Erase a tenant, or one of its sessions, from every service. Its keys keep working."""
    if "" in (tenant, session):  # An unset shell variable must not widen the erasure.
        raise click.UsageError("--tenant and --session must not be empty")
    key = "" if tenant else read_secret("The tenant's key")

    async def work(runtime: "Runtime") -> int:
        from warmline.auth import Caller
        from warmline.v1.common_pb2 import ForgetRequest
        from warmline_cli.serving.wiring import build_router

        caller = Caller(tenant or await runtime.gate.tenant_of(key))
        request = ForgetRequest(session=session or "")
        return (await build_router(runtime).forget(request, caller)).records

    click.echo(f"Records erased: {run_with_runtime(flags, work)}.")


COMMANDS = [forget]
