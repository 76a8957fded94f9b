"""Errors whose message is meant for the user, and the one way in which typed input is checked."""

import re
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
MAX_NESTING = 64
MAX_BRACKETS, MAX_COMMAS = 250_000, 5_000_000  # decoding holds the GIL, for a time that grows with these
MANY_COMMAS = 500_000
# An escaped backslash and a whole surrogate pair are matched only to step over them. The group is a lone half.
SURROGATE_ESCAPES = re.compile(rb"\\(?i:\\|ud[89ab]..\\ud[c-f]..|u(d[89a-f][0-9a-f]{2}))")


class GreenroomError(Exception):
    """The message says all there is to say; a traceback would add nothing."""


class ConfigError(GreenroomError, ValueError):
    """A setting, the model or the machine rules out starting. Trying again would not help."""


class RequestError(GreenroomError, ValueError):
    """The request is at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status


class UnavailableError(GreenroomError):
    """The server cannot take or finish the request now. A later try may succeed."""


class PoisonError(GreenroomError):
    """The request killed a rank even when it ran alone."""


class PeerGoneError(GreenroomError):
    """The process at the other end of a ring has exited."""


def checked(fields: Any, kind: type[T]) -> T:
    """Build a struct from untrusted fields, or raise a `RequestError` that names the bad one."""
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except UnicodeError as error:
        raise RequestError(f"A text is not valid Unicode: {error}") from None
    except msgspec.ValidationError as error:
        problem, _, place = str(error).rpartition(" - at ")
        field = re.search(r"`\$\.((\w+).*)`", place)
        if field is None:
            raise RequestError(place.replace("Object missing", "Missing")) from None
        raise RequestError(f"Invalid `{field[1]}`: {problem}", field[2]) from None


def decode_json(text: str | bytes | bytearray | msgspec.Raw, kind: Any = Any) -> Any:
    """As msgspec decodes it, but half a surrogate pair becomes U+FFFD.

    JSON allows such a half, and JavaScript writes one when it cuts a text in the middle of an emoji.
    """
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        mended = bytearray(text.encode() if isinstance(text, str) else text)
    for escape in SURROGATE_ESCAPES.finditer(mended):
        if escape[1]:
            mended[escape.start(1) : escape.end(1)] = b"fffd"
    return msgspec.json.decode(mended, type=kind)


def _decode_in_parts(data: bytes | bytearray) -> dict[str, Any]:
    """A list of lists, as prompts of token ids are, is decoded list by list, so that other threads run in between."""
    fields = {}
    for name, value in decode_json(data, dict[str, msgspec.Raw]).items():
        if re.match(rb"\[\s*\[", value):
            fields[name] = [decode_json(item) for item in decode_json(value, list[msgspec.Raw])]
        else:
            fields[name] = decode_json(value)
    return fields


def parse_object(text: str | bytes | bytearray, what: str, param: str | None = None) -> dict[str, Any]:
    """An untrusted JSON object, shallow enough for any code to walk."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    brackets = data.count(b"[") + data.count(b"{")
    commas = data.count(b",")
    if brackets > MAX_BRACKETS or commas > MAX_COMMAS:
        raise RequestError(f"{what} has more than {MAX_BRACKETS:,} brackets or {MAX_COMMAS:,} commas", param)
    try:
        fields = decode_json(data, dict[str, Any]) if commas < MANY_COMMAS else _decode_in_parts(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"{what} is not a valid JSON object: {error}", param) from None
    except RecursionError:
        fields = None
    level: list[Any] = [fields] if brackets > MAX_NESTING else []
    for _ in range(0 if fields is None else MAX_NESTING):
        values = (value for one in level for value in (one.values() if type(one) is dict else one))
        if not (level := [value for value in values if type(value) in (dict, list)]):
            return fields or {}
    raise RequestError(f"{what} is nested more than {MAX_NESTING} levels deep", param)
