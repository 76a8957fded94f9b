"""Takes a grammar as the formats write it, and gives it as a worker takes it."""

import json
import re
from collections.abc import Callable

from greenroom.frontend.formats.lark import convert_gbnf
from greenroom.frontend.formats.schemas import Schema
from greenroom.frontend.json_schema.repair import all_nodes, cut_endless_references, repair, whole
from greenroom.frontend.json_schema.rewriting import Detail, Rewriter

MOST_GROWTH_BYTES = 256 << 10  # a request's limits are checked against the grammar as it was before
SHORT_ESCAPES = 'bfnrt"\\'
CONTROL_CHARACTER = re.compile(r"\\(u00|x)[01]")  # as JSON or a pattern spells one


def finish(grammar: str, detail: Detail, fault_of: Callable[[str], str]) -> tuple[str, str]:
    """The grammar, and llguidance's fault with it, if any. `fault_of` compiles one."""
    document = json.loads(convert_gbnf(grammar))
    schemas = []
    for part in document["grammars"]:
        if "json_schema" in part:
            options = part["json_schema"].pop("x-guidance")
            rewriter = Rewriter(part["json_schema"], options["lenient"], detail)
            cut_endless_references(rewriter)
            if not options.pop("lenient") and _escapes_evade_rules(rewriter):
                options["json_allowed_escapes"] = SHORT_ESCAPES
            schemas.append((part, rewriter, options))

    def attempt() -> tuple[str, str]:
        for part, rewriter, options in schemas:
            part["json_schema"] = whole(rewriter) | {"x-guidance": options}
        text = json.dumps(document)
        if schemas and len(text) > 2 * len(grammar) + MOST_GROWTH_BYTES:
            return text, "it is too large once its rules are written out"
        return text, fault_of(text)

    text, fault = attempt()
    if not (fault and schemas):
        return text, fault
    for _, rewriter, _ in schemas:
        repair(rewriter)
    return attempt()


def _escapes_evade_rules(rewriter: Rewriter) -> bool:
    """llguidance takes a name with a \\u escape for an additional property, whatever rules the name itself has.

    A model may well write such an escape in a name of its own choice, or in one that is not ASCII. Ruling them out
    rules out control characters in strings too, so a schema that speaks of those keeps them.
    """
    nodes = all_nodes({"allOf": [rewriter.top, *rewriter.definitions.values()]})
    open_objects = (node for node in nodes if node.get("additionalProperties") is not False)
    if not any(map(_invites_escapes, open_objects)):
        return False
    return not CONTROL_CHARACTER.search(json.dumps(whole(rewriter), ensure_ascii=False))


def _invites_escapes(node: Schema) -> bool:
    return "patternProperties" in node or not all(name.isascii() for name in node.get("properties", ()))
