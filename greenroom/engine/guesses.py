"""A sequence's likely next tokens, and how likely each is to be right if those before it are."""

import itertools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator

LONGEST_MATCH = 16  # longer ones are alike
FIRST_ODDS = (0.2, 0.3, 0.6, 0.8, 0.9)  # by a match's length: 1, 2 or 3, 4 to 7, and so on
OWN_RATE, COMMON_RATE = 0.1, 0.02


class Guesser(ABC):
    def __init__(self, common_odds: list[float]) -> None:
        """A sequence starts from what the others have shown, and soon goes by its own record."""
        self._common_odds, self._odds = common_odds, list(common_odds)

    @abstractmethod
    def chances(self, tokens: "array[int]", reach: int) -> Iterator[float]:
        """For each token of a draft. It may look back over `reach` tokens."""

    def draft(self, tokens: "array[int]", count: int) -> list[int]:
        """Empty if the worker makes it."""
        return []

    def note(self, drafted: int, accepted: int) -> None:  # noqa: B027 (optional)
        pass

    def _learn(self, kind: int, right: bool) -> None:
        self._odds[kind] += OWN_RATE * (right - self._odds[kind])
        self._common_odds[kind] += COMMON_RATE * (right - self._common_odds[kind])


class ModelGuesser(Guesser):
    def chances(self, tokens: "array[int]", reach: int) -> Iterator[float]:
        self._odds[2] += 0.01 * max(0.0, FIRST_ODDS[3] - self._odds[2])  # or a bad run would end drafting for good
        return itertools.repeat(self._odds[2])

    def note(self, drafted: int, accepted: int) -> None:
        for index in range(min(drafted, accepted + 1)):
            self._learn(2, index < accepted)


class Lookup(Guesser):
    """Guesses that text which has come before goes on as it did then. It keeps its record even with no draft."""

    def __init__(self, common_odds: list[float], sizes: range) -> None:
        super().__init__(common_odds)
        self._sizes, self._text = sizes, bytearray()
        self._source = self._length = 0  # where the guess is, and how many tokens match before that

    def chances(self, tokens: "array[int]", reach: int) -> Iterator[float]:
        if news := tokens[len(self._text) // 4 :]:
            self._follow(tokens, news)
            self._text += news
            if self._length < self._sizes[0]:
                self._search(tokens, reach)
        return (self._odds[_kind(length)] for length in itertools.count(self._length)) if self._length else iter(())

    def draft(self, tokens: "array[int]", count: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(tokens[self._source : self._source + count]), count))

    def _follow(self, tokens: "array[int]", news: "array[int]") -> None:
        for token in news:
            if not self._length:
                return
            self._learn(_kind(self._length), right := tokens[self._source] == token)
            self._source, self._length = self._source + 1, self._length + 1 if right else 0

    def _search(self, tokens: "array[int]", reach: int) -> None:
        """For the latest of the longest matches. There is seldom any, so the shortest is looked for first."""
        text, end, size = self._text, len(self._text) - 4, max(self._sizes[-1], self._length + 1)
        while size <= self._sizes[0] and (at := text.rfind(text[-4 * size :], max(0, len(text) - 4 * reach), end)) >= 0:
            end = at + 4 * size - 1
            if at % 4 == 0:  # else it straddles tokens
                self._source = source = at // 4 + size
                while size < min(source, LONGEST_MATCH) and tokens[source - size - 1] == tokens[-size - 1]:
                    size += 1
                self._length, size = size, size + 1


def _kind(length: int) -> int:
    return min(length, LONGEST_MATCH).bit_length() - 1
