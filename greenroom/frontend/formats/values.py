"""Reads one value, written as JSON or Python, and passes it on as JSON. Nothing recurses."""

import json
import math
import re
from json.encoder import encode_basestring as quoted

from greenroom.frontend.formats.reader import WHITESPACE, MismatchError, Reader, Reading, Sink

OUTSIDE_STRING = re.compile(r'["\[\]{}<]')
INSIDE_STRING = re.compile(r'["\x00-\x1f]|\\.?', re.DOTALL)
BARE_WORD = re.compile(r"[^,:()\[\]{}<]*")
JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
PYTHON_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
ESCAPES = {letter: "\\" + letter for letter in '"\\/bfnrt'} | {"'": "'", "\n": "", "0": r"\u0000", "v": r"\u000b"}
HEX_ESCAPE_LENGTHS = {"x": 3, "u": 5, "U": 9}
AFTER_STRING = WHITESPACE + ",:)]}<"


def json_value(reader: Reader, write: Sink) -> Reading[None]:
    """As it is written. Only its strings and brackets are followed, to find its end."""
    if (yield from reader.skip_space()) not in '"[{':
        yield from reader.run(BARE_WORD, write)
        return
    depth = 0
    in_string = False
    while True:
        text = reader.text
        start = reader.at
        at = start
        last = ""
        while match := (INSIDE_STRING if in_string else OUTSIDE_STRING).search(text, at):
            last = match[0]
            at = match.end()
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


def python_value(reader: Reader, write: Sink, raw_quote: str = "") -> Reading[None]:
    """JSON's own spellings and bare keys are understood too, and strings without escapes between `raw_quote`."""
    closers: list[str] = []
    gap = ""  # held, since Python allows a comma before a closing bracket
    while True:
        first = yield from reader.skip_space()
        is_raw = raw_quote.startswith(first) and (yield from reader.take(raw_quote))
        if (first == "<" and not is_raw) or (first in ",:)]}" and not closers):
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
        elif is_raw:
            write(gap + '"')
            yield from reader.until((raw_quote,), escaping(write))
            write('"')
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
    while True:
        if (yield from reader.until((quote, "\\"), escaping(write))) != quote:
            yield from _python_escape(reader, write)
        elif (yield from reader.ahead(1)) in AFTER_STRING:
            write('"')
            return
        else:
            escaping(write)(quote)  # some models were taught to leave the quote in 'it's' as it is


def _python_escape(reader: Reader, write: Sink) -> Reading[None]:
    escape = yield from reader.ahead(1)
    if escape in HEX_ESCAPE_LENGTHS:
        escape = yield from reader.ahead(HEX_ESCAPE_LENGTHS[escape])
    if re.fullmatch("[xuU][0-9a-fA-F]+", escape) and int(escape[1:], 16) <= 0x10FFFF:
        write(json.dumps(chr(int(escape[1:], 16)))[1:-1])
    elif escape not in ESCAPES:
        write("\\\\")  # Python keeps the backslash of an unknown escape
        return
    elif ESCAPES[escape]:
        write(ESCAPES[escape])
    reader.at += len(escape)


def escaping(write: Sink) -> Sink:
    return lambda text: write(quoted(text)[1:-1])
