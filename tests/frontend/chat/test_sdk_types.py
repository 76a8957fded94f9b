"""Every type of message, part, item, block and tool in the SDKs' request types reaches the prompt or is named."""

import collections.abc
import copy
import itertools
import types
import typing

import pydantic
import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params
from typing_extensions import get_type_hints, is_typeddict

from greenroom.errors import RequestError
from tests.frontend.chat.published import prompt_of, template_of

REQUESTS = {
    "chat": ("chat", completion_create_params.CompletionCreateParamsBase, "messages"),
    "responses": ("responses", response_create_params.ResponseCreateParamsBase, "input"),
    "messages": ("messages", message_create_params.MessageCreateParamsBase, "messages"),
    "beta messages": ("messages", beta_message_create_params.MessageCreateParamsBase, "messages"),
}
NESTED = "content", "output", "source", "tool_calls"  # the fields whose every variant is tried
OPTIONAL_TEXTS = "content", "tool_calls", "refusal", "title", "context", "description"
UNSEEN = "id", "call_id", "tool_call_id", "tool_use_id", "annotations"  # they are about the text, not part of it
REASONING = "reasoning", "thinking", "redacted_thinking"


class Samples:
    """Makes values of a type. Each text in them is a word of its own."""

    def __init__(self):
        self.numbers = itertools.count()

    def of(self, kind, depth=0):
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if is_typeddict(kind):
            return self.objects(kind, depth)
        if origin in (typing.Union, types.UnionType):
            return [value for one in arguments if one is not types.NoneType for value in self.of(one, depth)]
        if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):  # a reply's block, which has a twin here
            return []
        if origin is typing.Literal:
            return list(arguments)
        if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
            return [[value] for value in self.of(arguments[0], depth)]
        return [{str: f"word{next(self.numbers)}z", int: 1, float: 1.0, bool: False}.get(kind, {})]

    def objects(self, kind, depth):
        marked = get_type_hints(kind, include_extras=True)
        hints = {
            name: hint
            for name, hint in get_type_hints(kind).items()
            if "Required[" in str(marked[name]) or name in ("type", *OPTIONAL_TEXTS)
        }
        choices = {name: self.of(hint, depth + 1) if depth < 6 else [{}] for name, hint in hints.items()}
        usual = {name: values[0] for name, values in choices.items() if values}
        varied = ((name, value) for name in (*NESTED, "role") for value in choices.get(name, [])[1:])
        return [usual, *(usual | {name: value} for name, value in varied)]


def words_in(value):
    if isinstance(value, dict) and value.get("type") not in REASONING:
        return [word for name, item in value.items() if name not in UNSEEN for word in words_in(item)]
    if isinstance(value, list):
        return [word for item in value for word in words_in(item)]
    return [value] if isinstance(value, str) and value.startswith("word") else []


def types_in(value):
    if isinstance(value, dict):
        own = [value["type"]] if isinstance(value.get("type"), str) else []
        return own + types_in(list(value.values()))
    return [kind for item in value for kind in types_in(item)] if isinstance(value, list) else []


@pytest.mark.parametrize("api", REQUESTS)
def test_each_type_reaches_the_prompt_or_is_refused_by_name(api):
    dialect, request, history = REQUESTS[api]
    hints, question = get_type_hints(request), [{"role": "user", "content": "Hi"}]
    lists = [
        (field, value)
        for field in (history, "tools", "system")
        if field in hints
        for value in Samples().of(hints[field])
    ]
    template = template_of(
        "{{ tools }}{% for m in messages %}{{ m.name }} {{ m.content }} {{ m.tool_calls }}{% endfor %}",
        tool_call_parser="hermes",
    )
    taken, refused = set(), set()
    for field, value in lists:
        if isinstance(value, str) or types_in(value)[:1] == ["item_reference"]:  # a server resolves these first
            continue
        body = {history: question} | {field: question + value if field == history else value}
        try:
            prompt = prompt_of(template, copy.deepcopy(body), dialect)
        except RequestError as refusal:
            named = {kind for kind in types_in(value) if repr(kind) in str(refusal)}
            assert named and refusal.param == field, (str(refusal), value)
            refused |= named
        else:
            assert all(word in prompt for word in words_in(value)), (prompt, value)
            taken.update(types_in(value))
    assert taken >= TAKEN[dialect] and refused >= REFUSED[dialect]


TAKEN = {
    "chat": {"text", "refusal", "function", "custom"},
    "responses": {"input_text", "output_text", "refusal", "reasoning", "function_call_output", "custom_tool_call"},
    "messages": {"text", "document", "search_result", "thinking", "tool_use", "tool_result", "tool_reference"},
}
REFUSED = {
    "chat": {"image_url", "input_audio", "file", "custom"},
    "responses": {"input_image", "input_file", "computer_call", "compaction", "web_search"},
    "messages": {"image", "base64", "url", "server_tool_use", "web_search_tool_result", "bash_20250124"},
}
