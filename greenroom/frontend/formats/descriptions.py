"""The terms in which a format is described. The parser, the grammars and the writer all go by one description.

Markup is given as the model writes it. A line break in it is layout, which a reply may leave out.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

# What may stand in a name where a format has no quotes around it, and where it stands in a tag.
NAME = re.compile(r"""[^\s<>()\[\]{}=,"'`]*""")
TAG_NAME = re.compile(r'[^<>"\n]*')


class Tool(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Structure(NamedTuple):
    kind: Literal["json", "regex", "choice", "grammar"]
    spec: Any
    lenient: bool = False


class Tags(NamedTuple):
    """Each argument stands between tags, and strings have no quotes."""

    before_key: str
    after_key: str
    end: str
    padding: str = ""  # on both sides of a value, and no part of it
    after_json_key: str = ""  # in place of `after_key`, where the tag says that the value is JSON and no string
    verbatim: tuple[str, str] | None = None  # may enclose a string, within which no tag counts


class BareKeys(NamedTuple):
    """Arguments like JSON, but keys have no quotes, and strings have no escapes."""

    quote: str


class CallFormat(NamedTuple):
    """A block of calls is an opener, one call or several, and a closer. The body says what one call is:

    json:   an object that holds the name and the arguments
    python: `name(key=value)`
    named:  `head`, the name, `middle`, the arguments, `tail`
    """

    body: Literal["json", "python", "named"]
    openers: tuple[str, ...] = ()  # with the start of `head` among them if models leave out the true one
    closer: str = ""
    bare_start: str = ""  # a reply that starts with this character may be a call without an opener
    separator: str | None = None  # between the calls of a block; None if each call has a block of its own
    listed: bool = False  # the calls of a block stand in square brackets
    line_break: str = ""  # after the opener, before the closer and between blocks
    arguments_key: str = "arguments"
    usual_wrapping: tuple[str, str] | None = None  # if that is not the first opener and the closer

    head: str = ""
    middle: str = ""
    tail: str = ""
    arguments: Tags | BareKeys | None = None  # None for JSON
    id_marker: str = ""  # an id may follow the name, after this
    id_prefix: str = ""  # the name stands within an id: this, the name, a colon and the call's number

    turn_ends: tuple[str, ...] = ()  # tokens with which the model waits for results
    signs: tuple[str, ...] = ()  # a prompt that has all of these asks for the format

    def markup(self) -> list[str]:
        parts = [*self.openers, self.closer, self.head, self.middle, self.tail, self.id_marker]
        if isinstance(self.arguments, Tags):
            tags = self.arguments
            parts += [tags.before_key, tags.after_key, tags.after_json_key, tags.end]
        elif self.arguments:
            parts.append(self.arguments.quote)
        return [part for part in parts if part]

    def wrapping(self) -> tuple[str, str]:
        return self.usual_wrapping or (next(iter(self.openers), ""), self.closer)

    def head_after(self, opener: str) -> str:
        """What is left of the head of a block's first call."""
        return self.head.removeprefix(opener) if self.starts_call(opener) else self.head

    def starts_call(self, opener: str) -> bool:
        return bool(opener) and self.head.startswith(opener)


class Channels(NamedTuple):
    """A reply is a row of messages. Each has a header, which says whether it is reasoning, text or a call."""

    start: str
    role: str  # follows `start`
    header_starts: tuple[str, ...]  # besides `start` and the ends; if there are none, a tool's name may start it
    header_ends: tuple[str, ...]
    message_ends: tuple[str, ...]  # the first is the one that another message follows
    # Whole headers, from after the role.
    reasoning: str
    answer: str
    aside: str  # text that calls follow
    call_headers: tuple[str, ...]  # with {name}; the first is the usual one
    # Found in the header of reasoning and of a call.
    reasoning_sign: str
    recipient: re.Pattern[str]
    call: CallFormat | None = None  # the body of a call's message; None if that is just the arguments, as JSON
    content_types: tuple[str, ...] = ()  # may stand before the end of a header, if the body is JSON
    ends_at_call: bool = False  # so a turn has one call at most
    ends_last_message: bool = False  # with the first of `message_ends`, before the token that ends the turn

    turn_ends: tuple[str, ...] = ()
    signs: tuple[str, ...] = ()

    def markup(self) -> list[str]:
        headers = self.reasoning, self.answer, self.aside, *self.call_headers, *self.content_types
        return [self.start, *headers, *self.message_ends, *(self.call.markup() if self.call else ())]


Format = CallFormat | Channels


class ThinkTags(NamedTuple):
    opener: str
    closer: str


class Turn(NamedTuple):
    """What one reply may hold."""

    call_format: Format | None
    think_tags: ThinkTags | None
    begun: str | None  # the tag, or the header of the message, that the prompt has left open
    tools: Sequence[Tool]
    forced: bool
    added_tokens: Mapping[str, int]


@functools.cache
def words(markup: str) -> tuple[str, ...]:
    """The parts of some markup between which whitespace may stand."""
    return tuple(word for word in re.split(r"\n|(?<=>)|(?=<)", markup) if word)
