"""Reads one value, as JSON, Python or an XML parameter writes it, and passes it on as JSON. Nothing recurses."""

import json
import math
import re
from json.encoder import encode_basestring as quoted

from greenroom.frontend.formats.descriptions import PARAMETER_END
from greenroom.frontend.formats.reader import MismatchError, Reader, Reading, Sink, discard
from greenroom.frontend.formats.schemas import Shape, type_name

OUTSIDE_STRING, INSIDE_STRING = re.compile(r'["\[\]{}<]'), re.compile(r'["\x00-\x1f]|\\.?', re.DOTALL)
BARE_WORD = re.compile(r"[^,:()\[\]{}<]*")
JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
PYTHON_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
ESCAPES = {letter: "\\" + letter for letter in '"\\/bfnrt'} | {"'": "'", "\n": "", "0": r"\u0000", "v": r"\u000b"}
HEX_ESCAPE_LENGTHS = {"x": 3, "u": 5, "U": 9}
VALUE_ENDS = "\n" + PARAMETER_END, PARAMETER_END
NULL_VALUES = [word + end for word in ("null", "None") for end in VALUE_ENDS]


def json_value(reader: Reader, write: Sink) -> Reading[None]:
    """As it is written. Only its strings and brackets are followed, to find its end."""
    if (yield from reader.skip_space()) not in '"[{':
        yield from reader.run(BARE_WORD, write)
        return
    depth, in_string = 0, False
    while True:
        text, start = reader.text, reader.at
        at, last = start, ""
        while match := (INSIDE_STRING if in_string else OUTSIDE_STRING).search(text, at):
            last, at = match[0], match.end()
            if last in ("\\", "<"):  # half an escape, or a marker where a bracket is missing
                at -= 1
                break
            if last == '"':
                in_string = not in_string
            elif last < " ":  # models break lines inside strings, which JSON does not allow
                write(text[start : at - 1] + quoted(last)[1:-1])
                start = at
            elif not in_string:
                depth += 1 if last in "[{" else -1
            if not (depth or in_string):
                break
        reader.at = at if match else len(text)
        if reader.at > start:
            write(text[start : reader.at])
        if last == "<":
            raise MismatchError
        if not (depth or in_string):
            return
        yield from reader.more()


def json_text(reader: Reader) -> Reading[str]:
    parts: list[str] = []
    yield from json_value(reader, parts.append)
    return "".join(parts)


def unquoted(text: str) -> str | None:
    """The content of a JSON string, if the text is one that can be sent on."""
    try:
        return json.loads(text, strict=False).encode().decode() if text.startswith('"') else None
    except ValueError:  # includes half a surrogate pair
        return None


def python_value(reader: Reader, write: Sink) -> Reading[None]:
    """JSON's own spellings are understood too."""
    closers: list[str] = []
    gap = ""  # held, since Python allows a comma before a closing bracket
    while True:
        first = yield from reader.skip_space()
        if first == "<" or (first in ",:)]}" and not closers):
            raise MismatchError
        if first in ",:()[]{}":
            reader.at += 1
        if first in ",:":
            gap = first + " "
            continue
        if first in ")]}":
            write(closers.pop())
        elif first in "([{":
            closers.append("}" if first == "{" else "]")
            write(gap + ("{" if first == "{" else "["))
        elif first in "\"'":
            write(gap + '"')
            yield from _python_string(reader, write)
        else:
            word = (yield from reader.word(BARE_WORD)).strip()
            is_key = closers[-1:] == ["}"] and gap != ": "
            write(gap + (quoted(word) if is_key else _python_word(word)))
        gap = ""
        if not closers:
            return


def _python_word(word: str) -> str:
    if JSON_WORD.fullmatch(word := PYTHON_WORDS.get(word, word)):
        return word
    return repr(float(word)) if PYTHON_FLOAT.fullmatch(word) and math.isfinite(float(word)) else quoted(word)


def _python_string(reader: Reader, write: Sink) -> Reading[None]:
    quote = yield from reader.take('"""', "'''", '"', "'")
    while (yield from reader.until((quote, "\\"), _escaping(write))) != quote:
        escape = yield from reader.ahead(1)
        if escape in HEX_ESCAPE_LENGTHS:
            escape = yield from reader.ahead(HEX_ESCAPE_LENGTHS[escape])
        if re.fullmatch("[xuU][0-9a-fA-F]+", escape) and int(escape[1:], 16) <= 0x10FFFF:
            write(json.dumps(chr(int(escape[1:], 16)))[1:-1])
        elif escape not in ESCAPES:
            write("\\\\")  # Python keeps the backslash of an unknown escape
            continue
        elif ESCAPES[escape]:
            write(ESCAPES[escape])
        reader.at += len(escape)
    write('"')


def xml_value(reader: Reader, write: Sink, shape: Shape) -> Reading[None]:
    """Up to and with the closing tag. Strings have no quotes, so only the schema tells 1 from "1"."""
    yield from reader.take("\n")
    if shape.bare_texts:
        if "null" in shape.types and (yield from reader.take(*NULL_VALUES)):
            write("null")
            return
        write('"')
        yield from reader.until(VALUE_ENDS, _escaping(write))
        write('"')
    elif shape.types and "string" not in shape.types and (yield from reader.skip_space()) in "[{":
        yield from python_value(reader, write)
        yield from reader.until(VALUE_ENDS, discard)
    else:
        parts: list[str] = []
        yield from reader.until(VALUE_ENDS, parts.append)
        write(_typed("".join(parts), shape.types))


def _typed(text: str, types: frozenset[str]) -> str:
    word = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        found = type_name(json.loads(word, parse_constant=int))  # int refuses NaN and Infinity
    except (ValueError, RecursionError):
        return quoted(text)
    return word if found in types or "string" not in types else quoted(text)


def _escaping(write: Sink) -> Sink:
    return lambda text: write(quoted(text)[1:-1])
