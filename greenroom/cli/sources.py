"""Puts a config together from the command line, a file and the environment, which win in that order."""

import contextlib
import itertools
import os
import re
from typing import Any

import msgspec

from greenroom.cli.flags import put_json_key, settings
from greenroom.cli.guards import GUARDS, KEYS, check_guards, check_key
from greenroom.config import ServerConfig, flag
from greenroom.errors import ConfigError, decode_json

JsonKey = tuple[str, list[str], Any]  # a setting, the way into it, and a value
AS_JSON = {"True": "true", "False": "false", "None": "null"}
KEY_VARIABLES = {  # the first that is set counts
    "api_key": ("GREENROOM_API_KEY", "VLLM_API_KEY"),
    "admin_key": ("GREENROOM_ADMIN_KEY",),
    "data_parallel_key": ("GREENROOM_DATA_PARALLEL_KEY",),
}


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
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            value = decode_json(AS_JSON.get(value, value))
        keys.append((names[name], way, value))
    return rest, keys


def read_config(given: dict[str, Any], keys: list[JsonKey], command: str) -> ServerConfig:
    del given["ignored"]
    if (model := given.pop("positional_model")) and given.setdefault("model", model) != model:
        raise ConfigError(f"Name one model, not {model} and {given['model']}")
    places = {}  # of the settings that are not from the command line
    if path := given.pop("config"):
        from greenroom.cli.config_file import read_config_file

        filed, lines = read_config_file(path, ServerConfig)
        places = {name: line for name, line in lines.items() if name not in given}
        given = filed | given
    elif path is not None:
        raise ConfigError("--config is blank; name a file, or remove it")
    for name, way, value in keys:
        put_json_key(given, [name, *way], value)
    serves = command == "serve"  # run-batch opens no port for clients
    for name in KEYS if serves else ["data_parallel_key"]:
        variable = next((one for one in KEY_VARIABLES[name] if one in os.environ), None)
        if variable and name not in given:
            key = os.environ[variable]
            check_key(name, key, variable)
            given[name] = [key] if name == "api_key" else key
            places[name] = variable
    if not given.get("model"):
        raise ConfigError(f"Name a model: greenroom {command} MODEL")
    if serves:
        _refuse_unread_variables(given)
    try:
        config = ServerConfig.of(given)
        if serves:
            check_guards(config)
    except ConfigError as error:
        raise ConfigError(_with_place(str(error), places)) from None
    return config


def client_key(name: str) -> str | None:
    """The key that a command sends to a running server."""
    keys = (os.environ.get(variable, "").strip() for variable in KEY_VARIABLES[name])
    return next(filter(None, keys), None)


def _refuse_unread_variables(given: dict[str, Any]) -> None:
    """A variable such as GREENROOM_SSL_CERTFILE looks as if it protected the server."""
    for name in GUARDS:
        for prefix, suffix in itertools.product(("GREENROOM", "VLLM"), ("", "S", "_FILE")):
            variable = f"{prefix}_{name.upper()}{suffix}"
            if variable in os.environ and name not in given:
                raise ConfigError(f"Greenroom does not read {variable}; give {flag(name)}, or unset it")


def _with_place(message: str, places: dict[str, str]) -> str:
    """Say where the first setting that the message names came from."""
    for word in re.findall(r"--([\w-]+)", message):
        if place := places.get(word.replace("-", "_")):
            return f"{place}: {message}"
    return message
