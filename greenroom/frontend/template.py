"""Chats to text, through the model's template."""

import contextlib
import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError, RequestError
from greenroom.frontend.chat.abilities import Abilities
from greenroom.frontend.chat.controls import ControlTokens, with_mentions_broken
from greenroom.frontend.chat.coverage import first_missing, has_tools, numbered
from greenroom.frontend.chat.fitting import fit
from greenroom.frontend.chat.harmony import write_harmony
from greenroom.frontend.chat.history import Json, Message, count_opening, history_of
from greenroom.frontend.chat.probes import probe
from greenroom.frontend.chat.time_limit import time_limit
from greenroom.frontend.chat.tools import described, flattened, listing, with_keyword_parameters_told
from greenroom.frontend.chat.writer import Writer
from greenroom.frontend.chats import Chat
from greenroom.frontend.formats import OutputFormat
from greenroom.frontend.tokenizer import Tokenizer

UNREADABLE_CALLS = (
    "The chat template shows tools, but the model writes its calls in a format that Greenroom cannot read. "
    "`tools` are refused unless `tool_choice` forces a call; --tool-call-parser can name the format"
)


class ChatTemplate:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer) -> None:
        self._pretrained = tokenizer.pretrained
        self._defaults = config.default_chat_template_kwargs or {}
        if config.chat_template:
            self._pretrained.chat_template = _read_template(config.chat_template)
        self._reserved = inspect.signature(self._pretrained.apply_chat_template).parameters.keys()
        if reserved := self._reserved & self._defaults.keys():
            raise ConfigError(f"--default-chat-template-kwargs cannot set {min(reserved)}")

        self.format = OutputFormat(
            self._apply,
            tokenizer.added_tokens,
            config.tool_call_parser,
            config.reasoning_parser,
            response_template=getattr(self._pretrained, "response_template", None),
        )
        self.marker_ids = {key for text, key in tokenizer.added_tokens.items() if text in self.format.markers}
        template = self._pretrained.chat_template or ""
        source = "".join(template.values()) if isinstance(template, dict) else template
        self._as_text = ControlTokens(tokenizer, source, self.marker_ids).as_text
        self._without_tools = probe(self._apply, self.format, with_tools=False)
        self._with_tools = probe(self._apply, self.format, with_tools=True)

    @property
    def warning(self) -> str | None:
        """What the operator should hear at the start."""
        is_unreadable = self._pretrained.chat_template and self._with_tools.tools and not self.format.readable
        return UNREADABLE_CALLS if is_unreadable else None

    def render(self, chat: Chat) -> str:
        """The only control tokens in the result are the template's own: those in the chat are broken by `BREAKER`."""
        abilities = self._with_tools if chat.tools else self._without_tools
        self._check(chat, abilities)
        history = self._history(chat)
        tools = self._as_text([described(offer.function) for offer in chat.tools])
        if tools and chat.forces_call and not abilities.tools:
            history.insert(count_opening(history), listing(tools))
        if not abilities.keyword_parameters:
            tools = list(map(with_keyword_parameters_told, tools))
        with time_limit(history):
            return self._write_with_retries(chat, history, tools, abilities)

    def _history(self, chat: Chat) -> list[Message]:
        history = history_of(chat.messages, self._as_text)
        closer = self.format.think_closer
        for message in history:
            # Templates take all that stands before this tag for reasoning, and drop it.
            if closer and message.role == "assistant":
                message.texts = [with_mentions_broken(text, closer) for text in message.texts]
        return history

    def _write_with_retries(self, chat: Chat, history: list[Message], tools: list[Json], abilities: Abilities) -> str:
        try:
            return self._write(chat, history, tools, abilities)
        except RequestError:
            # No probe foresees every schema and every history, so plainer forms get a try.
            lenient = replace(abilities, blank=" ")
            retries = (tools, lenient), (list(map(flattened, tools)), lenient), (tools, abilities.plainest())
            for plain_tools, plain_abilities in retries:
                with contextlib.suppress(RequestError):
                    return self._write(chat, history, plain_tools, plain_abilities)
            raise

    def _write(self, chat: Chat, history: list[Message], tools: list[Json], abilities: Abilities) -> str:
        writer = Writer(self._apply, self.format, abilities)
        options = self._options(chat)
        try:
            if abilities.is_harmony:
                answer = self._as_text(chat.response_format.described()) if chat.response_format else None
                return write_harmony(writer, history, tools, answer, **options)
            fitted = fit(history, abilities, self.format, awaits_reply=chat.add_generation_prompt)
            prompt = writer.write(fitted, tools, **options)
            shown = tools if abilities.tools else []
            missing = first_missing(prompt, fitted, shown)
            if missing and has_tools(prompt, shown):
                # Templates also edit text on purpose, as when they take `/no_think` out. Plain words tell which it is.
                plain_words = numbered(fitted)
                missing = first_missing(writer.write(plain_words, tools, **options), plain_words, shown)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The chat template refused the messages: {str(error)[:500]}", "messages") from error
        if missing:
            raise RequestError(f"The model's chat template leaves out {missing}; see --chat-template", "messages")
        return prompt

    def _options(self, chat: Chat) -> Json:
        """The arguments of `apply_chat_template`, besides the messages and the tools."""
        options: Json = {
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
            "documents": self._as_text(chat.documents or None),
        }
        if effort := chat.reasoning_effort:
            options |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return options | self._as_text(chat.chat_template_kwargs)

    def _apply(self, messages: list[Json], tools: Any, add_generation_prompt: bool, /, **variables: Any) -> str:
        return self._pretrained.apply_chat_template(
            messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **self._defaults | variables,
        )

    def _check(self, chat: Chat, abilities: Abilities) -> None:
        if not self._pretrained.chat_template:
            problem = "The model has no chat template. Use completions, or start with --chat-template"
            raise RequestError(problem, "messages")
        if chat.add_generation_prompt and chat.continue_final_message:
            problem = "`continue_final_message` needs `add_generation_prompt` to be false"
            raise RequestError(problem, "continue_final_message")
        if reserved := self._reserved & chat.chat_template_kwargs.keys():
            raise RequestError(f"`chat_template_kwargs` cannot set `{min(reserved)}`", "chat_template_kwargs")
        if chat.documents and not abilities.documents:
            raise RequestError(_no_place_for("documents"), "documents")
        if chat.tools and chat.tool_choice == "auto":
            if not abilities.tools:
                raise RequestError(_no_place_for("tools"), "tools")
            if not self.format.readable:
                raise RequestError(UNREADABLE_CALLS, "tools")


def _no_place_for(field: str) -> str:
    return f"The model's chat template has no place for `{field}`; see --chat-template"


def _read_template(file_or_text: str) -> str:
    if "{" in file_or_text and not os.path.exists(file_or_text):
        return file_or_text
    try:
        return Path(file_or_text).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read --chat-template: {error}") from None
