"""--config: a YAML file whose keys are long flags, in any form that vLLM reads.

A value is read as its flag would read it, not as YAML guesses: `no` stays a name, and `1.10` a revision.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import inspect

from greenroom.cli.flags import ALWAYS_ON, Setting, put_json_key, settings, suggestion
from greenroom.cli.guards import GUARDS, KEYS
from greenroom.config import SIZES, Settings, flag
from greenroom.errors import ConfigError

SWITCHES = yaml.SafeLoader.bool_values
STANDARD_TAGS = "tag:yaml.org,2002:"
MERGE_TAG = f"{STANDARD_TAGS}merge"
WORDS_FOR_UNSET = "", "None", "false", "False"  # as vLLM reads them, for a flag that takes a value


def read_config_file(path: str, kind: type[Settings]) -> tuple[dict[str, Any], dict[str, str]]:
    """Each setting's value, and where each stands."""
    known = {name: one for one in settings(kind) for name in one.flags if name.startswith("--")}
    switches = {name for name, one in known.items() if isinstance(one.kind, inspect.BoolType)}
    given = dict[str, Any]()
    places = dict[str, str]()
    seen = set[tuple[str, ...]]()
    for key, node in _entries(path):
        place = f"{path}, line {key.start_mark.line + 1}"
        word, *way = str(key.value).lstrip("-").split(".")
        name = flag(word)
        negated = name.startswith("--no-") and name.replace("no-", "", 1) in switches
        if negated:
            name = name.replace("no-", "", 1)
        if name in ALWAYS_ON:
            continue
        if name not in known or (way and not known[name].takes_json):
            raise ConfigError(f"{place}: Greenroom has no flag {'.'.join([name, *way])}{suggestion(name, known)}")
        setting = known[name]
        if (setting.name, *way) in seen:
            raise ConfigError(f"{place}: {name} is given twice")
        seen.add((setting.name, *way))
        if not way and _is_unset(node, setting):
            if setting.name in GUARDS:
                raise ConfigError(f"{place}: {name} has no value; give it one, or remove the line")
            continue
        try:
            value = _json(node) if way else _value(node, setting)
        except (ValueError, TypeError, yaml.YAMLError, argparse.ArgumentTypeError) as error:
            raise ConfigError(f"{place}: {name} is not valid: {error}") from None
        if negated and value is False:  # `no-numa-bind: false` asks for nothing
            continue
        if isinstance(value, dict) and not way:  # it may follow single keys of the same setting
            value = value | given.get(setting.name, {})
        put_json_key(given, [setting.name, *way], False if negated and value is True else value)
        places[setting.name] = place
    return given, places


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    """The file's keys and values, with those that `<<` merges in."""
    root = _compose(path)
    if root is None or root.tag.endswith(":null"):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path}, line {root.start_mark.line + 1}: expected lines such as `max-model-len: 8192`")
    own = [(key, node) for key, node in root.value if key.tag != MERGE_TAG]
    try:
        yaml.SafeLoader("").flatten_mapping(root)
    except yaml.MarkedYAMLError as error:
        raise _refusal(path, error) from None
    overridden = {str(key.value) for key, _ in own}
    merged = {str(key.value): (key, node) for key, node in root.value if str(key.value) not in overridden}
    return [*merged.values(), *own]


def _compose(path: str) -> yaml.Node | None:
    try:
        return yaml.compose(
            re.sub(rb"\t[ \t]*(?=\r?$)", b"", Path(path).read_bytes(), flags=re.MULTILINE), yaml.SafeLoader
        )
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        raise _refusal(path, error) from None
    except yaml.reader.ReaderError as error:
        line = 1 + Path(path).read_bytes()[: error.position].count(b"\n")
        raise ConfigError(f"{path}, line {line}: not plain UTF-8 text; save the file as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply") from None


def _refusal(path: str, error: yaml.MarkedYAMLError) -> ConfigError:
    return ConfigError(f"{path}, line {error.problem_mark and error.problem_mark.line + 1}: {error.problem}")


def _is_unset(node: yaml.Node, setting: Setting) -> bool:
    if isinstance(node, yaml.SequenceNode):
        return not node.value and setting.name not in GUARDS  # a guard's empty list has a check of its own
    if node.tag.endswith(":null"):
        return True
    return not isinstance(setting.kind, inspect.BoolType) and node.value in WORDS_FOR_UNSET


def _value(node: yaml.Node, setting: Setting) -> Any:
    options = setting.options
    parts = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if setting.name in KEYS and not all(isinstance(part, yaml.ScalarNode) for part in parts):
        raise ValueError("a key must be plain text")  # YAML's own errors would quote it
    if not all(part.tag.startswith(STANDARD_TAGS) for part in (node, *parts)):
        raise ValueError("a tag such as !ENV is not looked up; write the value itself, in quotes if it starts with !")
    if isinstance(node, yaml.MappingNode):
        return _json(node)
    if isinstance(node, yaml.SequenceNode):
        if any(one.tag.endswith(":null") for one in node.value):
            raise ValueError("an item in it has no value")
        items = [
            one.value if isinstance(one, yaml.ScalarNode) else msgspec.json.encode(_json(one)).decode()
            for one in node.value
        ]
        return options["type"](",".join(items)) if options.get("metavar") == "N,N" else items
    if isinstance(setting.kind, inspect.BoolType):
        if node.value.lower() not in SWITCHES:
            raise ValueError("it must be true or false")
        return SWITCHES[node.value.lower()]
    if setting.name in SIZES:
        return node.value.replace("_", "")  # YAML groups digits so
    return [node.value] if "nargs" in options else options.get("type", str)(node.value)


def _json(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode) and len({str(key.value) for key, _ in node.value}) < len(node.value):
        raise ValueError("a key in it is given twice")
    return msgspec.to_builtins(yaml.SafeLoader("").construct_document(node), str_keys=True)
