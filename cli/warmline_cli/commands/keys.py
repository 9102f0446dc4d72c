"""`warmline keys`. Secrets are read from a prompt or standard input, since arguments show in `ps`."""

import re
import secrets
import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click

from warmline_cli.options import run_with_runtime, storage_options

if TYPE_CHECKING:
    from warmline.runtime import Runtime

_SHORTEST_MASTER_KEY = 32


def read_secret(prompt: str) -> str:
    line = click.prompt(prompt, hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline()
    if not (secret := str(line).removeprefix("\ufeff").strip()):
        raise click.UsageError(f"{prompt}: a line on standard input is required")
    return secret


def _tenant_name(_context: click.Context, _parameter: click.Parameter, name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"[\w.@+-]{1,64}", name, re.ASCII):
        raise click.BadParameter("use up to 64 ASCII letters, digits and the signs . @ + - _")
    return name


@click.group()
def keys() -> None:
    """Manage gateway keys, tenants and the master key."""


@keys.command()
@click.argument("tenant", required=False, callback=_tenant_name)
@storage_options
def create(tenant: str | None, **flags: Any) -> None:
    """Print a new gateway key for TENANT, or for a new tenant. Only its hash is stored."""
    name = tenant or f"tenant-{secrets.token_hex(4)}"
    click.echo(run_with_runtime(flags, lambda runtime: runtime.gate.create_key(name)))
    click.echo(f"That is a key for the tenant {name}. It cannot be shown again.", err=True)


@keys.command("list")
@storage_options
def list_keys(**flags: Any) -> None:
    """List gateway keys by their ids."""
    rows = run_with_runtime(flags, lambda runtime: runtime.gate.list_keys())
    for row in rows:
        created = datetime.fromtimestamp(row.created_at, UTC)
        click.echo(
            f"{row.key_id}  {created:%Y-%m-%d}  {'revoked' if row.revoked_at else 'active '}  {row.tenant}"
        )
    if not rows:
        click.echo("There are no gateway keys.", err=True)


@keys.command()
@click.argument("key_id")
@storage_options
def revoke(key_id: str, **flags: Any) -> None:
    """Revoke the key that `keys list` shows as KEY_ID. Running gateways refuse it within two seconds."""
    run_with_runtime(flags, lambda runtime: runtime.gate.revoke_key(key_id.strip().lower()))
    click.echo("Revoked.")


@keys.command()
@click.option("--tenant", callback=_tenant_name, help="The tenant, if its old key is no longer at hand.")
@storage_options
def move(tenant: str | None, **flags: Any) -> None:
    """Move a tenant, with all its data, to a new provider key. Reads the old key, then the new one."""
    old_key = "" if tenant else read_secret("Old provider key")
    new_key = read_secret("New provider key")

    async def work(runtime: "Runtime") -> str:
        from warmline.auth import GATEWAY_KEY_PREFIX

        if new_key.startswith(GATEWAY_KEY_PREFIX):
            raise click.UsageError("that is a gateway key; make another with `warmline keys create TENANT`")
        name = tenant or await runtime.gate.tenant_of(old_key)
        await runtime.gate.move_tenant(name, new_key)
        return name

    click.echo(f"The new key now stands for the tenant {run_with_runtime(flags, work)}.")


@keys.command("rotate-master")
@click.option("--finish", is_flag=True, help="Retire every master key but the one that is configured.")
@storage_options
def rotate_master(finish: bool, **flags: Any) -> None:
    """Replace the master key.

    A generated key file is replaced at once. A key from the settings takes two runs: this one reads the new
    key and makes both work; run it with --finish once every service has the new one.
    """

    async def work(runtime: "Runtime") -> str:
        from warmline.storage import vault
        from warmline.storage.database import MASTER_KEY_FILE

        settings, database = runtime.settings, runtime.database
        if finish:
            retired = await vault.retire_other_masters(database, vault.master_key(settings))
            return f"Older master keys retired: {retired}."
        if settings.master_key is None:
            await vault.rotate_master_file(database, runtime.vault, settings.data_dir)
            return f"Replaced {settings.data_dir / MASTER_KEY_FILE}."
        if len(master := read_secret("New master key")) < _SHORTEST_MASTER_KEY:
            raise click.UsageError(f"a master key has at least {_SHORTEST_MASTER_KEY} characters")
        await vault.accept_master(database, runtime.vault, master)
        return "Both keys work now. Give every service the new one, then run this again with --finish."

    click.echo(run_with_runtime(flags, work))


COMMANDS = [keys]
