"""Generated histories, their bodies in each dialect, and what a prompt must have of them."""

import itertools
import json
from dataclasses import dataclass, field

DIALECTS = "chat", "responses", "messages"


@dataclass
class Call:
    id: str
    name: str
    value: str  # of its one argument
    result: str | None
    is_cut: bool = False

    @property
    def written(self):
        whole = json.dumps({"port": self.value}, ensure_ascii=False)
        return whole[:-2] if self.is_cut else whole


@dataclass
class Turn:
    role: str
    text: str
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    no_text: str | None = None  # the content of a chat's message that has only calls
    is_reversed: bool = False  # the results came back in the other order

    @property
    def answered(self):
        return [call for call in self.calls if call.result is not None][:: -1 if self.is_reversed else 1]


@dataclass
class History:
    turns: list[Turn]
    tools: list[str]


class Author:
    """Every text that it writes is unlike all others."""

    def __init__(self, rng):
        self.rng, self.numbers = rng, itertools.count(100)

    def text(self):
        number = next(self.numbers)
        return f"Grüße {number}, and then some more of w{number}z"

    def call(self, name, is_cut=False):
        number = next(self.numbers)
        call_id = self.rng.choice([f"call_{number}_aB3dE5fG7hI9", f"toolu_01{number}", f"abcdef{number}"])
        return Call(call_id, name, f"Oslo{number}z", self.text(), is_cut)

    def agents_usual(self):
        """Instructions, a question, two rounds of calls, an answer, and another question with a round of its own."""
        text = self.text
        turns = [
            Turn("system", text()),
            Turn("developer", text()),
            Turn("user", text()),
            Turn("assistant", text(), text(), [self.call("find_ship"), self.call("book_berth")]),
            Turn("assistant", "", text(), [self.call("find_ship")]),
            Turn("assistant", text(), text()),
            Turn("user", text()),
            Turn("assistant", text(), "", [self.call("book_berth")]),
        ]
        return History(turns, ["find_ship", "book_berth"])

    def any_legal(self):
        rng = self.rng
        tools = rng.choice([[], ["find_ship"], ["find_ship", "book_berth", "list-tides"]])
        roles = rng.choices(["system", "developer", "user", "assistant"], [2, 1, 5, 6], k=rng.randint(1, 8))
        return History([self.assistants(tools) if role == "assistant" else self.plain(role) for role in roles], tools)

    def plain(self, role):
        return Turn(role, self.text() if self.rng.random() < 0.95 else "")

    def assistants(self, tools):
        rng = self.rng
        turn = Turn("assistant", rng.choice([self.text(), self.text(), ""]), rng.choice([self.text(), ""]))
        turn.calls = [self.call(rng.choice(tools or ["find_ship"])) for _ in range(rng.choice([0, 0, 1, 1, 2, 3]))]
        turn.no_text = rng.choice([None, ""])
        turn.is_reversed = rng.random() < 0.2
        if turn.calls and rng.random() < 0.25:  # a reply that was cut short; the client may have no result for it
            turn.calls[-1].is_cut = True
            turn.calls[-1].result = rng.choice([None, self.text()])
        return turn


def body_of(history, dialect):
    return {"chat": _chat, "responses": _responses, "messages": _messages}[dialect](history)


def faults(prompt, history):
    """What the prompt lacks, or has out of order."""
    found = [f"no tool {name}" for name in history.tools if not all(text in prompt for text in _tool_texts(name))]
    opening = list(itertools.takewhile(lambda turn: turn.role in ("system", "developer"), history.turns))
    for turns in (opening, history.turns[len(opening) :]):  # a template may have its own place for the system prompt
        position = 0
        for turn in turns:
            try:
                position = _end_of(turn, prompt, position)
            except ValueError:
                return [*found, f"lost or out of order: {turn}"]
    return found


def _end_of(turn, prompt, position):
    """The text comes first. The calls are in order, and each result is after its call."""
    position = end = prompt.index(turn.text, position)
    for call in turn.calls:
        position = prompt.index(call.value, prompt.index(call.name, position))
        end = max(end, prompt.index(call.result or "", position))
    return end


def _tool_texts(name):
    return name, f"What {name} does", f"Where {name} looks"


def _function(name, key="parameters"):
    _, description, about_port = _tool_texts(name)
    properties = {"port": {"type": "string", "description": about_port}}
    schema = {"type": "object", "properties": properties, "required": ["port"]}
    return {"name": name, "description": description, key: schema}


def _chat(history):
    messages = []
    for turn in history.turns:
        messages.append(message := {"role": turn.role, "content": turn.text})
        if turn.reasoning:
            message["reasoning"] = turn.reasoning
        if turn.calls:
            message["content"] = turn.text or turn.no_text
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.written}}
                for call in turn.calls
            ]
        for call in turn.answered:
            messages.append({"role": "tool", "content": call.result, "name": call.name, "tool_call_id": call.id})
    tools = [{"type": "function", "function": _function(name)} for name in history.tools]
    return {"messages": messages, "tools": tools}


def _responses(history):
    items = []
    for turn in history.turns:
        if turn.reasoning:
            content = [{"type": "reasoning_text", "text": turn.reasoning}]
            items.append({"type": "reasoning", "id": "rs_1", "summary": [], "content": content})
        if turn.text or not turn.calls:
            kind = "output_text" if turn.role == "assistant" else "input_text"
            items.append({"role": turn.role, "content": [{"type": kind, "text": turn.text}]})
        for call in turn.calls:
            items.append({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.written})
        for call in turn.answered:
            items.append({"type": "function_call_output", "call_id": call.id, "output": call.result})
    body = {"input": items, "tools": [{"type": "function", **_function(name)} for name in history.tools]}
    if items[0].get("role") == "system" and len(items) > 1:
        body["instructions"] = items.pop(0)["content"][0]["text"]
    return body


def _messages(history):
    messages = []
    for turn in history.turns:
        blocks = [{"type": "thinking", "thinking": turn.reasoning, "signature": ""}] if turn.reasoning else []
        if turn.text:
            blocks.append({"type": "text", "text": turn.text})
        for call in turn.calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": {"port": call.value}})
        messages.append({"role": "system" if turn.role == "developer" else turn.role, "content": blocks})
        if turn.answered:
            results = [{"type": "tool_result", "tool_use_id": one.id, "content": one.result} for one in turn.answered]
            messages.append({"role": "user", "content": results})
    body = {"messages": messages, "tools": [_function(name, "input_schema") for name in history.tools]}
    if messages[0]["role"] == "system" and len(messages) > 1:
        body["system"] = messages.pop(0)["content"]
    return body


# What zod, pydantic and MCP servers write, and templates that walk a schema stumble over.
AWKWARD_SCHEMAS = [
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"type": ["string", "null"], "enum": ["a", None], "default": None},
    {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    {"oneOf": [{"type": "integer"}, {"const": "auto"}], "default": 3},
    {"$ref": "#/$defs/Port"},
    {"type": "array"},
    {"type": "array", "items": [{"type": "string"}, {"type": "number"}]},
    {"type": "array", "items": {"type": ["string", "number"]}},
    {"type": "object", "properties": {"items": {}, "type": {"type": "string"}}, "additionalProperties": True},
    {},
    True,
]
