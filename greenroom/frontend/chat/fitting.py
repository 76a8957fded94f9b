"""Reshapes a history into one that the template holds, and leaves alone what it holds already.

What becomes of a message depends only on the messages before it, and on the results of its own calls. So a
conversation that grows keeps the beginning of its prompt, and the prefix cache keeps working.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from greenroom.frontend.chat.abilities import Abilities, Kind
from greenroom.frontend.chat.history import Call, Message, count_opening
from greenroom.frontend.formats import OutputFormat


def fit(history: list[Message], abilities: Abilities, form: OutputFormat, awaits_reply: bool) -> list[Message]:
    messages = _with_known_roles(_with_accepted_beginning(history, abilities), abilities)
    messages = _with_results_in_order(messages, abilities)
    if not abilities.calls:
        messages = (_with_calls_as_text(message, form) for message in messages)
    elif not abilities.parallel_calls:
        messages = one_call_at_a_time(messages)
    if abilities.text_with_calls == "apart":
        messages = _with_text_apart(messages)
    sequence = _Sequence(abilities)
    for message in messages:
        sequence.add(message)
    if awaits_reply:
        sequence.bridge("end")
    if abilities.opening_needs_last_user:
        return _with_opening_in_last_question(sequence.messages)
    return sequence.messages


def one_call_at_a_time(messages: Iterable[Message]) -> Iterator[Message]:
    """Each call becomes a turn of its own, with its result straight after it."""
    for turn, results in _turns(messages):
        by_call: dict[Call | None, list[Message]] = {call: [] for call in turn.calls}
        strays = list[Message]()
        for result in results:
            by_call.get(result.answers, strays).append(result)
        yield replace(turn, calls=turn.calls[:1])
        for position, call in enumerate(turn.calls):
            if position:
                yield Message("assistant", calls=[call])
            yield from by_call[call]
        yield from strays


def _turns(messages: Iterable[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it has calls."""
    turns = list[tuple[Message, list[Message]]]()
    for message in messages:
        if message.role == "tool" and turns and turns[-1][0].calls:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _with_accepted_beginning(history: list[Message], abilities: Abilities) -> list[Message]:
    count = count_opening(history)
    opening = history[:count]
    rest = history[count:]
    if not abilities.opening:
        opening = list(map(_as_users, opening))
    if abilities.needs_user and rest and not any(message.role == "user" for message in (*opening, *rest)):
        opening.append(Message("user"))
    return opening + rest


def _with_known_roles(history: list[Message], abilities: Abilities) -> Iterator[Message]:
    for index, message in enumerate(history):
        is_known = abilities.developer_later if index else abilities.developer_first
        yield replace(message, role="system") if message.role == "developer" and not is_known else message


def _with_results_in_order(messages: Iterable[Message], abilities: Abilities) -> Iterator[Message]:
    """Where a prompt has no ids, the model takes the first result for that of the first call."""
    for turn, results in _turns(messages):
        if not (abilities.calls and abilities.shows_result_ids):
            positions: dict[Call | None, int] = {call: position for position, call in enumerate(turn.calls)}
            results.sort(key=lambda result: positions.get(result.answers, len(positions)))
        yield turn
        yield from results


def _with_calls_as_text(message: Message, form: OutputFormat) -> Message:
    if not message.calls:
        return message
    written = form.write_calls([(call.name, call.arguments) for call in message.calls])
    return replace(message, texts=[*message.texts, written], calls=[])


def _with_text_apart(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message.texts and message.calls:
            yield replace(message, calls=[])
            yield Message("assistant", calls=message.calls)
        else:
            yield message


def _with_opening_in_last_question(messages: list[Message]) -> list[Message]:
    """That is where the template itself put it while that question was the last message."""
    opening = count_opening(messages)
    questions = [message for message in messages if message.role == "user"]
    if not questions or messages[-1].role == "user":
        return messages
    questions[-1].texts[:0] = [text for message in messages[:opening] for text in message.texts]
    return messages[opening:]


class _Sequence:
    """Takes messages one by one, and mends each step from one to the next that the template refuses."""

    def __init__(self, abilities: Abilities) -> None:
        self.messages = list[Message]()
        self._abilities = abilities
        self._last: Kind = "start"
        self._open_calls = set[Call]()  # those whose results can come next

    def add(self, message: Message) -> None:
        kind = self._kind_of(message)
        if message.answers in self._open_calls:
            self._open_calls.remove(message.answers)
            self._append(message, kind)
        elif self._abilities.allows(self._last, kind) or (self._last, kind) == ("start", "opening"):
            self._append(message, kind)
        elif self._can_merge(kind):
            self._merge(message, kind)
        elif kind == "system" and not message.texts:
            return  # it says nothing, and needs no turn of the user's
        elif kind in ("system", "result"):
            self.add(_as_users(message))
        else:
            self.bridge(kind)
            self._append(message, kind)

    def bridge(self, kind: Kind) -> None:
        """Add an empty message, if the template needs one before a message of this kind."""
        allows = self._abilities.allows
        if allows(self._last, kind):
            return
        for role in ("user", "assistant"):
            if allows(self._last, role) and allows(role, kind):
                self._append(Message(role), role)
                return

    def _kind_of(self, message: Message) -> Kind:
        if message.is_instruction:
            return "opening" if self._last in ("start", "opening") else "system"
        if message.role == "assistant":
            return "calls" if message.calls else "assistant"
        return "user" if message.role == "user" else "result"

    def _can_merge(self, kind: Kind) -> bool:
        if (self._last, kind) == ("assistant", "calls"):
            return self._abilities.text_with_calls != "apart"
        return kind == self._last and kind not in ("calls", "result")

    def _append(self, message: Message, kind: Kind) -> None:
        # With lists of its own, which a merge may extend.
        self.messages.append(replace(message, texts=[*message.texts], reasoning=[*message.reasoning]))
        self._note(message, kind)

    def _merge(self, message: Message, kind: Kind) -> None:
        last = self.messages[-1]
        last.texts += message.texts
        last.reasoning += message.reasoning
        last.calls = message.calls
        self._note(message, kind)

    def _note(self, message: Message, kind: Kind) -> None:
        self._last = kind
        if kind != "result":
            self._open_calls = set(message.calls)


def _as_users(message: Message) -> Message:
    if message.answers is None:
        return Message("user", message.texts)
    return Message("user", [f"Result of {message.answers.name or 'a tool'}:\n{message.text}"])
