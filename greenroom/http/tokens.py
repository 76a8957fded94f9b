"""POST /tokenize and /detokenize, and what the dialects' own counting routes share."""

from abc import abstractmethod
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct

from greenroom.errors import RequestError, checked
from greenroom.frontend.chats import Chat
from greenroom.frontend.generation import Delta
from greenroom.frontend.requests import countable
from greenroom.http.exchange import Exchange, Json
from greenroom.http.replies import encode_json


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
        count = 0
        ids, names = [], []
        for run in tokenizer.encode_in_runs(countable(text), special):
            count += len(run)
            ids.append(_items_of(run))
            if own.return_token_strs:
                names.append(_items_of([tokenizer.backend.id_to_token(token) for token in run]))
        self._reply = {
            "count": count,
            "max_model_len": self.maker.model.max_len,
            "tokens": _list_of(ids),
            "token_strs": _list_of(names) if own.return_token_strs else None,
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
        self._count = self.maker.tokenizer.count(countable(text))

    def whole(self, deltas: list[Delta]) -> Json:
        return {"input_tokens": self._count}


def _items_of(run: list[Any]) -> bytes:
    """As JSON without its brackets. Millions of tokens would take gigabytes as Python's objects."""
    return encode_json(run)[1:-1]


def _list_of(runs: list[bytes]) -> Raw:
    return Raw(b"[%b]" % b",".join(filter(None, runs)))
