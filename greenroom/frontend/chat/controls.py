"""Keeps what a client wrote from becoming a control token, by putting `BREAKER` into it."""

import re
from collections.abc import Container
from typing import Any

from greenroom.frontend.tokenizer import BREAKER, Tokenizer

# What a template deletes from a text, such as `/no_think`. No probe could guess these words.
DELETION = re.compile(r"""replace\(\s*(['"])(?P<word>[^'"]+)\1\s*,\s*(''|"")\s*\)""")

BEFORE_MENTION = r"""[ `'"(]"""
AFTER_MENTION = r"""[ `'".,:;)]"""


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, source: str, marker_ids: Container[int]) -> None:
        """Some models' turn markers are not marked special. Tags such as <think> are text that users do write."""
        tokens = [
            text
            for text, key in tokenizer.added_tokens.items()
            if key in tokenizer.special_ids or (text[0] in "<[" and text in source and key not in marker_ids)
        ]
        tokens = [token for token in tokens if len(token) > 1]
        self._tokens = frozenset(tokens)
        self._longest = max(map(len, tokens), default=0)
        self._any_token = _any_of(tokens)
        self._any_first_character = _any_of(sorted({token[0] for token in tokens}))
        self._deleted_words = [match["word"] for match in DELETION.finditer(source)]
        self._any_deleted_word = _any_of(self._deleted_words)

    def as_text(self, value: Any) -> Any:
        """A JSON value, with all of its strings made safe."""
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_text(item) for item in value]
        if not isinstance(value, str):
            return value
        while self._any_token.search(value):  # one token may hold another
            value = self._any_token.sub(_broken, value)
        if self._deletions_make_a_token(value):
            value = self._any_first_character.sub(_broken, value)
        return self._with_safe_ends(value)

    def _deletions_make_a_token(self, text: str) -> bool:
        for _ in self._deleted_words:  # one deletion may make the word for the next
            text, count = self._any_deleted_word.subn("", text)
            if not count:
                return False
            if self._any_token.search(text):
                return True
        return False

    def _with_safe_ends(self, text: str) -> str:
        """Templates write names and keys as tags, so they would supply the brackets that half a token lacks."""
        _, bracket, ending = text[-self._longest :].rpartition("<")
        if bracket and f"<{ending}>" in self._tokens:
            text += BREAKER
        beginning = text[: self._longest].partition(">")[0]
        # A plain name is left alone: many a parameter is called `mask` or `image`.
        if f"<{beginning}>" in self._tokens and not text.isidentifier():
            text = BREAKER + text
        return text


def with_mentions_broken(text: str, tag: str) -> str:
    """A tag that stands in a sentence as a word does is only spoken of."""
    return re.sub(f"(?<={BEFORE_MENTION}){re.escape(tag)}(?={AFTER_MENTION})", _broken, text) if tag in text else text


def _broken(token: re.Match[str]) -> str:
    return token[0][0] + BREAKER + token[0][1:]


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")
