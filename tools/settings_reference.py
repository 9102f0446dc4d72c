"""Prints docs/settings.md, from the settings classes and the flags of `warmline serve`.

Descriptions are read from the source here, so that starting the gateway pays nothing for them.
"""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from warmline.settings import Settings
from warmline_cli.main import warmline

INTRODUCTION = """\
<!-- Written by `make settings`, from libs/warmline/settings/. -->
# Settings

A setting comes from a flag, then from a variable, then from `warmline.toml` in the working folder (or the
file that `--config` or `WARMLINE_CONFIG` names). A bad or misspelt one stops start-up. In the file, top-level
settings come before the first table. In a variable, a list or a table is JSON:
`WARMLINE_UPSTREAMS='[{"url": "https://relay.example.com"}]'`.
"""

FLAGS = {option.name: option for option in warmline.commands["serve"].params}
FLAGS["upstreams"] = FLAGS["upstream_urls"]


def sections(model: type[BaseModel], table: str, prefix: str | None, about: str = "") -> Iterator[str]:
    """`prefix` starts the table's variables. The entries of a list or a mapping have none."""
    meanings, rows = descriptions(model), []
    inner_sections: list[str] = []
    for name, field in model.model_fields.items():
        if model.__doc__ and f"`{name}`" in model.__doc__ and name not in model.__annotations__:
            continue  # Inherited, and described in another table.
        inner = next((kind for kind in kinds(field.annotation) if is_table(kind)), None)
        path, variable = f"{table}.{name}".lstrip("."), prefix and prefix + name.upper()
        container, meaning = get_origin(field.annotation), meanings.get(name, "")
        if inner and container not in (list, dict):
            inner_sections += sections(inner, path, variable and f"{variable}__", meaning)
            continue
        if not meaning:
            raise SystemExit(f"{model.__name__}.{name} needs a docstring on the line below it")
        if inner:
            inner_sections += sections(inner, f"[{path}]" if container is list else f"{path}.NAME", None)
        rows.append(
            {
                "Name": code(name),
                "Variable": code(variable),
                "Flag": "" if table else code(flag(name, field)),
                "Default": default(field),
                "Meaning": f"{meaning} {choices(field)}".strip(),
            }
        )
    heading = f"## `[{table}]`" if table else "## Top level"
    about = f"{about} {model.__doc__ or ''}".strip()
    yield "\n\n".join(filter(None, (heading, about, markdown_table(rows))))
    yield from inner_sections


def descriptions(model: type[BaseModel]) -> dict[str, str]:
    found = {}
    classes = (kind for kind in reversed(model.__mro__) if kind.__module__.startswith("warmline"))
    nodes = (ast.iter_child_nodes(ast.parse(inspect.getsource(kind)).body[0]) for kind in classes)
    for pair in pairwise(chain.from_iterable(nodes)):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found


def kinds(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from kinds(argument)


def is_table(kind: Any) -> bool:
    return not get_origin(kind) and isinstance(kind, type) and issubclass(kind, BaseModel)


def flag(name: str, field: FieldInfo) -> str:
    if (option := FLAGS.get(name)) is None:
        return ""
    return (option.secondary_opts if field.default is True else option.opts)[0]


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", (), [], {}) or isinstance(value, Path):  # A path differs between systems.
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return code(json.dumps(value, default=str).strip('"'))


def choices(field: FieldInfo) -> str:
    names = [
        name for kind in kinds(field.annotation) if get_origin(kind) is Literal for name in get_args(kind)
    ]
    return f"One of {', '.join(map(code, names))}." if names else ""


def code(text: str | None) -> str:
    return f"`{text}`" if text else ""


def markdown_table(rows: list[dict[str, str]]) -> str:
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    cells = [columns, *([row[name] for name in columns] for row in rows)]
    header, *body = (f"| {' | '.join(line)} |" for line in cells)
    return "\n".join((header, "|---" * len(columns) + "|", *body))


if __name__ == "__main__":
    print(INTRODUCTION, "\n\n".join(sections(Settings, "", "WARMLINE_")), sep="\n")
