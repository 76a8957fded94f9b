"""Takes a grammar as the formats write it, and gives it as a worker takes it."""

import json
from collections.abc import Callable

from greenroom.frontend.formats.lark import convert_gbnf
from greenroom.frontend.json_schema.repair import cut_endless_references, repair, whole
from greenroom.frontend.json_schema.rewriting import Detail, Rewriter

MOST_GROWTH_BYTES = 256 << 10  # a request's limits are checked against the grammar as it was before


def finish(grammar: str, detail: Detail, fault_of: Callable[[str], str]) -> tuple[str, str]:
    """The grammar, and llguidance's fault with it, if any. `fault_of` compiles one."""
    document = json.loads(convert_gbnf(grammar))
    schemas = []
    for part in document["grammars"]:
        if "json_schema" in part:
            options = part["json_schema"].pop("x-guidance")
            rewriter = Rewriter(part["json_schema"], options["lenient"], detail)
            cut_endless_references(rewriter)
            schemas.append((part, rewriter, {"whitespace_pattern": options["whitespace_pattern"]}))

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
