"""--config: a YAML file whose keys are long flags.

A value is read as its flag would read it, not as YAML guesses: `no` stays a name, and `1.10` a revision.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import inspect

from greenroom.cli.flags import ALWAYS_ON, Setting, settings, suggestion
from greenroom.config import Settings, flag
from greenroom.errors import ConfigError

SWITCHES = yaml.SafeLoader.bool_values


def read_config_file(path: str, kind: type[Settings]) -> dict[str, tuple[Any, str]]:
    """Each setting's value, and where it stands."""
    try:
        root = yaml.compose(
            re.sub(rb"\t[ \t]*(?=\r?$)", b"", Path(path).read_bytes(), flags=re.MULTILINE), yaml.SafeLoader
        )
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(
            f"{path}, line {error.problem_mark and error.problem_mark.line + 1}: {error.problem}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = 1 + Path(path).read_bytes()[: error.position].count(b"\n")
        raise ConfigError(f"{path}, line {line}: not plain UTF-8 text; save the file as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply") from None
    if root and not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path}, line {root.start_mark.line + 1}: expected lines such as `max-model-len: 8192`")
    known, given, seen = {flag(one.name): one for one in settings(kind)}, {}, set()
    for key, node in root.value if root else ():
        place, name = f"{path}, line {key.start_mark.line + 1}", flag(str(key.value).lstrip("-"))
        if name in seen:
            raise ConfigError(f"{place}: {name} is given twice")
        if name.startswith("--no-") and name.replace("no-", "", 1) in known:
            raise ConfigError(f"{place}: write `{name.removeprefix('--no-')}: false`")
        if name not in known and name not in ALWAYS_ON:
            raise ConfigError(f"{place}: Greenroom has no flag {name}{suggestion(name, known)}")
        seen.add(name)
        try:
            if name in known and not node.tag.endswith(":null"):
                given[known[name].name] = _value(node, known[name]), place
        except (ValueError, TypeError, yaml.YAMLError, argparse.ArgumentTypeError) as error:
            raise ConfigError(f"{place}: {name} is not valid: {error}") from None
    return given


def _value(node: yaml.Node, setting: Setting) -> Any:
    options = setting.options
    if isinstance(node, yaml.MappingNode):
        return _json(node)
    if isinstance(node, yaml.SequenceNode):
        items = [
            one.value if isinstance(one, yaml.ScalarNode) else msgspec.json.encode(_json(one)).decode()
            for one in node.value
        ]
        return options["type"](",".join(items)) if options.get("metavar") == "N,N" else items
    if isinstance(setting.kind, inspect.BoolType):
        if node.value.lower() not in SWITCHES:
            raise ValueError("it must be true or false")
        return SWITCHES[node.value.lower()]
    return [node.value] if "nargs" in options else options.get("type", str)(node.value)


def _json(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode) and len({str(key.value) for key, _ in node.value}) < len(node.value):
        raise ValueError("a key in it is given twice")
    return msgspec.to_builtins(yaml.SafeLoader("").construct_document(node), str_keys=True)
