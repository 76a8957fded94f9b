"""Reads arguments that each stand between tags, and passes them on as one JSON object."""

import json
import re
from json.encoder import encode_basestring as quoted

from greenroom.frontend.formats.descriptions import TAG_NAME, CallFormat, Tags, words
from greenroom.frontend.formats.reader import EndedError, Reader, Reading, Sink, discard
from greenroom.frontend.formats.schemas import Schema, Shape, arguments_object, parameter_schema, shape_of, type_name
from greenroom.frontend.formats.values import PYTHON_WORDS, escaping, json_value, python_value

NULLS = "null", "None"
SPARE_BRACKETS = re.compile(r"[\s\]}]*")
STRING = Shape(frozenset({"string"}), [{}])
UNKNOWN = Shape(frozenset(), [])


class TaggedArguments:
    """One per call. A value whose closing tag is missing ends where the call plainly goes on.

    Not so if a grammar has `enforced` the schema. Then no tag is missing, and what looks like one is part of a value.
    """

    def __init__(self, reader: Reader, form: CallFormat, tags: Tags, schema: Schema, enforced: bool) -> None:
        self._reader = reader
        self._form = form
        self._tags = tags
        self._schema = schema
        self._enforced = enforced
        self._given: set[str] = set()
        self._key_start = words(tags.before_key)[0]
        self._tail_start = words(form.tail)[0]
        self._ends = self._padded(tags.end)
        self._suspects = () if enforced else (*self._padded(self._key_start), *self._padded(self._tail_start))

    def read(self, write: Sink) -> Reading[None]:
        """Up to the call's tail."""
        gap = "{"
        while (yield from self._key_follows()):
            key, is_json = yield from self._key()
            self._given.add(key)
            write(f"{gap}{quoted(key)}: ")
            yield from self._value(write, key, is_json)
            gap = ", "
        write("{}" if gap == "{" else "}")

    def _padded(self, marker: str) -> tuple[str, str]:
        """Before a tag that is not the value's own end, a line break is layout even where values have no padding."""
        return (self._tags.padding if marker == self._tags.end else "\n") + marker, marker

    def _key_follows(self) -> Reading[bool]:
        found = yield from self._reader.expect(self._key_start, self._tail_start)
        self._reader.unread(found)
        return found == self._key_start

    def _key(self) -> Reading[tuple[str, bool]]:
        """The key, and whether its tag says that the value is JSON."""
        reader = self._reader
        tags = self._tags
        yield from reader.expect_all(words(tags.before_key))
        key = yield from reader.word(TAG_NAME)
        if tags.after_json_key and (yield from reader.take(tags.after_json_key)):
            return key, True
        yield from reader.expect_all(words(tags.after_key))
        return key, False

    def _value(self, write: Sink, key: str, is_json: bool) -> Reading[None]:
        """Strings have no quotes, so only the tag or the schema tells 1 from "1"."""
        reader = self._reader
        tags = self._tags
        schema = parameter_schema(key, self._schema)
        if tags.after_json_key:
            shape = UNKNOWN if is_json else STRING
        else:
            shape = shape_of(schema, self._schema)
            # The grammar has JSON for all but plain strings.
            is_json = self._enforced and schema not in (None, True, {}) and not shape.bare_texts
        is_no_string = is_json or (shape.types and "string" not in shape.types)
        yield from reader.take(tags.padding)
        may_be_null = "null" in shape.types and (yield from reader.peek(*NULLS))
        if tags.verbatim and (yield from reader.take(tags.verbatim[0])):
            write('"')
            yield from reader.until((tags.verbatim[1] + tags.end,), escaping(write))
            write('"')
        elif shape.bare_texts and not may_be_null:
            write('"')
            yield from self._text(escaping(write))
            write('"')
        elif is_no_string and (yield from reader.skip_space()) in "[{":
            yield from python_value(reader, write)
            yield from self._end_of_json()
        elif is_json and (yield from reader.peek('"')):
            yield from json_value(reader, write)
            yield from self._end_of_json()
        else:
            parts: list[str] = []
            yield from self._text(parts.append)
            write(_typed("".join(parts), shape))

    def _end_of_json(self) -> Reading[None]:
        """Any other text was meant as part of the value. It stays unread, and so breaks the call off."""
        yield from self._reader.run(SPARE_BRACKETS, discard)
        yield from self._reader.take(self._tags.end)

    def _text(self, sink: Sink) -> Reading[None]:
        """Up to and with the closing tag, or up to where that is missing."""
        reader = self._reader
        markers = (*self._ends, *self._suspects)
        while (marker := (yield from reader.until(markers, sink))) not in self._ends:
            reader.unread(marker)
            if marker.endswith(self._key_start):
                if (yield from reader.look_ahead(self._is_new_key())):
                    return
            elif (yield from reader.look_ahead(self._is_end_of_call())):
                if not (yield from reader.look_ahead(self._closing_tag_comes())):
                    return
                markers = self._ends  # so that no text is searched twice
            sink((yield from reader.take(marker)))

    def _is_new_key(self) -> Reading[bool]:
        """Any other key is more likely to be text that speaks of this format."""
        key, _ = yield from self._key()
        listed = arguments_object(self._schema).get("properties")
        return key not in self._given and (not isinstance(listed, dict) or key in listed)

    def _is_end_of_call(self) -> Reading[bool]:
        """The tail alone may be text. Not so with the closer, another call or the end of the reply after it."""
        reader = self._reader
        form = self._form
        yield from reader.expect_all(words(form.tail))
        try:
            yield from reader.skip_space()
        except EndedError:
            return True
        return bool((yield from reader.take(*filter(None, (form.closer, form.head, *form.openers)))))

    def _closing_tag_comes(self) -> Reading[bool]:
        """Before another value is opened."""
        try:
            return (yield from self._reader.until((self._tags.end, self._key_start), discard)) == self._tags.end
        except EndedError:
            return False


def _typed(text: str, shape: Shape) -> str:
    """As JSON, for a value that may or may not be a string."""
    if shape.bare_texts:
        return "null" if text in NULLS else quoted(text)
    word = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        found = type_name(json.loads(word, parse_constant=int))  # int refuses NaN and Infinity
    except (ValueError, RecursionError):
        return quoted(text)
    return word if found in shape.types or "string" not in shape.types else quoted(text)
