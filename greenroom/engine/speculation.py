"""Decides how many drafted tokens a step checks: as many as raise the tokens expected for each second."""

import itertools
import math
import operator
from collections import Counter

from greenroom.config import Speculation
from greenroom.engine.guesses import FIRST_ODDS, Guesser, Lookup, ModelGuesser
from greenroom.engine.sequence import Sequence

MOST_SEQUENCES = 64  # past this, guessing would cost the core more than it is likely to save
REACH = 1 << 16  # tokens that are searched in a step, over all sequences
LARGE_STEP = 32
USUAL_ROW = 1.25  # a decoding row's cost, over the best that a prefill's has been: it also needs logits
LEAST_GAIN = 1.04
LEAST_CHANCE = 0.05
WAIT_SECONDS = 0.0003  # that a worker idles when a plan needs the result before it
PATIENCE = 8  # steps after a good draft in which another is expected
FIRST_POWER, MOST_POWER = 0.25, 1.3


class StepCost:
    """A decoding step's seconds, as a power of its rows within each doubling. It learns from every such step."""

    def __init__(self) -> None:
        self._base, self._powers = 0.0, [FIRST_POWER] * 16
        self._row_seconds, self._most_rows = 0.0, 0  # a row's cost when arithmetic is the limit; the largest step
        self._sizes_seen, self._last_error = set[int](), 0.0

    def seconds(self, rows: int) -> float:
        """0 until a step has been seen."""
        return self._base and max(self._fitted(rows), min(rows, self._most_rows) * self._row_seconds)

    def observe_any(self, rows: int, seconds: float) -> None:
        if rows >= LARGE_STEP or self._row_seconds:
            self._row_seconds = min(self._row_seconds or math.inf, USUAL_ROW * seconds / rows)
            self._most_rows = max(self._most_rows, rows)

    def observe_decoding(self, sequences: int, rows: int, seconds: float) -> None:
        if rows not in self._sizes_seen:  # its graph had to be captured
            self._sizes_seen.add(rows)
            return
        if not self._base:
            self._base = 1.0
            self._base = seconds / self._fitted(rows)
        own_error = math.log2(seconds / self._fitted(rows))
        # Anything can hold up one step, so it takes two slow ones to count.
        error, self._last_error = min(own_error, max(0.1, self._last_error)), own_error
        low, high = math.log2(sequences), math.log2(rows)
        # Only a plain step shows the base. Without one it sinks, until a plain step looks worth taking.
        self._base *= 2 ** (0.3 * error if rows == sequences else -0.002)
        for doubling, power in enumerate(self._powers):
            if (share := min(high, doubling + 1) - max(low, doubling)) > 0:
                power += 0.5 * error * share / max(0.25, high - low)
            else:
                power += 0.001 * (FIRST_POWER - power)  # so that what seemed too dear is tried again
            self._powers[doubling] = max(0.02, min(MOST_POWER, power))

    def _fitted(self, rows: int) -> float:
        doublings, rest = divmod(math.log2(rows), 1)
        return self._base * 2 ** (sum(self._powers[: int(doublings)]) + rest * self._powers[int(doublings)])


class Speculator:
    def __init__(self, settings: Speculation, most_rows: int) -> None:
        self._settings, self._most_rows = settings, max(most_rows, 1 + settings.most_tokens)
        self.needs_tokens = settings.method == "ngram"  # on the host, so a plan cannot be made a step ahead
        self._odds, self.cost = list(FIRST_ODDS), StepCost()
        self.patience = 0
        self.counts = [0, 0, 0]  # drafts, their tokens, and those accepted

    def may_serve(self, sequences: int) -> bool:
        return 0 < sequences <= MOST_SEQUENCES

    def allot(self, sequences: list[Sequence], spare: int) -> Counter[Sequence]:
        """The drafts' lengths, for a step in which these sequences decode."""
        count, offers = len(sequences), list[tuple[float, Sequence]]()
        if not count or not (plain := self.cost.seconds(count)):
            return Counter()
        for sequence in sequences:
            most = min(self._settings.most_tokens, sequence.max_length - len(sequence.tokens) - sequence.promised - 1)
            chances = itertools.islice(self._guesser(sequence).chances(sequence.tokens, REACH // count), max(0, most))
            for chance in itertools.accumulate(chances, operator.mul):
                if chance < LEAST_CHANCE:
                    break
                offers.append((chance, sequence))
        offers.sort(key=operator.itemgetter(0), reverse=True)
        best, taken, expected = LEAST_GAIN * count / plain, 0, float(count)
        for extra, (chance, _) in enumerate(offers[: max(0, min(spare, self._most_rows - count))], 1):
            expected += chance
            if (rate := expected / (self.cost.seconds(count + extra) + self.needs_tokens * WAIT_SECONDS)) > best:
                best, taken = rate, extra
        return Counter(sequence for _, sequence in offers[:taken])

    def draft(self, sequence: Sequence, count: int) -> list[int]:
        return self._guesser(sequence).draft(sequence.tokens, count)

    def observe(self, yielding: int, drafted: int, rows: int, seconds: float) -> None:
        self.cost.observe_any(rows, seconds)
        if rows == yielding + drafted:
            self.cost.observe_decoding(yielding, rows, seconds)
        self.patience -= self.patience > 0

    def note(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._guesser(sequence).note(drafted, accepted)
        self.counts = [self.counts[0] + 1, self.counts[1] + drafted, self.counts[2] + accepted]
        self.patience = PATIENCE if accepted > 1 else self.patience

    def _guesser(self, sequence: Sequence) -> Guesser:
        if not sequence.guesser:
            sizes = self._settings.lookup_sizes
            sequence.guesser = Lookup(self._odds, sizes) if self.needs_tokens else ModelGuesser(self._odds)
        return sequence.guesser
