"""The short names of enum values, as JSON, CSV, metrics and addresses spell them."""

from functools import cache

from google.protobuf.descriptor import EnumDescriptor

_UNSPECIFIED = {"Layer": "prompt", "Purpose": "request"}


@cache
def short_names(enum: EnumDescriptor) -> dict[int, str]:
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    names = {value.number: value.name.removeprefix(prefix).lower() for value in enum.values}
    return names | {0: _UNSPECIFIED.get(enum.name, "")}


def short_name(enum: EnumDescriptor, number: int) -> str:
    return short_names(enum).get(number, "unknown")
