"""Which tokens a sequence may take next: its grammar, its allowed ids and its bad words. This runs on the host."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from greenroom.messages import Admission, ModelInfo
from greenroom.models.hub import load_tokenizer
from greenroom.runner.grammars import SLOWEST_GRADE, Grammars, consume, grade_of, setup_of, traits_of
from greenroom.runner.lanes import Job, Lane
from greenroom.runner.slots import int32s

SLOW_SECONDS = 0.0005


class Bits(NamedTuple):
    """A bit for each token that may come. Logprobs are taken between the two."""

    grammar: np.ndarray | None
    words: np.ndarray | None

    def allow(self, token: int) -> bool:
        return all(bits is None or bits[token // 32] >> token % 32 & 1 for bits in self)


class Matcher:
    """A sequence's place in its grammar. What takes long is done in a thread, without the GIL, while steps go on."""

    def __init__(self, grammar: str, output: list[int], grammars: Callable[[], Grammars], lanes: list[Lane]) -> None:
        """`output` is the sequence's own list, which has each token before `take` is told of it."""
        self._grammar = grammar
        self._output = output
        self._grammars = grammars
        self._lanes = lanes
        self._compile_grade = traits_of(grammar).grade
        self._bits: np.ndarray | None = None
        self._slow = self._costly = False
        self._job = Job(lanes[self._compile_grade], grammar, self._begin)

    @property
    def pending(self) -> Future[None]:
        """Done once the next mask is ready. A mask that is likely to be quick is made here and now."""
        future = self._job.ask()
        if self._bits is None and future.done() and not future.cancelled() and not future.exception():
            if self._compiled.mask_grade:
                self._advance_later([])
            else:
                self._compute()
                if self._lexer_failed():
                    self._job = Job(self._lanes[self._compile_grade], self._grammar, self._begin_anew)
        return self._job.future

    def bits(self) -> np.ndarray:
        self.pending.result()
        assert self._bits is not None
        return self._bits

    def along(self, draft: list[int]) -> Iterator[np.ndarray]:
        """The bits now, and after each token, for as long as they come quickly."""
        yield self.bits()
        if self._slow:
            return
        ahead = self._matcher.deep_copy()
        for token in draft:
            started = time.thread_time()
            ahead.consume_token(token)
            bits = np.frombuffer(ahead.compute_bitmask(), np.int32)
            if ahead.is_error():
                return
            yield bits
            if time.thread_time() - started > SLOW_SECONDS:
                return

    def take(self, token: int) -> str:
        # Taking a token costs far less than its mask did. But it holds the GIL, so after a costly mask it is put off.
        put_off = [token] if self._costly else []
        had_no_mask = self._bits is not None and self._matcher.is_error()
        if had_no_mask or not (put_off or self._matcher.consume_token(token) or self._lexer_failed()):
            return f"The output's structure could not be kept: {self._matcher.get_error()[:300]}"
        self._bits = None
        if self._slow:
            self._advance_later(put_off)
        return ""

    def _begin(self) -> None:
        self._compiled = self._grammars().cached(self._grammar, self._compile_grade)
        self._start = self._compiled.start
        self._matcher = self._start.deep_copy()
        self._advance(self._output)

    def _begin_anew(self) -> None:
        self._compiled.renew(self._start)
        self._start = self._compiled.start
        self._matcher = self._start.deep_copy()
        consume(self._matcher, self._output)
        self._compute()

    def _advance_later(self, tokens: list[int]) -> None:
        self._job = Job(self._lanes[self._compiled.mask_grade], self._grammar, partial(self._advance, tokens))

    def _advance(self, tokens: list[int]) -> None:
        consume(self._matcher, tokens)
        self._compute()
        if self._lexer_failed():
            self._begin_anew()

    def _compute(self) -> None:
        started = time.thread_time()
        self._bits = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        seconds = time.thread_time() - started
        self._compiled.mask_grade = max(self._compiled.mask_grade, grade_of(seconds))
        self._costly = self._compiled.mask_grade > 0
        self._slow = self._costly or seconds > SLOW_SECONDS

    def _lexer_failed(self) -> bool:
        """That may be the doing of other sequences, or of tokens not taken, so an empty lexer is worth a try."""
        return self._matcher.get_error().startswith("lexer error")


class Mask:
    def __init__(
        self,
        output: list[int],
        matcher: Matcher | None,
        allowed: np.ndarray | None,
        phrases: list[list[int]],
        end_ids: list[int],
    ) -> None:
        """`allowed` has a bit for each token. No output may end with one of `phrases`."""
        self.matcher, self._output, self._allowed, self._end_ids = matcher, output, allowed, end_ids
        self._banned_after: dict[tuple[int, ...], list[int]] = {}
        for *start, last in phrases:
            self._banned_after.setdefault(tuple(start), []).append(last)
        self._lengths = set(map(len, self._banned_after))

    def along(self, draft: list[int]) -> list[Bits]:
        """For the next token, and for one after each token of the draft, as far as that could be right."""
        every = list[Bits]()
        for grammar in self.matcher.along(draft) if self.matcher else itertools.repeat(None):
            every.append(Bits(grammar, self._word_bits(draft[: len(every)])))
            if (
                len(every) > len(draft)
                or (token := draft[len(every) - 1]) in self._end_ids
                or not every[-1].allow(token)
            ):
                break
        return every

    def _word_bits(self, draft: list[int]) -> np.ndarray | None:
        starts = (tuple((self._output[-length:] + draft)[-length:]) for length in self._lengths)
        banned = [token for start in starts for token in self._banned_after.get(start, ())]
        return (
            self._allowed if self._allowed is None or not banned else self._allowed & ~_bits(banned, len(self._allowed))
        )

    def take(self, token: int) -> str:
        """Returns what is wrong, if the sequence cannot go on."""
        self._output.append(token)
        if not Bits(None, self._allowed).allow(token):
            return "No token is left that the request allows"
        return self.matcher.take(token) if self.matcher else ""


class MaskMaker:
    def __init__(self, info: ModelInfo) -> None:
        self._info, self._words = info, -(-info.vocab_size // 32)
        self._lanes = [Lane() for _ in range(SLOWEST_GRADE + 1)]

    def make(self, admission: Admission) -> Mask | None:
        guide, ids = admission.guide, admission.params.allowed_token_ids
        if not (guide or ids):
            return None
        output, words = (
            int32s(admission.tokens, 1)[0, admission.prompt_length :].tolist(),
            guide.bad_words if guide else [],
        )
        matcher = None
        if guide and guide.grammar:
            matcher = Matcher(guide.grammar, output, lambda: self._grammars, self._lanes)
        allowed = None
        if ids or words:
            allowed = ~_bits((word[0] for word in words if len(word) == 1), self._words)
            allowed &= _bits(ids, self._words) if ids else -1
        return Mask(output, matcher, allowed, [word for word in words if len(word) > 1], admission.end_ids)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(*setup_of(load_tokenizer(self._info.tokenizer_folder).backend_tokenizer, self._info))


def _bits(ids: Iterable[int], words: int) -> np.ndarray:
    chosen = np.zeros(32 * words, bool)
    chosen[list(ids)] = True
    return np.packbits(chosen, bitorder="little").view(np.int32)
