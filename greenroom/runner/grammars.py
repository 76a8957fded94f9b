"""Compiles grammars. It needs no torch, so that the process that vets them starts quickly."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import msgspec
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from greenroom.messages import ModelInfo

# Work on grammars is sorted by its CPU time into grades, so that quick work never waits for slow work.
GRADE_SECONDS = 0.02, 0.2
SLOWEST_GRADE = len(GRADE_SECONDS)
CACHED_GRAMMARS = 64, 32, 8  # by grade: what is slow to compile is large too

# llguidance checks most limits at each token, where passing one ends a reply that has begun. Its defaults allow about
# 10 ms a token, which 499 optional properties exceed. The size of a schema already bounds its cost for each token.
SCHEMA_LIMITS = LLParserLimits(
    max_items_in_row=10**7,
    step_max_items=10**9,
    step_lexer_fuel=10**8,
    initial_lexer_fuel=10**7,
    verbose_errors=False,  # they would quote the grammar and the output
)
# A user's own grammar may be ambiguous, and then its cost grows with the reply.
HANDWRITTEN_LIMITS = LLParserLimits(verbose_errors=False)

Setup = tuple[str, int, list[int]]  # the arguments of `Grammars`


class Traits(msgspec.Struct):
    """Our own fields in a grammar's JSON, which llguidance passes over."""

    handwritten: bool = False  # it has Lark or GBNF of a user's
    grade: int = 0  # of compiling it, as the vetting found


def traits_of(grammar: str) -> Traits:
    return msgspec.json.decode(grammar, type=Traits) if grammar.startswith("{") else Traits()


def grade_of(seconds: float) -> int:
    return sum(seconds > most for most in GRADE_SECONDS)


def setup_of(backend: Any, model: ModelInfo) -> Setup:
    return backend.to_str(), max(model.vocab_size, backend.get_vocab_size()), model.eos_ids


def consume(matcher: LLMatcher, tokens: list[int]) -> None:
    """As the matcher's own `consume_tokens`, but without the GIL."""
    if tokens:
        executor = LLExecutor(1)
        for token in tokens:
            executor.consume_token_par([(matcher, token)])


class Compiled:
    """A grammar at its start. Despite the name, each `deep_copy` of a matcher shares its lexer, and the lock on it.

    That lexer keeps every state that any copy has needed. Once it passes a limit, it fails for all of them.
    """

    def __init__(self, compile_anew: Callable[[], LLMatcher], grade: int) -> None:
        self._compile_anew, self._renewing = compile_anew, threading.Lock()
        self.start = compile_anew()
        # Most masks are quick even in a costly grammar, so this is the grade of the slowest so far.
        self.mask_grade = grade if grade == SLOWEST_GRADE else 0

    def renew(self, failed: LLMatcher) -> None:
        """With an empty lexer, unless another sequence has already replaced the start that `failed`."""
        with self._renewing:
            if self.start is failed:
                self.start = self._compile_anew()


class Grammars:
    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: list[int]) -> None:
        self._tokenizer = LLTokenizer(tokenizer_json, n_vocab=vocab_size, eos_token=eos_ids or None)
        self._caches = [functools.lru_cache(size)(self._compiled) for size in CACHED_GRAMMARS]

    def compile(self, grammar: str) -> LLMatcher:
        """A fault does not raise: it shows in the matcher's `get_error`."""
        limits = HANDWRITTEN_LIMITS if traits_of(grammar).handwritten else SCHEMA_LIMITS
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the slowest, and may run into a limit
        return matcher

    def cached(self, grammar: str, grade: int) -> Compiled:
        return self._caches[grade](grammar, grade)

    def _compiled(self, grammar: str, grade: int) -> Compiled:
        return Compiled(functools.partial(self.compile, grammar), grade)
