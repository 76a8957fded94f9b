"""Finds what is wrong with a rewritten schema, and gives up on just that: a refusal, or one keyword less."""

import json
import re
from collections.abc import Iterator

from llguidance import LLMatcher

from greenroom.frontend.formats.schemas import COMBINATIONS, Schema
from greenroom.frontend.json_schema.keywords import type_names, without
from greenroom.frontend.json_schema.rewriting import DEFINITIONS, Node, Rewriter
from greenroom.runner.grammars import SCHEMA_LIMITS

# The first of these whose absence helps is blamed, so those that say least come first.
SUSPECTS = (
    "multipleOf", "format", "minProperties", "maxProperties", "minLength", "maxLength", "pattern", "minimum",
    "exclusiveMinimum", "maximum", "exclusiveMaximum", "minItems", "maxItems", "patternProperties", "oneOf", "const",
    "enum", "allOf", "anyOf", "required", "prefixItems", "items", "properties", "$ref",
)  # fmt: skip
# What llguidance's messages mean to a user.
REASONS = {
    "Unsatisfiable|is empty|No options": "leaves no value that fits",
    "regex parse error": "is not a regular expression that can be enforced",
    "oneOf constraints": "has alternatives that may overlap; use `anyOf`",
    "too many digits": "has too many digits as a binary fraction",
    "Failed to generate regex": "is too large",
    "min/maxProperties": "is supported only where all listed properties are required",
    "disjoint": "has patterns that may overlap",
}


def whole(rewriter: Rewriter) -> Schema:
    """As llguidance takes it."""
    definitions = {name.removeprefix(DEFINITIONS): node for name, node in rewriter.definitions.items()}
    return {"allOf": [rewriter.top], "$defs": definitions}


def cut_endless_references(rewriter: Rewriter) -> None:
    """llguidance compiles a definition that no finite value fits, and is stuck when a reply gets there."""
    endless = set(rewriter.definitions)
    while endless:
        ending = {name for name in endless if not _endless_reference(rewriter.definitions[name], endless)}
        endless -= ending
        if not ending:
            # Follow the references until they come round, so that the cut is in the loop and not on the way to it.
            name = min(endless)
            seen = set()
            while name not in seen:
                seen.add(name)
                node = _endless_reference(rewriter.definitions[name], endless)
                name = node["$ref"]
            rewriter.give_up("$ref", rewriter.place(node), "recurs without end, so no value fits")
            del node["$ref"]


def repair(rewriter: Rewriter) -> None:
    """For a schema that llguidance may have refused. Each step is taken only if those before have not sufficed."""
    if not _fault(whole(rewriter)):
        return
    _repair_each(rewriter, definitions={})
    while circular := re.search(r"circular references.*(#/\$defs/\d+)", _fault(whole(rewriter))):
        if not _unmerge(circular[1], rewriter):
            break
    if _fault(whole(rewriter)):
        _repair_each(rewriter, rewriter.definitions)


def _repair_each(rewriter: Rewriter, definitions: dict[str, Node]) -> None:
    """Any value fits a definition that is not given, so that a fault shows only where it is."""

    def fault_of(node: Node) -> str:
        reached: dict[str, Node] = {}
        tops = [node]
        for top in tops:  # grows on the way
            for reference in (part["$ref"] for part in all_nodes(top) if "$ref" in part):
                if (name := reference.removeprefix(DEFINITIONS)) not in reached:
                    reached[name] = definitions.get(reference, True)
                    tops.append(reached[name])
        return _fault({"allOf": [node], "$defs": reached})

    def mend(node: Node) -> None:
        if isinstance(node, bool) or not fault_of(node):
            return
        for part in _parts(node):
            mend(part)
        while (fault := fault_of(node)) and (suspects := [keyword for keyword in SUSPECTS if keyword in node]):
            faults = {keyword: fault_of(without(node, keyword)) for keyword in suspects}
            # With several faults, the absence of one keyword only brings the next to light.
            culprit = min(suspects, key=lambda keyword: (bool(faults[keyword]), faults[keyword] == fault))
            reason = next((words for sign, words in REASONS.items() if re.search(sign, fault)), "is too complex")
            rewriter.give_up(culprit, rewriter.place(node), reason)
            _replace(node, without(node, culprit))

    for top in (*reversed(rewriter.definitions.values()), rewriter.top):
        mend(top)


def _unmerge(reference: str, rewriter: Rewriter) -> bool:
    """llguidance cannot merge a definition with other rules from within that definition. Returns whether any was."""
    nodes = [node for top in rewriter.definitions.values() for node in all_nodes(top)]
    merges = [node for node in nodes if _is_merged(node) and reference in _merged_references(node)]
    for node in merges:
        keyword = next(key for key in COMBINATIONS if key in node and reference in _merged_references({key: node[key]}))
        rewriter.give_up(keyword, rewriter.place(node), "is recursive, so it cannot be merged with the rules beside it")
        _replace(node, {"$ref": reference} if keyword == "allOf" else {keyword: node[keyword]})
    return bool(merges)


def _fault(schema: Node) -> str:
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}), limits=SCHEMA_LIMITS)


def _replace(node: Schema, rules: Schema) -> None:
    node.clear()
    node.update(rules)


def _is_merged(node: Schema) -> bool:
    return len(node) > 1 or len(node.get("allOf", ())) > 1


def _merged_references(node: Node) -> Iterator[str]:
    """Those that stand for the same value as the node does."""
    if isinstance(node, dict):
        if "$ref" in node:
            yield node["$ref"]
        for keyword in ("allOf", "anyOf", "oneOf"):
            for part in node.get(keyword, ()):
                yield from _merged_references(part)


def _endless_reference(node: Node, endless: set[str]) -> Schema:
    """A part that refers to one of the `endless` definitions, if no value fits the node without such a part."""
    if isinstance(node, bool):
        return {}
    if node.get("$ref") in endless:
        return node
    properties = node.get("properties", {})
    others = node.get("additionalProperties", True)
    items = [*node.get("prefixItems", ()), node.get("items", True)]
    needed = {
        "object": [properties.get(name, others) for name in node.get("required", ())],
        "array": items[: node.get("minItems", 0)],
    }
    by_type: list[Node] = [{"allOf": needed[name]} if needed.get(name) else True for name in type_names(node)]
    for part in node.get("allOf", ()):
        if found := _endless_reference(part, endless):
            return found
    for alternatives in (by_type, node.get("anyOf"), node.get("oneOf")):
        each = [_endless_reference(part, endless) for part in alternatives or () if part is not False]
        if each and all(each):
            return each[0]
    return {}


def _parts(node: Schema) -> Iterator[Node]:
    for keyword in ("properties", "patternProperties"):
        yield from node.get(keyword, {}).values()
    for keyword in ("prefixItems", "allOf", "anyOf", "oneOf"):
        yield from node.get(keyword, ())
    yield from (node[keyword] for keyword in ("items", "additionalProperties") if keyword in node)


def all_nodes(node: Node) -> Iterator[Schema]:
    if isinstance(node, dict):
        yield node
        for part in _parts(node):
            yield from all_nodes(part)
