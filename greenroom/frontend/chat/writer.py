"""Hands a fitted history to the template, in the form that the template reads."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable
from typing import Any

from greenroom.frontend.chat.abilities import Abilities
from greenroom.frontend.chat.history import Call, Json, Message
from greenroom.frontend.formats import OutputFormat

Apply = Callable[..., str]  # the template: (messages, tools, add_generation_prompt, **variables)
REASONING_KEYS = "reasoning", "reasoning_content", "thinking"
SHORT_ID = re.compile("[a-zA-Z0-9]{9}")
# Goes before a call's name, with a message's number, to find that call in the prompt. No client can know it.
MARK = secrets.token_hex(16)


class Writer:
    def __init__(self, apply: Apply, form: OutputFormat, abilities: Abilities) -> None:
        self._apply = apply
        self._form = form
        self._abilities = abilities

    def write(
        self, history: list[Message], tools: list[Json], /, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        messages = [self._message(message) for message in history]
        offers = [{"type": "function", "function": tool} for tool in tools] or None
        if tools and self._abilities.tools_key:
            if messages[0]["role"] != "system":
                messages.insert(0, self._message(Message("system")))
            messages[0][self._abilities.tools_key] = json.dumps(tools, ensure_ascii=False)
        texts = self._take_texts(messages) if self._abilities.text_with_calls == "inserted" else {}
        prompt = self._apply(messages, offers, add_generation_prompt, **variables)
        return self._insert_texts(prompt, texts) if texts else prompt

    def _message(self, message: Message) -> Json:
        text = message.text
        if not (text or message.calls):
            text = self._abilities.blank
        content: Any = [{"type": "text", "text": text}] if self._abilities.wants_parts else text
        if message.calls and message.is_null and not text and self._abilities.null_content:
            content = None
        optional: Json = {
            "name": message.name or (message.answers and message.answers.name),
            "tool_calls": [self._call(call) for call in message.calls],
            "tool_call_id": message.answers and self._id(message.answers),
            **dict.fromkeys(REASONING_KEYS, "\n\n".join(message.reasoning)),
        }
        return {"role": message.role, "content": content} | {key: value for key, value in optional.items() if value}

    def _call(self, call: Call) -> Json:
        as_text = self._abilities.text_arguments if call.is_mended else not self._abilities.object_arguments
        function = {"name": call.name, "arguments": call.arguments_text if as_text else call.arguments}
        return {"id": self._id(call), "type": "function", "function": function}

    def _id(self, call: Call) -> str:
        if required := self._form.call_id(call.name, call.index):
            return required
        if self._abilities.any_id or SHORT_ID.fullmatch(call.id):
            return call.id
        return hashlib.sha256(call.id.encode()).hexdigest()[:9]

    def _take_texts(self, messages: list[Json]) -> dict[str, str]:
        """Takes out the text of each turn with calls, which the template would drop or misplace, and marks the turn."""
        texts = dict[str, str]()
        for number, message in enumerate(messages):
            if "tool_calls" in message and message["content"]:
                texts[str(number)] = message["content"]
                message["content"] = None if self._abilities.null_content else ""
                function = message["tool_calls"][0]["function"]
                function["name"] = f"{MARK}{number}x{function['name']}"
        return texts

    def _insert_texts(self, prompt: str, texts: dict[str, str]) -> str:
        """Puts each text where the model wrote it: before the marker that opens the turn's calls."""
        *marked, rest = re.split(rf"{MARK}(\d+)x", prompt)
        pieces = list[str]()
        for stretch, number in zip(marked[::2], marked[1::2], strict=True):
            before, opener, after = stretch.rpartition(self._form.call_opener)
            text = texts.pop(number, "") if opener else ""  # a result may repeat its call's name, mark and all
            pieces += before, text, opener, after
        return "".join(pieces) + rest
