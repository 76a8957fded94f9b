"""Puts a config together from the command line, a file and the environment, which win in that order."""

import contextlib
import os
import re
from typing import Any

import msgspec

from greenroom.cli.flags import settings
from greenroom.config import ServerConfig, flag
from greenroom.errors import ConfigError

JsonKey = tuple[str, list[str], Any]  # a setting, the way into it, and a value
AS_JSON = {"True": "true", "False": "false", "None": "null"}


def take_json_keys(words: list[str]) -> tuple[list[str], list[JsonKey]]:
    """Takes out each `--flag.key value`, as a setting, the way into it and a value."""
    names = {name: one.name for one in settings() if one.takes_json for name in one.flags}
    rest, keys, remaining = [], [], iter(words)
    for word in remaining:
        (name, *way), equals, text = word.partition("=")[0].split("."), *word.partition("=")[1:]
        if name not in names or not way:
            rest.append(word)
            continue
        value: Any = text if equals else next(remaining, "")
        if not equals and (not value or value.startswith("--")):
            raise ConfigError(f"{word} needs a value")
        with contextlib.suppress(msgspec.DecodeError):
            value = msgspec.json.decode(AS_JSON.get(value, value))
        keys.append((names[name], way, value))
    return rest, keys


def read_config(given: dict[str, Any], keys: list[JsonKey], usage: str) -> ServerConfig:
    del given["ignored"]
    if (model := given.pop("positional_model")) and given.setdefault("model", model) != model:
        raise ConfigError(f"Name one model, not {model} and {given['model']}")
    filed = {}
    if path := given.pop("config"):
        from greenroom.cli.config_file import read_config_file

        filed = {name: entry for name, entry in read_config_file(path, ServerConfig).items() if name not in given}
    given |= {name: value for name, (value, _) in filed.items()}
    for name, way, value in keys:
        holder = given
        for step in (name, *way[:-1]):
            holder[step] = holder = dict(inner) if isinstance(inner := holder.get(step), dict) else {}
        holder[way[-1]] = value
    for name in ("api_key", "admin_key", "data_parallel_key"):
        if not given.get(name) and (key := secret(name)):
            given[name] = [key] if name == "api_key" else key
    if not given.get("model"):
        raise ConfigError(f"Name a model: {usage}")
    try:
        return ServerConfig.of(given)
    except ConfigError as error:
        places = [
            f"{place}: " for name, (_, place) in filed.items() if re.search(rf"{flag(name)}(?![\w-])", str(error))
        ]
        raise ConfigError("".join(places[:1]) + str(error)) from None


def secret(name: str) -> str | None:
    return os.environ.get(f"GREENROOM_{name.upper()}") or (name == "api_key" and os.environ.get("VLLM_API_KEY")) or None
