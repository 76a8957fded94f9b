"""Says, with keywords that llguidance has, what those say that it lacks. A keyword with no equivalent stays."""

import itertools
import json
import re
from fractions import Fraction
from typing import Any

from greenroom.frontend.formats.schemas import Schema, is_never, listed_values
from greenroom.frontend.json_schema import unions
from greenroom.frontend.json_schema.keywords import DEPENDENCIES, FORMS, type_names
from greenroom.frontend.json_schema.places import References

# Any other format only annotates, as the specification has it.
ENFORCED_FORMATS = "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"
UUID = "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-%s[0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"
FORMAT_PATTERNS = {f"uuid{version}": UUID % version for version in range(1, 9)}  # as pydantic names them
KEY_PATTERNS = {"uuid": UUID % "[1-8]", "date": r"^\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])$"} | FORMAT_PATTERNS
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
LISTED_NAMES = re.compile(r"\^(?:([\w-]+)|\((?:\?:)?([\w|-]+)\))\$")  # such as ^a$ and ^(a|b)$
ANY_NAME = re.compile(r"\^?(\(?(\.|\[\\s\\S\])[*+]\)?\$?)?")  # such as .* and ^(.+)$
IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "contains", *DEPENDENCIES}
UNREACHABLE_SIZE = 2**31 - 1  # no reply is so long
MOST_SET_MEMBERS = 5  # each ordered selection of them is listed
MOST_SET_CHARACTERS = 200
MOST_DEPENDENCIES = 4  # each doubles the grammar


def restate(rules: Schema, references: References) -> None:
    """Changes `rules`, a schema's well-formed keywords, but none of its parts."""
    _tuples(rules)
    _unevaluated(rules)
    _formats(rules)
    _negation(rules)
    _dependencies(rules)
    if "propertyNames" in rules:
        _property_names(rules, references)
    _listed_patterns(rules)
    if any(map(ANY_NAME.fullmatch, rules.get("patternProperties", ()))):
        # Hardly any other name is left, and llguidance would let one run on until it has a line break or an escape.
        rules["additionalProperties"] = False
    if "multipleOf" in rules and "number" not in type_names(rules):
        # Given a fraction, llguidance may not see that no integer in the range fits, until a reply is stuck there.
        rules["multipleOf"] = Fraction(str(rules["multipleOf"])).numerator
    if "uniqueItems" in rules:
        _unique_items(rules, references.resolved(rules.get("items")))
    for keyword in ("maxLength", "maxItems", "maxProperties"):
        if rules.get(keyword, 0) >= UNREACHABLE_SIZE:
            del rules[keyword]
    if "if" not in rules or not rules.keys() & {"then", "else"}:
        for keyword in ("if", "then", "else"):
            rules.pop(keyword, None)


def _tuples(rules: Schema) -> None:
    """As drafts before 2020 write them."""
    rest = rules.pop("additionalItems", None)
    if isinstance(rules.get("items"), list):
        rules["prefixItems"] = rules.pop("items")
        if rest is not None:
            rules["items"] = rest


def _unevaluated(rules: Schema) -> None:
    for keyword, plain in ("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items"):
        if keyword in rules and (plain in rules or rules[keyword] in (True, {})):
            del rules[keyword]
        elif keyword in rules and not rules.keys() & IN_PLACE:
            rules[plain] = rules.pop(keyword)


def _formats(rules: Schema) -> None:
    name = rules.get("format")
    if name == "duration" and rules.get("pattern") == ZOD_DURATION:
        del rules["pattern"]  # all that the format admits matches it
    if name == "time" and "pattern" in rules:
        del rules["format"]  # it needs a time zone, which zod's pattern rules out
    if name in FORMAT_PATTERNS:
        rules.setdefault("pattern", FORMAT_PATTERNS[name])
    if name not in ENFORCED_FORMATS:
        rules.pop("format", None)


def _negation(rules: Schema) -> None:
    if is_never(rules):
        _add_rule(rules, False)
    elif isinstance(rules.get("not"), dict):
        match list(_rules_in(rules["not"]).items()):
            case []:
                _add_rule(rules, False)
            case [("type", "null" | "boolean" | "string" | "array" | "object" as name)]:
                _add_rule(rules, {"anyOf": [{"type": other} for other in type_names(rules) if other != name]})
            case [("required", [str(name)])]:
                _add_rule(rules, {"type": "object", "properties": {name: False}})
            case _:
                return
    rules.pop("not", None)


def _dependencies(rules: Schema) -> None:
    if sum(len(rules.get(keyword, ())) for keyword in DEPENDENCIES) > MOST_DEPENDENCIES:
        return
    for keyword in DEPENDENCIES:
        for name, needed in rules.pop(keyword, {}).items():
            absent = {"properties": {name: False}}
            _add_rule(rules, {"anyOf": [absent, {"required": needed} if isinstance(needed, list) else needed]})


def _property_names(rules: Schema, references: References) -> None:
    """zod and pydantic write this for each record and dict."""
    names = _rules_for_names(references.resolved(rules["propertyNames"]), references)
    if names is None:
        return
    if not names:
        del rules["propertyNames"]
        return
    if "patternProperties" in rules:
        return
    listed = rules.get("properties", {})
    others = rules.get("additionalProperties", True)
    if names.keys() <= {"enum", "const"}:
        keys = [key for key in listed_values(names) or () if isinstance(key, str)]
        rules["properties"] = {key: listed.get(key, others) for key in keys}
    elif pattern := _key_pattern(names):
        if listed:  # they would be held to `others` too
            if others is False and all(_matches(pattern, key) for key in listed):
                del rules["propertyNames"]
            return
        rules["patternProperties"] = {pattern: others}
    else:
        return
    rules["additionalProperties"] = False
    del rules["propertyNames"]


def _rules_for_names(schema: Any, references: References) -> Schema | None:
    """With no type or format, and with a union of constants as one `enum`. None if they cannot be put so."""
    if not isinstance(schema, dict):
        return {} if schema is True else None
    rules = _rules_in(schema)
    if rules.pop("type", "string") != "string" or not all(FORMS[key][0](value) for key, value in rules.items()):
        return None
    if rules.keys() == {"anyOf"}:
        return _union_of_names(rules, references)
    name = rules.pop("format", None)
    if name in KEY_PATTERNS:
        rules.setdefault("pattern", KEY_PATTERNS[name])
    return None if name in ENFORCED_FORMATS and "pattern" not in rules else rules


def _union_of_names(union: Schema, references: References) -> Schema | None:
    names = []
    for leaf in unions.leaves(union, references) or [{}]:
        values = listed_values(leaf)
        if values is None or leaf.get("type", "string") != "string" or len(_rules_in(leaf).keys() - {"type"}) > 1:
            return None
        names += values
    return {"enum": names}


def _listed_patterns(rules: Schema) -> None:
    """If `properties` has each name that a pattern matches, llguidance admits a comma that no name can follow."""
    for pattern, part in rules.get("patternProperties", {}).items():
        listed = rules.get("properties", {})
        if (match := LISTED_NAMES.fullmatch(pattern)) and (names := {*(match[1] or match[2]).split("|")}) <= {*listed}:
            rules["properties"] = listed | {name: {"allOf": [listed[name], part]} for name in names}
            rules["patternProperties"] = {key: one for key, one in rules["patternProperties"].items() if key != pattern}


def _key_pattern(names: Schema) -> str | None:
    if names.keys() == {"pattern"}:
        return names["pattern"]
    if not names.keys() <= {"minLength", "maxLength"}:
        return None
    most = int(names["maxLength"]) if "maxLength" in names else ""
    return rf"^[\s\S]{{{int(names.get('minLength', 0))},{most}}}$"


def _matches(pattern: str, text: str) -> bool:
    try:
        return bool(re.search(pattern, text))
    except re.error:
        return False


def _unique_items(rules: Schema, items: Any) -> None:
    if not rules["uniqueItems"] or rules.get("maxItems", 2) < 2 or "array" not in type_names(rules):
        del rules["uniqueItems"]
        return
    members = listed_values(items) if isinstance(items, dict) else None
    if members is None or len(members) > MOST_SET_MEMBERS or rules.get("type") != "array" or "prefixItems" in rules:
        return
    if len(json.dumps(members)) > MOST_SET_CHARACTERS:
        return
    distinct = {json.dumps(member, sort_keys=True): member for member in members}.values()
    sets = [list(chosen) for size in range(len(distinct) + 1) for chosen in itertools.permutations(distinct, size)]
    _add_rule(rules, {"enum": sets})
    del rules["uniqueItems"]


def _rules_in(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key in FORMS}


def _add_rule(rules: Schema, rule: Schema | bool) -> None:
    rules["allOf"] = [*rules.get("allOf", ()), rule]
