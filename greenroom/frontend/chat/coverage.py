"""Whether a prompt has all of a history, in order. It looks for one word of each piece, so it takes one pass."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from greenroom.frontend.chat.history import Call, Json, Message, count_opening, last_word


def first_missing(prompt: str, history: list[Message], tools: list[Json]) -> str | None:
    """Describes the first piece that the prompt lacks. Reasoning is not looked for: templates drop it on purpose."""
    if not has_tools(prompt, tools):
        return "`tools`"
    opening = count_opening(history)
    # Some templates move the system prompt, so its order counts apart from the conversation's.
    for messages in (history[:opening], history[opening:]):
        position = 0
        for word, piece in itertools.chain.from_iterable(map(_words, messages)):
            position = prompt.find(word, position)
            if position < 0:
                return piece
            position += len(word)
    return None


def has_tools(prompt: str, tools: list[Json]) -> bool:
    return all(last_word(tool["name"]) in prompt for tool in (*tools[:1], *tools[-1:]))


def numbered(history: list[Message]) -> list[Message]:
    """A history of the same shape, with a word of its own in place of each text and of each call's arguments."""
    words = (f"probe{number}x" for number in itertools.count())
    calls = dict[Call, Call]()
    messages = list[Message]()
    for message in history:
        for call in message.calls:
            word = next(words)
            written = f'{{"city": "{word}' if call.is_mended else None
            calls[call] = replace(call, arguments={"city": word}, written=written)
        twin = replace(message, texts=[next(words) for _ in message.texts])
        twin.calls = [calls[call] for call in message.calls]
        twin.answers = message.answers and calls.get(message.answers, message.answers)
        messages.append(twin)
    return messages


def _words(message: Message) -> Iterator[tuple[str, str]]:
    for text in message.texts:
        yield last_word(text), f"the text of a message of role `{message.role}`"
    for call in message.calls:
        yield last_word(call.name), "a tool call"
        for value in itertools.islice(call.arguments.values(), 1):  # only one, as some templates sort them
            if isinstance(value, str):
                yield last_word(value), "the arguments of a tool call"
