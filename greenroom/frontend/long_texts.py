"""Tokenizes a long text in overlapping windows, since a tokenizer takes over 100 bytes of memory for each of its input.

Two windows are joined in the middle of their overlap, and only where both give the same tokens around that seam.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from tokenizers.models import Unigram

from greenroom.errors import RequestError
from greenroom.frontend.abandonment import stop_if_abandoned

WINDOW = 1 << 16  # characters, as are the rest
_LARGEST_WINDOW = 1 << 20
OVERLAP = 2048
_COMPARED = OVERLAP // 4  # on each side of the seam


class _Window:
    """Positions are the whole text's characters."""

    def __init__(self, backend: Any, text: str, start: int, size: int) -> None:
        stop_if_abandoned()
        self.start = start
        self.end = start + size
        # The batch call is the one that lets go of the GIL.
        (self._encoding,) = backend.encode_batch([text[start : self.end]], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def position_of(self, index: int) -> int:
        return self.start + self._encoding.token_to_chars(index)[0] if index < len(self.ids) else self.end

    def index_at(self, position: int) -> int:
        """That of the first token that starts there or later."""
        return bisect_left(range(len(self.ids)), position, key=self.position_of)

    def tokens_around(self, seam: int) -> list[tuple[int, int]]:
        indices = range(self.index_at(seam - _COMPARED), self.index_at(seam + _COMPARED))
        return [(self.ids[index], self.position_of(index)) for index in indices]


def encode_in_windows(backend: Any, text: str) -> Iterator[list[int]]:
    """Runs of ids, without the tokenizer's special tokens around them."""
    current = _Window(backend, text, 0, WINDOW)
    done = 0  # characters whose tokens have been given
    while current.end < len(text):
        seam = current.end - OVERLAP // 2
        # In a run of digits or of one letter, the tokens depend on where the run starts. So start where a token does.
        token_start = current.position_of(current.index_at(current.end - OVERLAP))
        start = token_start if token_start < seam - _COMPARED else current.end - OVERLAP
        following = _Window(backend, text, start, WINDOW)
        if _agree(backend, current.tokens_around(seam), following.tokens_around(seam)):
            yield current.ids[current.index_at(done) : current.index_at(seam)]
            current = following
            done = seam
        elif (size := 2 * (current.end - current.start)) <= _LARGEST_WINDOW:
            current = _Window(backend, text, current.start, size)
        else:
            raise RequestError(f"The text repeats itself for too long to be tokenized, from character {done:,} on")
    yield current.ids[current.index_at(done) :]


def _agree(backend: Any, tokens: list[tuple[int, int]], others: list[tuple[int, int]]) -> bool:
    """Unigram splits a repetitive run by where it ends too, which neither window may have seen."""
    is_repetitive = 0 < len({token for token, _ in tokens}) <= 8
    return tokens == others and not (is_repetitive and isinstance(backend.model, Unigram))
