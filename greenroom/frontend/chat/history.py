"""A chat's messages in one form: arguments are decoded, and each result knows its call."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import jiter

from greenroom.errors import RequestError, parse_object
from greenroom.frontend.chats import ChatMessage, ToolCall, text_of

Json = dict[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool"]
WORD = re.compile(r"[^\W_]+")
WORD_REACH = 64  # characters at the end of a text, in which its last word is looked for


@dataclass(slots=True, eq=False)
class Call:
    name: str
    arguments: Json
    id: str
    index: int = 0  # counts the calls of the whole chat
    written: str | None = None  # the arguments as the client sent them, if it sent text
    is_mended: bool = False  # `written` is not a JSON object, so `arguments` only stands for it

    @property
    def arguments_text(self) -> str:
        return self.written or json.dumps(self.arguments, ensure_ascii=False)


@dataclass(slots=True)
class Message:
    role: Role
    texts: list[str] = field(default_factory=list)  # several after a merge; a list keeps merging linear
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    is_null: bool = True  # without text, its content is null rather than empty
    name: str | None = None
    answers: Call | None = None  # of a result; a stand-in if its call is not in the history

    @property
    def text(self) -> str:
        return "\n\n".join(self.texts)

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")


def history_of(messages: list[ChatMessage], as_text: Callable[[Any], Any]) -> list[Message]:
    """`as_text` breaks the control tokens in a value. All that the client wrote goes through it here."""
    history = list[Message]()
    ledger = _Ledger()
    for given in messages:
        if given.content is None and given.role not in ("assistant", "function"):
            raise RequestError(f"A {given.role} message needs `content`", "messages")
        if given.tool_calls and given.role != "assistant":
            raise RequestError(f"A {given.role} message cannot have `tool_calls`", "messages")
        texts = text_of(given.content), given.refusal
        reasoning = given.reasoning or given.reasoning_content
        message = Message(
            role="tool" if given.role == "function" else given.role,
            texts=[as_text(text) for text in texts if text],
            reasoning=[as_text(reasoning)] if reasoning else [],
            is_null=given.content is None,
            name=as_text(given.name),
        )
        if given.tool_calls:
            message.calls = [_decoded(call, as_text) for call in given.tool_calls]
            ledger.open(message.calls)
        if message.role == "tool":
            message.answers = ledger.answered(as_text(given.tool_call_id), message.name)
        history.append(message)
    return _with_whole_turns(history)


def _with_whole_turns(history: list[Message]) -> list[Message]:
    """Clients may send one turn as several messages. All that stands between calls and their results is one turn."""
    answered = {message.answers for message in history}
    joined = list[Message]()
    awaits_results = False
    for message in history:
        if awaits_results and message.role == "assistant":
            turn = joined[-1]
            turn.texts += message.texts
            turn.reasoning += message.reasoning
            turn.calls += message.calls
        else:
            joined.append(message)
            awaits_results = not answered.isdisjoint(message.calls)
    return joined


def count_opening(history: list[Message]) -> int:
    """How many system and developer messages stand before all others."""
    return next((index for index, message in enumerate(history) if not message.is_instruction), len(history))


def last_word(text: str) -> str:
    """A part of the text that trimming and quoting leave as it is. Empty if the text ends in no word."""
    words = WORD.findall(text[-WORD_REACH:])
    return words[-1] if words else ""


class _Ledger:
    """Pairs results with calls. Clients leave ids out, and some use the same id again and again."""

    def __init__(self) -> None:
        self._count = 0
        self._by_id = dict[str, deque[Call]]()
        self._unanswered = deque[Call]()  # of the latest turn with calls
        self._answered = set[Call]()

    def open(self, calls: list[Call]) -> None:
        by_id = defaultdict[str, deque[Call]](deque)
        for call in calls:
            call.index = self._count
            same_id = by_id[call.id]
            if same_id or not call.id:  # templates too pair by id
                call.id = f"call{call.index:05}"
            same_id.append(call)
            self._count += 1
        self._by_id.update(by_id)
        self._unanswered = deque(calls)

    def answered(self, call_id: str | None, name: str | None) -> Call:
        while self._unanswered and self._unanswered[0] in self._answered:
            self._unanswered.popleft()
        if call_id and (same_id := self._by_id.get(call_id)):
            call = same_id.popleft() if len(same_id) > 1 else same_id[0]
        elif self._unanswered and not call_id and name in (None, self._unanswered[0].name):
            call = self._unanswered[0]
        else:
            call = Call(name or "", {}, call_id or "unmatched")
        self._answered.add(call)
        return call


def _decoded(given: ToolCall, as_text: Callable[[Any], Any]) -> Call:
    function = given.call
    call = Call(as_text(function.name), {}, as_text(given.id or ""))
    if not (function.arguments and isinstance(function.arguments, str)):
        call.arguments = as_text(function.arguments or {})
        return call
    call.written = as_text(function.arguments)
    try:
        call.arguments = as_text(parse_object(function.arguments, "`arguments`"))
    except RequestError:
        call.arguments = as_text(_mended(function.arguments))
        call.is_mended = True
    return call


def _mended(written: str) -> Json:
    """An object for arguments that are none, such as those of a reply that was cut short. No text is lost."""
    try:
        begun = jiter.from_json(written.encode(), allow_inf_nan=False, partial_mode="trailing-strings")
        closed = json.dumps(begun, ensure_ascii=False)
        if last_word(written) == last_word(closed):
            return parse_object(closed, "`arguments`")
    except ValueError:
        pass
    return {"arguments": written}
