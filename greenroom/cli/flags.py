"""Turns the config's fields into flags."""

import argparse
import difflib
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from greenroom.config import SIZES, EngineConfig, ServerConfig, Settings, flag
from greenroom.errors import decode_json

# vLLM needs these to do what Greenroom always does.
ALWAYS_ON = (
    "--disable-custom-all-reduce",
    "--disable-log-stats",
    "--disable-uvicorn-access-log",
    "--enable-auto-tool-choice",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
)
SECTIONS = {  # by their first setting
    "revision": "The model",
    "kernels": "Computing and sampling",
    "data_parallel_size": "Ranks and devices",
    "data_parallel_backend": "Several nodes",
    "kv_cache_memory_bytes": "The KV cache",
    "enable_chunked_prefill": "Scheduling and speculation",
    "enable_lora": "LoRA adapters",
    "max_restarts": "Failures and logs",
    "host": "The HTTP server",
    "data_parallel_hybrid_lb": "Behind a load balancer",
    "api_key": "Access",
}


class Setting(NamedTuple):
    name: str
    flags: list[str]
    kind: inspect.Type
    default: Any
    description: str
    section: str

    @property
    def takes_json(self) -> bool:
        return isinstance(self.kind, inspect.DictType | inspect.StructType)

    @property
    def options(self) -> dict[str, Any]:
        """For argparse."""
        match self.kind:
            case _ if self.name in SIZES:
                return {"metavar": "SIZE"}
            case _ if self.takes_json:
                return {"type": partial(from_json, dict[str, Any]), "metavar": "JSON"}
            case inspect.BoolType():
                return {"action": argparse.BooleanOptionalAction}
            case inspect.LiteralType(values):
                return {"choices": values}
            case inspect.ListType(inspect.IntType() | inspect.FloatType()):
                return {"type": numbers, "metavar": "N,N"}
            case inspect.ListType() if self.name.startswith("allowed_"):
                return {"type": partial(from_json, list[str]), "metavar": "JSON"}
            case inspect.ListType():
                return {"nargs": "+", "metavar": "NAME"}
            case inspect.IntType():
                return {"type": int, "metavar": "N"}
            case inspect.FloatType():
                return {"type": float, "metavar": "SECONDS" if self.name.endswith("timeout") else "X"}
        return {"metavar": "TEXT"}


def settings(kind_of_config: type[Settings] = ServerConfig) -> Iterator[Setting]:
    info, section = inspect.type_info(kind_of_config), ""
    assert isinstance(info, inspect.StructType)
    for field in info.fields:
        assert isinstance(field.type, inspect.Metadata)
        kind, alias = field.type.type, (field.type.extra or {})["alias"]
        if isinstance(kind, inspect.UnionType):
            kind = kind.types[0]
        section = SECTIONS.get(field.name, section) if issubclass(kind_of_config, EngineConfig) else ""
        flags, description = (
            [flag(field.name), *([alias] if alias else [])],
            (field.type.extra_json_schema or {})["description"],
        )
        yield Setting(field.name, flags, kind, field.default, description, section)


def add_settings(parser: argparse.ArgumentParser, kind_of_config: type[Settings]) -> None:
    for section, members in itertools.groupby(settings(kind_of_config), lambda setting: setting.section):
        group = parser.add_argument_group(section) if section else parser
        for one in members:
            shown = "" if one.default in (None, False, msgspec.NODEFAULT) else f" (default: {one.default})"
            group.add_argument(
                *one.flags, dest=one.name, default=argparse.SUPPRESS, help=one.description + shown, **one.options
            )


def numbers(text: str) -> list[float]:
    return [int(word) if word.isdigit() else float(word) for word in text.split(",")]


def from_json(kind: Any, text: str) -> Any:
    try:
        return decode_json(text, kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"not a JSON {'list' if kind == list[str] else 'object'}: {error}") from None


def put_json_key(given: dict[str, Any], way: list[str], value: Any) -> None:
    """Set one key inside a JSON setting. `way` starts with the setting's name."""
    holder = given
    for step in way[:-1]:
        inner = holder.get(step)
        holder[step] = dict(inner) if isinstance(inner, dict) else {}
        holder = holder[step]
    holder[way[-1]] = value


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.8)
    return f" (did you mean {close[0]}?)" if close else ""
