"""Turns the config's fields into flags."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from greenroom.config import SIZES, ServerConfig, Settings, flag

# vLLM needs these to do what Greenroom always does.
ALWAYS_ON = (
    "--disable-log-stats",
    "--disable-uvicorn-access-log",
    "--enable-auto-tool-choice",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
)


class Setting(NamedTuple):
    name: str
    flags: list[str]
    kind: inspect.Type
    default: Any
    description: str


def settings(kind_of_config: type[Settings] = ServerConfig) -> Iterator[Setting]:
    info = inspect.type_info(kind_of_config)
    assert isinstance(info, inspect.StructType)
    for field in info.fields:
        assert isinstance(field.type, inspect.Metadata)
        kind, alias = field.type.type, (field.type.extra or {})["alias"]
        if isinstance(kind, inspect.UnionType):
            kind = kind.types[0]
        flags = [flag(field.name), *([alias] if alias else [])]
        yield Setting(field.name, flags, kind, field.default, (field.type.extra_json_schema or {})["description"])


def add_settings(parser: argparse.ArgumentParser, kind_of_config: type[Settings]) -> None:
    for name, flags, kind, default, description in settings(kind_of_config):
        options: dict[str, Any] = {}
        match kind:
            case _ if name in SIZES:
                options["metavar"] = "SIZE"
            case inspect.BoolType():
                options["action"] = argparse.BooleanOptionalAction
            case inspect.LiteralType(values):
                options["choices"] = values
            case inspect.ListType(inspect.IntType() | inspect.FloatType()):
                options.update(type=numbers, metavar="N,N")
            case inspect.ListType() if name.startswith("allowed_"):
                options.update(type=partial(from_json, list[str]), metavar="JSON")
            case inspect.ListType():
                options.update(nargs="+", metavar="NAME")
            case inspect.DictType() | inspect.StructType():
                options.update(type=partial(from_json, dict[str, Any]), metavar="JSON")
            case inspect.IntType():
                options.update(type=int, metavar="N")
            case inspect.FloatType():
                options.update(type=float, metavar="SECONDS" if name.endswith("timeout") else "X")
            case _:
                options["metavar"] = "TEXT"
        shown = "" if default in (None, msgspec.NODEFAULT) else f" (default: {default})"
        parser.add_argument(*flags, dest=name, default=argparse.SUPPRESS, help=description + shown, **options)


def numbers(text: str) -> list[float]:
    return [int(word) if word.isdigit() else float(word) for word in text.split(",")]


def from_json(kind: Any, text: str) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(f"not a JSON {'list' if kind == list[str] else 'object'}: {error}") from None
