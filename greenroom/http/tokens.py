"""POST /tokenize and /detokenize, and what the dialects' own counting routes share."""

from abc import abstractmethod
from typing import Annotated

from msgspec import Meta, Struct

from greenroom.errors import RequestError, checked
from greenroom.frontend.chats import Chat
from greenroom.frontend.generation import Delta
from greenroom.frontend.requests import countable
from greenroom.http.exchange import Exchange, Json


class Text(Struct):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Tokens(Struct):
    tokens: Annotated[list[int], Meta(max_length=2_000_000)]


class Tokenize(Exchange):
    unsupported = {"chat_template": []}  # noqa: RUF012

    def translate(self, fields: Json) -> None:
        own, tokenizer = checked(fields, Text), self.maker.tokenizer
        if (own.prompt is None) != ("messages" in fields):
            raise RequestError("Give either `prompt` or `messages`", "prompt")
        text = self.maker.render(checked(fields, Chat)) if own.prompt is None else own.prompt
        special = own.prompt is not None if own.add_special_tokens is None else own.add_special_tokens
        tokens = tokenizer.encode(countable(text), special)
        names = list(map(tokenizer.backend.id_to_token, tokens)) if own.return_token_strs else None
        self._reply = {
            "count": len(tokens),
            "max_model_len": self.maker.model.max_len,
            "tokens": tokens,
            "token_strs": names,
        }

    def whole(self, deltas: list[Delta]) -> Json:
        return self._reply


class Detokenize(Exchange):
    def translate(self, fields: Json) -> None:
        tokens = checked(fields, Tokens).tokens
        self.maker.check_ids(tokens, "tokens")
        (self._text,) = self.maker.tokenizer.backend.decode_batch([tokens], skip_special_tokens=False)

    def whole(self, deltas: list[Delta]) -> Json:
        return {"prompt": self._text}


class TokenCount(Exchange):
    @abstractmethod
    def chat(self, fields: Json) -> Json: ...

    def translate(self, fields: Json) -> None:
        text = self.maker.render(checked(self.chat(fields), Chat))
        self._count = len(self.maker.tokenizer.encode(countable(text), add_special_tokens=False))

    def whole(self, deltas: list[Delta]) -> Json:
        return {"input_tokens": self._count}
