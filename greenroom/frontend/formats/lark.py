"""Writes grammars in llguidance's Lark syntax. What users supply is escaped, or is a grammar of its own."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from greenroom.errors import RequestError
from greenroom.frontend.formats.descriptions import Structure
from greenroom.frontend.formats.schemas import PLACE_KEYWORD, Schema, labelled, moved, pointers_in

# Room for indented JSON, but not for a model to write whitespace until its tokens run out.
JSON_SPACE = r" |\n[ \t]{0,12}"
GBNF_ROOT = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)
MOST_SCHEMA_BYTES = 16 << 20  # a schema may be needed once for each of its parameters
MOST_LENIENT_BYTES = 4 << 20  # past this, a parameter's references are left out instead
MOST_LENIENT_PARAMETERS = 2000  # of all tools together, in formats that need a rule for each
TOOL_PLACE = "#/$defs/tool"


class Lark:
    """Each method gives an expression for use in later rules."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._subgrammars: dict[str, str] = {}
        self._schema_bytes = 0
        self._parameter_count = 0
        self._pointers: dict[int, dict[int, str]] = {}  # by the `id()` of a tool's schema
        self._handwritten = False

    def rule(self, body: str, lazy: bool = False) -> str:
        """A lazy rule ends at its first match, even if other text could go on."""
        return self._names.setdefault(("[lazy]" * lazy, body), f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(("", f"({body})"), f"T{len(self._names)}")

    def json(self, schema: Schema, lenient: bool = False) -> str:
        """The vetting rewrites the schema for llguidance. If lenient, it leaves out what cannot be enforced."""
        options = {"whitespace_pattern": JSON_SPACE, "lenient": lenient}
        return self._subgrammar("json_schema", schema | {"x-guidance": options})

    def json_part(self, part: Any, root: Schema, lenient: bool) -> str:
        """JSON that fits `part`, whose references point into `root`."""
        if not lenient and isinstance(part, dict) and part and PLACE_KEYWORD in root:
            if id(root) not in self._pointers:
                self._pointers[id(root)] = pointers_in(root)
            part = labelled(part, root[PLACE_KEYWORD][0], self._pointers[id(root)].get(id(part), "#"))
        whole: Schema = {"allOf": [part]}
        if '"$ref"' not in json.dumps(part):
            return self.json(whole, lenient)
        if lenient and self._schema_bytes > MOST_LENIENT_BYTES:
            return self.json({}, lenient)
        return self.json(moved(whole, TOOL_PLACE) | {"$defs": {"tool": moved(root, TOOL_PLACE)}}, lenient)

    def affords(self, parameter_count: int) -> bool:
        """Whether a lenient tool may have a rule for each parameter. The vetting can loosen schemas, but not rules."""
        if self._parameter_count + parameter_count > MOST_LENIENT_PARAMETERS:
            return False
        self._parameter_count += parameter_count
        return True

    def structure(self, structure: Structure) -> str:
        match structure:
            case "json", dict(schema), lenient:
                return self.json(schema, lenient)
            case "regex", str(pattern), _:
                if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
                    raise RequestError("The regex ends in a backslash that escapes nothing")
                return self.terminal(f"/{regex_to_lark(pattern)}/" if pattern else '""')
            case "choice", list(choices), _ if choices and all(isinstance(choice, str) for choice in choices):
                return self.terminal(either(map(literal, choices)))
            case "grammar", str(text), _:
                self._handwritten = True
                return self._subgrammar("gbnf" if GBNF_ROOT.search(text) else "lark_grammar", text)
        wanted = {"json": "a JSON schema object", "choice": "a list of one or more strings"}
        raise RequestError(f"`{structure.kind}` must be {wanted.get(structure.kind, 'a string')}")

    def text(self, start: str) -> str:
        rules = [f"start: {start}", *(f"{name}{options}: {body}" for (options, body), name in self._names.items())]
        grammars = [json.dumps({"lark_grammar": "\n".join(rules)})]
        grammars += [f'{{"name": "{name}", {fields}}}' for fields, name in self._subgrammars.items()]
        return f'{{"grammars": [{", ".join(grammars)}], "handwritten": {json.dumps(self._handwritten)}}}'

    def _subgrammar(self, kind: str, source: Any) -> str:
        fields = f'"{kind}": {json.dumps(source, allow_nan=False)}'
        self._schema_bytes += len(fields)
        if self._schema_bytes > MOST_SCHEMA_BYTES:
            raise RequestError(f"The grammar would be larger than {MOST_SCHEMA_BYTES >> 20} MiB")
        return "@" + self._subgrammars.setdefault(fields, f"g{len(self._subgrammars)}")


def literal(text: str) -> str:
    return json.dumps(text)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def structure_grammar(structure: Structure) -> str:
    """A grammar for output that is the structure and nothing else."""
    lark = Lark()
    with refusing_bad_input():
        return lark.text(lark.structure(structure))


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except RecursionError:
        raise RequestError("The schema is nested too deeply") from None
    except ValueError as error:  # a number or a character that JSON or UTF-8 does not have
        raise RequestError(f"Cannot make a grammar: {error}") from None


def convert_gbnf(grammar: str) -> str:
    """The last step for a grammar that has GBNF in it. It can take very long, so it is left to the vetting."""

    def spelled(escape: re.Match[str]) -> str:  # the converter garbles these
        code = int(escape[1], 16) if escape[1] else None
        return escape[0] if code is None else chr(code) if code > 127 else f"\\x{code:02x}"

    if '"gbnf": ' not in grammar:
        return grammar
    whole = json.loads(grammar)
    try:
        for part in (part for part in whole["grammars"] if "gbnf" in part):
            part["lark_grammar"] = gbnf_to_lark(re.sub(r"\\u([0-9a-fA-F]{4})|\\.", spelled, part.pop("gbnf")))
    except Exception as error:  # the converter has no type for its errors
        raise RequestError(f"Invalid GBNF grammar: {error}") from None
    return json.dumps(whole)
