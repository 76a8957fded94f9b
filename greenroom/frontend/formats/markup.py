"""A format's markup in a grammar. Parts of it may be tokens of their own, which no text matches."""

import re
from collections.abc import Mapping

from greenroom.frontend.formats.lark import Lark, either, literal

ANY_TEXT = "/(?s:.*)/"
LAYOUT = r"/\n{1,2}/?"


class Markup:
    def __init__(self, lark: Lark, added_tokens: Mapping[str, int]) -> None:
        self._lark = lark
        self._tokens = added_tokens
        longest_first = sorted(added_tokens, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})").split

    def exact(self, markup: str) -> str:
        parts = filter(None, self._split(markup))
        return " ".join(f"<[{self._tokens[part]}]>" if part in self._tokens else literal(part) for part in parts)

    def loose(self, markup: str) -> str:
        """With line breaks as the model likes them."""
        return f" {LAYOUT} ".join(map(self.exact, markup.split("\n")))

    def marker(self, marker: str) -> str:
        """For a place where free text could stand instead."""
        is_spelled = len(self._split(marker)) == 1
        return self._lark.rule(literal(marker), lazy=True) if is_spelled else self.exact(marker)

    def text_up_to(self, marker: str, text: str = ANY_TEXT) -> str:
        """The parser cannot tell a marker's token from its spelling, so here too the spelling counts."""
        spelled = self._lark.rule(f"{text} {literal(marker)}", lazy=True)
        before_token, *rest = self._split(marker)
        if not rest:
            return spelled
        if before_token:  # one lexeme with the text, which would otherwise take it
            text = self._lark.terminal(f"{text} {literal(before_token)}")
        return either([spelled, f"{text} {self.exact(''.join(rest))}"])
