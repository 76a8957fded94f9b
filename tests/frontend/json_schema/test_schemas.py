"""Each grammar is held to `jsonschema`: what it writes is valid, and what is valid it admits."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import sys
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from greenroom.errors import RequestError
from greenroom.frontend.formats import OutputFormat, Tool
from greenroom.frontend.json_schema.rewriting import Detail
from tests.frontend.json_schema.walks import admits, admits_text, compiled, finished, walk


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Bird(BaseModel):
    kind: Literal["bird"] = "bird"
    wings: int = 2


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"


class Number(BaseModel):
    op: Literal["number"]
    value: int


class Negation(BaseModel):
    op: Literal["negation"]
    of: Annotated["Negation | Number", Field(discriminator="op")]


def written_by_pydantic(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def text(**rules):
    return {"type": "string", **rules}


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def record(keys, **rules):
    return {"type": "object", "propertyNames": keys, "additionalProperties": {"type": "boolean"}, **rules}


def optional_properties(count):
    return {"type": "object", "properties": {f"key{n}": {"type": "boolean"} for n in range(count)}}


ID = "123e4567-e89b-42d3-a456-426614174000"
MOST = sys.float_info.max
ONE = {"op": "number", "value": 1}
# A type, values that fit it, and values that do not.
PYDANTIC = [
    (pydantic.conint(ge=-(2**63), le=2**63 - 1), [0, -(2**62), 2**63 - 1], [2**63, -(2**63) - 1]),
    (pydantic.conint(gt=-(2**63), lt=2**63), [-7, 2**63 - 1], [1.5]),
    (pydantic.confloat(ge=-MOST, le=MOST), [0.5, -6.02e23, 1e300], ["1"]),
    (pydantic.confloat(ge=sys.float_info.min), [0.001], [0]),
    (pydantic.confloat(gt=0, le=0.5), [0.001, 0.5], [0, 0.6]),
    (pydantic.constr(max_length=2**40), ["a"], [1]),
    (dict[Colour, bool], [{}, {"green": True}], [{"blue": True}]),
    (dict[uuid.UUID, bool], [{ID: True}], []),
    (dict[pydantic.constr(min_length=2, max_length=3), bool], [{"ab": True}], [{"a": True}, {"abcd": True}]),
    (set[Colour], [[], ["green", "red"]], [["red", "red"]]),
    (tuple[int, str], [[1, "a"]], [[1], ["a", 1]]),
    (Annotated[Bird | Fish, Field(discriminator="kind")], [{"kind": "bird", "wings": 1}, {"kind": "fish"}], [{}]),
    (Negation, [{"op": "negation", "of": {"op": "negation", "of": ONE}}], [ONE, {"op": "negation", "of": {}}]),
    (pathlib.Path, ["/a b"], [1]),
    (pydantic.UUID4, [ID], []),
    (decimal.Decimal, [1.5, "1.5"], [None]),
    (datetime.date, ["2024-02-29"], [1]),
]
# As zod 3 and 4 and MCP servers write them.
OTHERS = [
    (record(text()), [{"any key": True}], [{"a": 1}]),
    (record(text(pattern="^[a-z]+$")), [{"ab": True}], [{"A": True}]),
    (record(text(enum=["a", "b"]), required=["a", "b"]), [{"a": True, "b": False}], [{"a": True}]),
    (record({"anyOf": [text(const="a"), text(enum=["b"])]}), [{"a": True, "b": False}], [{"c": True}, {"a": 1}]),
    ({"type": "object", "patternProperties": {".*": False}}, [{}], [{"a": 1}]),
    ({"type": "object", "patternProperties": {"^(.*)$": text()}}, [{"a": "b"}], [{"a": 1}]),
    (text(pattern="^a{,2}$"), ["", "aa"], ["aaa", "a{,2}"]),
    (closed(gone={"not": {}}, kept={"anyOf": [{"not": {}}, text()]}), [{"kept": "a"}], [{"gone": 1}, {"kept": 1}]),
    ({"type": "array", "items": [text()], "additionalItems": {"type": "null"}}, [["a", None]], [["a", "b"]]),
    (text(format="cuid", pattern="^[cC][0-9a-z]{6,}$"), ["c123456"], ["d123456"]),
    (text(format="time", pattern=r"^\d\d:\d\d$"), ["09:30"], ["9:30"]),
    (text(pattern=r"^(?=.*[A-Z])(?=.*\d).{4,}$"), ["aB3d"], ["ab3d", "aBcd", "B3"]),
    (text(pattern=r"^(?!\.)(?!.*\.\.)[a-c.]+@x$"), ["a.b@x"], [".a@x", "a..b@x"]),
    (text(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.", ".5"], ["", "-."]),
    (text(pattern=r"^[[a&&~-]{2}{x}[^]]\/$"), ["[&{x}a/"], ["bb{x}a/", "aa{x}]/"]),
    (text(pattern=r"\A(?P<a>x)+\Z"), ["xx"], ["xy"]),
    ({"type": ["string", "null"], "not": {"type": "null"}, "enum": None}, ["a"], [None]),
    (closed(a=text(), b=text()) | {"dependentRequired": {"a": ["b"]}}, [{"a": "", "b": ""}, {"b": ""}], [{"a": ""}]),
    ({"type": "object", "properties": {"a": text()}, "unevaluatedProperties": False}, [{"a": ""}], [{"b": ""}]),
    ({"oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "$defs": {"a": text()}}, ["a", None], [1]),
    (closed(a={"$ref": "#x"}, b={"$ref": "b.json"}) | {"$defs": {"a": text(**{"$anchor": "x"}), "b": {
        "$id": "b.json", "$ref": "#/$defs/a", "$defs": {"a": {"type": "null"}},
    }}}, [{"a": "", "b": None}], [{"a": None}, {"b": ""}]),
    (closed(enum=text(), **{"$ref": {"const": {"$ref": "#"}}}), [{"enum": "", "$ref": {"$ref": "#"}}], [{"$ref": 1}]),
    (closed(a=text()) | {"patternProperties": {"^(a)$": {"maxLength": 1}}}, [{"a": "x"}], [{"a": "xy"}]),
    ({"type": "integer", "multipleOf": 2.5}, [5, -10], [3]),
    (optional_properties(499), [{"key1": True, "key7": False, "key498": True, "more": 1}], [{"key1": 1}]),
    ({"anyOf": [closed(a=text(maxLength=n), b={"const": n}) for n in range(300)]}, [{"a": "xy", "b": 7}], [{"b": -1}]),
]  # fmt: skip


def validator_of(schema):
    schema = {key: value for key, value in schema.items() if value is not None}
    old_draft = isinstance(schema.get("items"), list)
    return (jsonschema.Draft7Validator if old_draft else jsonschema.Draft202012Validator)(schema)


def finite(digits):
    """A number that is too large for any double is read as the largest."""
    return max(-MOST, min(MOST, float(digits)))


@pytest.mark.filterwarnings("ignore::FutureWarning")  # Python's, of `[[` in a pattern
@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [*((written_by_pydantic(annotation), good, bad) for annotation, good, bad in PYDANTIC), *OTHERS],
    ids=lambda value: json.dumps(value)[:50] if isinstance(value, dict) else "",
)
def test_what_generators_write_is_enforced(schema, good, bad, lenient):
    matcher, validator, generator = compiled(schema, lenient), validator_of(schema), random.Random(0)
    assert [value for value in good + bad if validator.is_valid(value)] == good
    assert [value for value in good + bad if admits(matcher, value)] == good
    for _ in range(5):
        validator.validate(json.loads(walk(matcher, generator), parse_float=finite))


def test_javascript_s_own_syntax():
    matcher = compiled(text(pattern=r"^[\w-.]+[^]\uD83D\uDE00\cJ$"))
    assert admits(matcher, "a-.\n😀\n")
    assert not admits(matcher, "a,b\n😀\n")


@pytest.mark.parametrize("rules", [{"patternProperties": {"^caf": text()}}, {"properties": {"café": text()}}])
def test_an_escape_in_a_name_does_not_free_its_value(rules):
    matcher = compiled({"type": "object", **rules})
    assert admits(matcher, {"café": "a\n", "other": 1})
    assert not admits_text(matcher, r'{"caf\u00e9": 1}')


def test_a_control_character_that_the_schema_names_can_be_written():
    assert admits(compiled({"type": "object", "patternProperties": {"^a": {"const": "\x1b"}}}), {"a": "\x1b"})


def test_no_number_outside_its_bounds_is_admitted():
    generator = random.Random(0)
    sizes = [0, 1e-300, 0.1, 0.5, 1, 1.25, 2, 1000, 2**53 - 1, 2**53 + 1, 10**17 + 1, 2**63 - 1, 2**63, 2**64, 3.4e38]
    edges = sorted({sign * size for size in sizes for sign in (1, -1)})
    enforced = 0
    for _ in range(300):
        low, high = sorted(generator.sample(edges, 2))
        schema = {
            "type": generator.choice(["integer", "number"]),
            generator.choice(["minimum", "exclusiveMinimum"]): low,
            generator.choice(["maximum", "exclusiveMaximum"]): high,
        }
        compiled(schema, lenient=True)
        try:
            matcher = compiled(schema)
        except RequestError:
            assert low > 2**53 or high < -(2**53) or high - low <= 1, schema
            continue
        enforced += 1
        texts = [f"{int(edge) + step}" for edge in (low, high) for step in (-1, 0, 1)] + ["-0", "0.0"]
        for number in [*(one for one in texts if admits_text(matcher, one)), walk(matcher, generator)]:
            jsonschema.Draft202012Validator(schema).validate(json.loads(number))
    assert enforced > 250


# A part, the keyword to blame, a value that fits it, and one that the rest of the part rules out.
UNENFORCEABLE = [
    ({"type": "array", "items": text(), "uniqueItems": True}, "uniqueItems", ["a"], [1]),
    ({"type": "array", "contains": text()}, "contains", ["a"], 1),
    (text(pattern=r"^(a|b)\1$"), "pattern", "aa", "ca"),
    (text(pattern=r"^\bx(?!y)"), "pattern", "xz", "z"),
    (text(pattern=r"^x(?!y){2}z$"), "pattern", "xz", "xxz"),
    (record(text(format="ipv4")), "propertyNames", {"1.1.1.1": True}, {"1.1.1.1": 1}),
    (text(pattern="(", maxLength=2), "pattern", "a", "abc"),
    (text(minLength=3, maxLength=2), "minLength", "ab", 1),
    (text(maxLength="2"), "maxLength", "a", 1),
    (text(required=True), "required", "a", 1),
    ({"type": "any"}, "type", 1, ...),
    ({"type": "number", "multipleOf": 0.07, "minimum": 0}, "multipleOf", 7, -7),
    ({"type": "integer", "multipleOf": 2.2, "minimum": 1, "maximum": 10}, "multipleOf", 7, 11),
    ({"type": "integer", "const": 2**53 + 1}, "const", 2**53 + 1, "a"),
    ({"oneOf": [text(maxLength=2), text(minLength=1)]}, "oneOf", "abc", 1),
    (text(**{"if": {"maxLength": 1}, "then": {"const": "a"}}), "if", "a", 1),
    (closed(a=text(), b=text(), c=text()) | {"minProperties": 2}, "minProperties", {"a": "", "b": ""}, {"a": 1}),
    ({"type": "object", "patternProperties": {"a": {}, "b": {}}}, "patternProperties", {"ab": 1}, 1),
    ({"$ref": "https://schemas.invalid/a"}, "$ref", 1, ...),
    ({"$ref": "#/$defs/gone"}, "$ref", 1, ...),
    ({"$ref": "#/properties/part"}, "$ref", 1, ...),
    (optional_properties(2001) | {"additionalProperties": False}, "properties", {"key7": True}, 1),
]


@pytest.mark.parametrize(("part", "keyword", "good", "bad"), UNENFORCEABLE, ids=[case[1] for case in UNENFORCEABLE])
def test_what_cannot_be_enforced_is_left_out_or_refused_by_name(part, keyword, good, bad):
    schema = closed(part=part, flag={"type": "boolean"}) | {"required": ["part", "flag"]}
    with pytest.raises(RequestError) as refusal:
        compiled(schema)
    assert str(refusal.value).startswith(f"`{keyword}` at #/properties/part ")
    matcher = compiled(schema, lenient=True)
    assert admits(matcher, {"part": good, "flag": True})
    assert not admits(matcher, {"part": good, "flag": 1})
    assert bad is ... or not admits(matcher, {"part": bad, "flag": True})
    walk(matcher, random.Random(0))


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"$ref": "#"}, r"`\$ref` at # only leads back to itself"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#"}}}, "only leads back to itself"),
        ({"$ref": "#/$defs/a"}, "points to nothing"),
        ({"type": "banana"}, "`type` at # must be one or more of null, "),
    ],
)
def test_what_is_no_schema_at_all_is_refused(schema, message, lenient):
    with pytest.raises(RequestError, match=message):
        compiled(schema, lenient)


def test_an_object_that_must_hold_itself():
    schema = closed(next={"$ref": "#"}) | {"required": ["next"]}
    with pytest.raises(RequestError, match=r"`\$ref` at #/properties/next recurs without end"):
        compiled(schema)
    assert "next" in json.loads(walk(compiled(schema, lenient=True), random.Random(0)))


def test_less_detail_admits_more_and_keeps_the_top():
    schema = closed(a=closed(b=text(maxLength=1))) | {"required": ["a"]}
    values = [{"a": {"b": "x"}}, {"a": {"b": "xy"}}, {"a": {"b": 1}}, {"a": 1}]
    for count, detail in enumerate(Detail, 1):
        assert [value for value in values if admits(compiled(schema, True, detail), value)] == values[:count]
        assert [value for value in values if admits(compiled(schema, False, detail), value)] == values[:1]


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "pythonic", "gemma4"])
def test_a_tool_s_refusal_names_the_tool_and_the_place(parser):
    def forced(schema, strict):
        return finished(
            OutputFormat(lambda *_: "", {}, parser).grammar("", [Tool("tag", None, schema, strict)], True, False, None)
        )

    tags = {"type": "array", "uniqueItems": True}
    for schema, place in [
        (closed(tags=tags), "#/properties/tags"),
        (closed(post=closed(tags=tags)), "#/properties/post/properties/tags"),
        (closed(tags={"$ref": "#/$defs/Tags"}) | {"$defs": {"Tags": tags}}, "#/$defs/Tags"),
    ]:
        with pytest.raises(RequestError) as refusal:
            forced(schema, strict=True)
        assert str(refusal.value) == f"`uniqueItems` at {place} of the tool 'tag' is not supported"
        assert "tag" in walk(forced(schema, strict=False), random.Random(0))


def random_schema(generator, depth):
    """Keywords thrown together, as no generator would."""

    def part():
        return random_schema(generator, depth - 1) if depth else generator.choice([True, text(), {"type": "integer"}])

    def names():
        return generator.sample("abc", generator.randint(1, 2))

    makers = {
        "type": lambda: generator.choice(["object", "array", "string", "integer", "number", ["object", "null"]]),
        "properties": lambda: {name: part() for name in names()},
        "patternProperties": lambda: {generator.choice(["^a", "^b$", "^[xy]+$"]): part()},
        "propertyNames": lambda: generator.choice([text(), {"enum": names()}, {"pattern": "^[ab]$"}, {"maxLength": 1}]),
        "dependentRequired": lambda: {"a": names()},
        "required": names,
        "enum": lambda: generator.sample([1, 2.5, "a", None, [], {"a": 1}], 3),
        "pattern": lambda: generator.choice(["^a+$", "^[0-9]{2}", "^(?=a)[ab]*$"]),
        "$ref": lambda: generator.choice(["#/$defs/one", "#/$defs/tree"]),
        "not": lambda: generator.choice([{"type": "string"}, {"required": ["a"]}, {}]),
        "uniqueItems": lambda: True,
        **dict.fromkeys(["items", "additionalProperties", "unevaluatedProperties"], part),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [part(), part()]),
        **dict.fromkeys(
            ["minimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "minItems", "maxProperties"],
            lambda: generator.randint(1, 3),
        ),
    }
    keywords = generator.sample(list(makers), generator.randint(1, 4)) + ["type"] * generator.randint(0, 1)
    return {keyword: makers[keyword]() for keyword in keywords}


@pytest.mark.parametrize("seed", range(3))
def test_random_schemas_are_enforced_rightly_and_never_refused_if_lenient(seed):
    generator, enforced = random.Random(seed), 0
    definitions = {"one": {"const": 1}, "tree": closed(a={"$ref": "#/$defs/tree", "type": "object"})}
    for _ in range(60):
        schema = random_schema(generator, 2) | {"$defs": definitions}
        json.loads(walk(compiled(schema, lenient=True), generator))
        try:
            matcher = compiled(schema)
        except RequestError as refusal:
            assert " at #" in str(refusal)
            continue
        enforced += 1
        for _ in range(4):
            jsonschema.Draft202012Validator(schema).validate(json.loads(walk(matcher, generator), parse_float=finite))
    assert enforced > 15
