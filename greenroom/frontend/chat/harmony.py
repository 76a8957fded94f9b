"""Conversations in gpt-oss's Harmony format, as https://github.com/openai/harmony specifies it.

The published template writes the system message and the tools well, so it still does. Of the rest it drops later
instructions and all but a turn's first call, quotes results, and takes a turn's text for reasoning.
"""

import json
from collections.abc import Iterator
from typing import Any

from greenroom.frontend.chat.fitting import one_call_at_a_time
from greenroom.frontend.chat.history import Json, Message, count_opening
from greenroom.frontend.chat.writer import Writer

USER_START = "<|start|>user<|message|>"
DEVELOPER_START = "<|start|>developer<|message|>"
ASSISTANT_START = "<|start|>assistant"
END = "<|end|>"


def write_harmony(
    writer: Writer,
    history: list[Message],
    tools: list[Json],
    answer: Json | None,
    /,
    add_generation_prompt: bool,
    continue_final_message: bool,
    **variables: Any,
) -> str:
    """`answer` has the name, description and schema of the response format."""
    opening = count_opening(history)
    instructions = Message("system", [text for message in history[:opening] for text in message.texts])
    head = writer.write([instructions, Message("user")], tools, **variables).rpartition(USER_START)[0]
    if answer:
        head = _with_response_format(head, answer)

    messages = list(one_call_at_a_time(history[opening:]))
    # Reasoning is kept only until the answer that it led to. The last message of an open-ended prompt keeps its own.
    finished = messages if add_generation_prompt else messages[:-1]
    last_answer = max((index for index, message in enumerate(finished) if _is_answer(message)), default=-1)
    pieces = [piece for index, message in enumerate(messages) for piece in _written(message, index > last_answer)]
    prompt = head + "".join(pieces)
    if add_generation_prompt:
        return prompt + ASSISTANT_START
    if continue_final_message:
        return prompt.removesuffix(END)
    return prompt.removesuffix(END) + "<|return|>" if messages and _is_answer(messages[-1]) else prompt


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.calls


def _written(message: Message, with_reasoning: bool) -> Iterator[str]:
    if message.is_instruction:
        yield f"{DEVELOPER_START}# Instructions\n\n{message.text}{END}"
    elif message.role == "user":
        yield f"{USER_START}{message.text}{END}"
    elif message.answers:
        author = f"functions.{message.answers.name or 'unknown'}"
        yield f"<|start|>{author} to=assistant<|channel|>commentary<|message|>{message.text}{END}"
    else:
        for reasoning in message.reasoning if with_reasoning else ():
            yield f"{ASSISTANT_START}<|channel|>analysis<|message|>{reasoning}{END}"
        if not message.calls:
            yield f"{ASSISTANT_START}<|channel|>final<|message|>{message.text}{END}"
        elif message.texts:  # a preamble
            yield f"{ASSISTANT_START}<|channel|>commentary<|message|>{message.text}{END}"
        for call in message.calls:
            header = f"{ASSISTANT_START}<|channel|>commentary to=functions.{call.name} <|constrain|>json"
            yield f"{header}<|message|>{call.arguments_text}<|call|>"


def _with_response_format(head: str, answer: Json) -> str:
    """It ends the developer message."""
    lines = ["# Response Formats", "", f"## {answer['name']}", ""]
    lines += (f"// {line}" for line in answer["description"].splitlines())
    lines.append(json.dumps(answer["schema"], ensure_ascii=False, separators=(",", ":")))
    head = head.removesuffix(END).rstrip("\n") + "\n\n" if DEVELOPER_START in head else head + DEVELOPER_START
    return head + "\n".join(lines) + END
