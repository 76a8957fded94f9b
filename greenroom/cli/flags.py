"""Turns the config's fields into flags."""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from greenroom.config import SIZES, ServerConfig, flag

# vLLM needs these to do what Greenroom always does.
ALWAYS_ON = (
    "--disable-log-stats",
    "--disable-uvicorn-access-log",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
)


class Setting(NamedTuple):
    name: str
    flags: list[str]
    kind: inspect.Type
    default: Any
    description: str


def settings() -> Iterator[Setting]:
    info = inspect.type_info(ServerConfig)
    assert isinstance(info, inspect.StructType)
    for field in info.fields:
        assert isinstance(field.type, inspect.Metadata)
        kind, alias = field.type.type, (field.type.extra or {})["alias"]
        if isinstance(kind, inspect.UnionType):
            kind = kind.types[0]
        flags = [flag(field.name), *([alias] if alias else [])]
        yield Setting(field.name, flags, kind, field.default, (field.type.extra_json_schema or {})["description"])


def add_settings(parser: argparse.ArgumentParser) -> None:
    for name, flags, kind, default, description in settings():
        options: dict[str, Any] = {}
        match kind:
            case _ if name in SIZES:
                options["metavar"] = "SIZE"
            case inspect.BoolType():
                options["action"] = argparse.BooleanOptionalAction
            case inspect.LiteralType(values):
                options["choices"] = values
            case inspect.ListType():
                options.update(nargs="+", metavar="NAME")
            case inspect.DictType():
                options.update(type=json_object, metavar="JSON")
            case inspect.IntType():
                options.update(type=int, metavar="N")
            case inspect.FloatType():
                options.update(type=float, metavar="SECONDS")
            case _:
                options["metavar"] = "TEXT"
        shown = "" if default in (None, msgspec.NODEFAULT) else f" (default: {default})"
        parser.add_argument(*flags, dest=name, default=argparse.SUPPRESS, help=description + shown, **options)
    for name in ALWAYS_ON:
        parser.add_argument(name, action="store_true", dest="ignored", help=argparse.SUPPRESS)


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(f"not a JSON object: {error}") from None
