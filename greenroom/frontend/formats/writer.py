"""Writes calls as a model does, for templates that have no place for past ones."""

import json
from collections.abc import Sequence
from typing import Any

from greenroom.frontend.formats.descriptions import BareKeys, CallFormat, Channels, Format, Tags

Call = tuple[str, dict[str, Any]]  # the name and the arguments


def write_calls(form: Format, calls: Sequence[Call]) -> str:
    if isinstance(form, Channels):
        next_message = form.message_ends[0] + form.start + form.role
        return next_message.join(_message(form, call) for call in calls)
    written = [_call(form, call, number) for number, call in enumerate(calls)]
    if form.separator is None:
        return form.line_break.join(_block(form, call) for call in written)
    joined = form.separator.join(written)
    return _block(form, f"[{joined}]" if form.listed else joined)


def call_id(form: CallFormat, name: str, number: int) -> str:
    return f"{form.id_prefix}{name}:{number}"


def _message(form: Channels, call: Call) -> str:
    name, arguments = call
    return form.call_headers[0].format(name=name) + (write_calls(form.call, [call]) if form.call else _json(arguments))


def _block(form: CallFormat, calls: str) -> str:
    opener, closer = form.wrapping()
    return form.line_break.join([opener, calls, closer])


def _call(form: CallFormat, call: Call, number: int) -> str:
    name, arguments = call
    if form.body == "json":
        return _json({"name": name, form.arguments_key: arguments})
    if form.body == "python":
        return f"{name}({', '.join(f'{key}={_python(value)}' for key, value in arguments.items())})"
    if isinstance(form.arguments, Tags):
        written = "".join(_tagged(form.arguments, key, value) for key, value in arguments.items())
    elif isinstance(form.arguments, BareKeys):
        written = _with_bare_keys(arguments, form.arguments.quote)
    else:
        written = _json(arguments)
    return form.head + (call_id(form, name, number) if form.id_prefix else name) + form.middle + written + form.tail


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else _json(value)


def _tagged(tags: Tags, key: str, value: Any) -> str:
    if isinstance(value, str):
        after_key = tags.after_key
        text = value
        if tags.verbatim and "<" in text:
            text = text.join(tags.verbatim)
    else:
        after_key = tags.after_json_key or tags.after_key
        text = _json(value)
    return tags.before_key + key + after_key + tags.padding + text + tags.padding + tags.end


def _with_bare_keys(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_with_bare_keys(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_with_bare_keys(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)
