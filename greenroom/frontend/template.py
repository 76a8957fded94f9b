"""Chats to text, through the model's template."""

import contextlib
import inspect
import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError, RequestError
from greenroom.frontend.chats import Chat, ChatMessage, ToolCall, text_of
from greenroom.frontend.formats import OutputFormat
from greenroom.frontend.tokenizer import BREAKER, Tokenizer


class ChatTemplate:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer) -> None:
        self._pretrained, self._variables = tokenizer.pretrained, config.default_chat_template_kwargs or {}
        if config.chat_template:
            self._pretrained.chat_template = _read_template(config.chat_template)
        template = self._pretrained.chat_template or ""
        self._source = "".join(template.values()) if isinstance(template, dict) else template
        self.format = OutputFormat(
            self._source, tokenizer.added_tokens, config.tool_call_parser, config.reasoning_parser
        )
        self.marker_ids = {key for text, key in tokenizer.added_tokens.items() if text in self.format.markers}
        # Some models' turn markers are not marked special. Tags such as <think> are text that users do write.
        controls = [
            text
            for text, key in tokenizer.added_tokens.items()
            if key in tokenizer.special_ids or (text[0] in "<[" and text in self._source and key not in self.marker_ids)
        ]
        self._controls = re.compile("|".join(re.escape(text) for text in controls if len(text) > 1) or "(?!)")
        self._reserved = inspect.signature(self._pretrained.apply_chat_template).parameters.keys()
        if reserved := self._reserved & self._variables.keys():
            raise ConfigError(f"--default-chat-template-kwargs cannot set {min(reserved)}")

    def render(self, chat: Chat) -> str:
        """The only control tokens in the result are the template's own: those in the chat are broken by `BREAKER`."""
        self._check(chat)
        effort, variables = chat.reasoning_effort, dict(self._variables)
        if effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        names = {call.id: call.function.name for message in chat.messages for call in message.tool_calls or ()}
        given = {
            "tools": [{"type": "function", "function": _described(offer.function)} for offer in chat.tools] or None,
            "documents": chat.documents or None,
        }
        try:
            return self._pretrained.apply_chat_template(
                [self._message(message, names) for message in chat.messages],
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **variables | self._as_text(given | chat.chat_template_kwargs),
            )
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The chat template refused the messages: {str(error)[:500]}", "messages") from error

    def _check(self, chat: Chat) -> None:
        if not self._source:
            problem = "The model has no chat template. Use completions, or start with --chat-template"
            raise RequestError(problem, "messages")
        if chat.add_generation_prompt and chat.continue_final_message:
            problem = "`continue_final_message` needs `add_generation_prompt` to be false"
            raise RequestError(problem, "continue_final_message")
        if reserved := self._reserved & chat.chat_template_kwargs.keys():
            raise RequestError(f"`chat_template_kwargs` cannot set `{min(reserved)}`", "chat_template_kwargs")
        for field, used in (("tools", chat.tools and chat.tool_choice == "auto"), ("documents", chat.documents)):
            if used and field not in self._source:
                raise RequestError(f"The model's chat template has no place for `{field}`; see --chat-template", field)

    def _message(self, message: ChatMessage, tool_names: dict[str | None, str]) -> dict[str, Any]:
        if message.content is None and message.role != "assistant":
            raise RequestError(f"A {message.role} message needs `content`", "messages")
        role = "system" if message.role == "developer" and "developer" not in self._source else message.role
        content, calls = text_of(message.content), [_call(call) for call in message.tool_calls or ()]
        optional = {
            "name": message.name or (message.tool_call_id and tool_names.get(message.tool_call_id)),
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id,
            **dict.fromkeys(
                ("reasoning", "reasoning_content", "thinking"), message.reasoning or message.reasoning_content
            ),
        }
        if content and calls:
            del optional["thinking"]  # gpt-oss's template refuses all three at once
        shown = self._as_text({"role": role, "content": content} | {key: own for key, own in optional.items() if own})
        if calls and "tool_calls" not in self._source:  # such a template expects them as the model wrote them
            functions = [call["function"] for call in shown["tool_calls"]]
            shown["content"] += self.format.call_opener + json.dumps(functions, ensure_ascii=False)
        return shown

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._as_text(item) for item in value]
        while isinstance(value, str) and self._controls.search(value):  # one token may hold another
            value = self._controls.sub(lambda token: token[0][0] + BREAKER + token[0][1:], value)
        return value


def _described(tool: Any) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}


def _call(call: ToolCall) -> dict[str, Any]:
    arguments: Any = call.function.arguments or {}
    if isinstance(arguments, str):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):  # a reply may have been cut short
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
    return {"id": call.id or "", "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _read_template(file_or_text: str) -> str:
    if "{" in file_or_text and not os.path.exists(file_or_text):
        return file_or_text
    try:
        return Path(file_or_text).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read --chat-template: {error}") from None
