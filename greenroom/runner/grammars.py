"""Compiles grammars. It needs no torch, so that the process that vets them starts quickly."""

import functools
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from greenroom.messages import ModelInfo

CACHED_GRAMMARS = 64
LIMITS = LLParserLimits(verbose_errors=False)  # they would quote the grammar and the output

Setup = tuple[str, int, list[int]]  # the arguments of `Grammars`


def setup_of(backend: Any, model: ModelInfo) -> Setup:
    return backend.to_str(), max(model.vocab_size, backend.get_vocab_size()), model.eos_ids


class Grammars:
    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: list[int]) -> None:
        self._tokenizer = LLTokenizer(tokenizer_json, n_vocab=vocab_size, eos_token=eos_ids or None)
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self.compile)

    def compile(self, grammar: str) -> LLMatcher:
        """A fault does not raise: it shows in the matcher's `get_error`."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # the first is the slowest, and may run into a limit
        return matcher

    def matcher_after(self, grammar: str, output: list[int]) -> LLMatcher:
        matcher = self._compiled(grammar).deep_copy()
        matcher.consume_tokens(output)
        return matcher
