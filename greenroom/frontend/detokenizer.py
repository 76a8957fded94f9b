"""Tokens to text as they come, and stop strings."""

from bisect import bisect_right
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from greenroom.frontend.tokenizer import REPLACEMENT, Tokenizer

CONTEXT_TOKENS = 4
MOST_HELD_TOKENS = 64  # held tokens are decoded again at each step, and broken bytes would be held for ever


class Detokenizer:
    """Gives out whole characters only."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: frozenset[int]) -> None:
        self._backend = tokenizer.backend
        self._skipped = skipped
        self._held: list[int] = []
        # The prompt's end decides whether the first token starts with a space.
        context = [token for token in prompt[-CONTEXT_TOKENS:] if token not in self._skipped]
        self._stream = DecodeStream(ids=tokenizer.anchor if REPLACEMENT in self._decode(context) else context)

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._held.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # a broken byte changed how earlier ones decode; the library has no type for this
            return self.flush()
        if text is None:
            return self.flush() if len(self._held) > MOST_HELD_TOKENS else ""
        self._held.clear()
        return text

    def flush(self) -> str:
        if not self._held:
            return ""
        text, self._held, self._stream = self._decode(self._held), [], DecodeStream()
        return text

    def _decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)


class StopScanner:
    """Holds back text for as long as it could be the start of a stop string.

    It runs on the event loop for each token, so it has no loop in Python over the stop strings.
    """

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self._stops = tuple(sorted(stops))
        self._first_characters = {stop[0] for stop in stops}
        self._include_stop = include_stop
        self.held = ""

    def push(self, text: str, armed: bool) -> tuple[str, str | None]:
        """The text that is safe to send, and the stop string that ended it, if any. Unarmed, none does."""
        if not self.held and self._first_characters.isdisjoint(text):
            return text, None
        old = len(self.held)
        text = self.held + text
        # The first to be complete wins, so that token boundaries do not matter.
        for end in range(old + 1, len(text) + 1) if armed else ():
            if text.endswith(self._stops, 0, end):
                stop = max((one for one in self._stops if text.endswith(one, 0, end)), key=len)
                self.held = ""
                return text[: end if self._include_stop else end - len(stop)], stop
        cut = next((start for start in range(len(text)) if self._could_grow_into_a_stop(text[start:])), len(text))
        self.held = text[cut:]
        return text[:cut], None

    def _could_grow_into_a_stop(self, tail: str) -> bool:
        """In sorted order, the longer strings that begin with `tail` come right after it."""
        following = bisect_right(self._stops, tail)
        return following < len(self._stops) and self._stops[following].startswith(tail)
