"""Tokens to text as they come, and stop strings."""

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
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self.held = ""
        self._matched = [0] * len(stops)  # for each, how many of its first characters the text ends with

    def push(self, text: str, armed: bool) -> tuple[str, str | None]:
        """The text that is safe to send, and the stop string that ended it, if any. Unarmed, none does."""
        old, text = len(self.held), self.held + text
        found = [(text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops if armed]
        if matches := [(start + len(stop), start, stop) for start, stop in found if start >= 0]:
            end, start, stop = min(matches)  # the first to be complete, so that token boundaries do not matter
            self.held = ""
            return text[: end if self._include_stop else start], stop
        self._matched = [
            _matched_length(text, stop, old - matched) for stop, matched in zip(self._stops, self._matched, strict=True)
        ]
        cut = len(text) - max(self._matched)
        self.held = text[cut:]
        return text[:cut], None


def _matched_length(text: str, stop: str, earliest: int) -> int:
    """A start before `earliest` has been ruled out already, so each character is tried as one only once."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return 0 if start < 0 else len(text) - start
