"""Text and chats to tokens, and single tokens to bytes."""

import functools
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from greenroom.errors import ConfigError, RequestError

REPLACEMENT = "\ufffd"
BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None


class ChatMessage(msgspec.Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


class Chat(msgspec.Struct):
    messages: Annotated[list[ChatMessage], msgspec.Meta(min_length=1)]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False


class Tokenizer:
    def __init__(self, folder: str, chat_template: str | None) -> None:
        try:
            self.pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend = self.pretrained.backend_tokenizer
        except Exception as error:  # transformers has no one type for a missing or bad file
            raise ConfigError(f"Cannot load a tokenizer from {folder}: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.special_ids = {key for key, token in self.backend.get_added_tokens_decoder().items() if token.special}
        if chat_template:
            self.pretrained.chat_template = _read_template(chat_template)
        self.anchor = self.encode("a", add_special_tokens=False)[-1:]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that lets go of the GIL.
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def render(self, chat: Chat) -> str:
        template = self.pretrained.chat_template
        if not template:
            raise RequestError(
                "The model has no chat template. Use completions, or start with --chat-template", "messages"
            )
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError(
                "`continue_final_message` needs `add_generation_prompt` to be false", "continue_final_message"
            )
        messages = [msgspec.to_builtins(message) | {"content": _text_of(message)} for message in chat.messages]
        for message in messages:
            if message["role"] == "developer" and "developer" not in str(template):
                message["role"] = "system"
        try:
            return self.pretrained.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The chat template refused the messages: {error}", "messages") from error

    @functools.cache  # noqa: B019 (a tokenizer lives as long as its process)
    def token_bytes(self, token: int) -> bytes:
        """A token's own bytes, which need not be whole characters."""
        # After an anchor, because some decoders drop the space that the first token starts with.
        anchor, both = (
            self.backend.decode(ids, skip_special_tokens=False) for ids in (self.anchor, [*self.anchor, token])
        )
        text, piece = both.removeprefix(anchor), self.backend.id_to_token(token) or ""
        if REPLACEMENT in text and REPLACEMENT not in piece:
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(byte[1])
            if BYTE_OF.keys() >= set(piece):
                return bytes(map(BYTE_OF.__getitem__, piece))
        return text.encode()

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="backslashreplace")


def _text_of(message: ChatMessage) -> str:
    if not isinstance(message.content, list):
        if message.content is None and message.role != "assistant":
            raise RequestError(f"A {message.role} message needs `content`", "messages")
        return message.content or ""
    for part in message.content:
        if part.type != "text" or part.text is None:
            raise RequestError(
                f"Only text content is supported, not a part of type {part.type[:40]!r} without text", "messages"
            )
    return "\n".join(part.text or "" for part in message.content)


def _read_template(file_or_text: str) -> str:
    if "{" in file_or_text and not os.path.exists(file_or_text):
        return file_or_text
    try:
        return Path(file_or_text).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read --chat-template: {error}") from None
