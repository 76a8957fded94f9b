"""Requests for embeddings, labels and scores, and what becomes of the vectors that they get back."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
from tokenizers import Encoding

from greenroom.errors import GreenroomError, RequestError
from greenroom.frontend.generation import Delta
from greenroom.frontend.requests import Options, Request, RequestMaker, check_characters, check_count
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.messages import Pooling, Similarity
from greenroom.sampling import PoolingParams, SamplingParams

Task = Literal["embed", "classify", "score"]
Input = str | list[int] | tuple[str, str]
ENCODED_TOGETHER = 16  # so that a text that is too long stops the work soon


class VectorJob:
    def __init__(self, maker: RequestMaker, task: Task, params: PoolingParams, options: Options) -> None:
        pooling = maker.model.pooling
        if not pooling:
            raise RequestError("This model generates text; --runner pooling serves it for embeddings", "model")
        if task != "score" and (task == "classify") != bool(pooling.labels):
            raise RequestError(f"This model is {'a' if pooling.labels else 'not a'} classifier", "model")
        if task == "score" and len(pooling.labels) > 1:
            raise RequestError("A classifier can score only if it has one label", "model")
        if params.dimensions and (task != "embed" or params.dimensions > pooling.width):
            raise RequestError(f"`dimensions` is for embeddings, and at most {pooling.width}", "dimensions")
        if pooling.skipped_tokens and not params.add_special_tokens:
            raise RequestError("This model's prompt is counted with its special tokens", "add_special_tokens")
        self._maker, self._params, self._options, self.pooling = maker, params, options, pooling
        self.normalizes = pooling.activation == "normalize" and params.use_activation
        self._side = params.truncation_side or maker.tokenizer.pretrained.truncation_side
        # transformers gives a model no token types unless its tokenizer lists them.
        self._segmented = pooling.segmented and "token_type_ids" in maker.tokenizer.pretrained.model_input_names
        self._pairs = np.zeros((2, 0), int)

    def request(self, inputs: Sequence[Input], field: str) -> Request:
        check_count(len(inputs), field)
        maker, params = self._maker, self._params
        truncate = params.truncate_prompt_tokens
        side = self._side
        special = params.add_special_tokens
        texts, most = [one for one in inputs if not isinstance(one, list)], maker.length_limit(truncate)
        check_characters(sum(len(one) if isinstance(one, str) else len(one[0]) + len(one[1]) for one in texts), field)
        if texts and most <= special * maker.tokenizer.backend.num_special_tokens_to_add(isinstance(texts[0], tuple)):
            raise RequestError("`truncate_prompt_tokens` leaves no room for text", "truncate_prompt_tokens")

        def encode(start: int) -> list[Encoding]:
            some = [self._prepared(one, field) for one in texts[start : start + ENCODED_TOGETHER]]
            if truncate:
                return maker.tokenizer.encode_cut(some, special, most, side)
            return maker.tokenizer.backend.encode_batch_fast(some, add_special_tokens=special)

        encodings = itertools.chain.from_iterable(map(encode, range(0, len(texts), ENCODED_TOGETHER)))

        def tokens_of(one: Input) -> list[int]:
            encoding = None if isinstance(one, list) else next(encodings)
            tokens = maker.cut(encoding.ids if encoding is not None else list(one), truncate, side, field)  # type: ignore[arg-type]
            if encoding is not None and isinstance(one, tuple) and self._segmented:
                return [
                    token + kind * maker.model.vocab_size for token, kind in zip(tokens, encoding.type_ids, strict=True)
                ]
            if 0 < len(tokens) <= self.pooling.skipped_tokens:
                raise RequestError(f"`{field}` has no token after the model's prompt", field)
            while len(tokens) > 1 and tokens[-1] == self.pooling.trailing_pad:
                tokens.pop()
            return tokens

        request = maker.make(map(tokens_of, inputs), SamplingParams(max_tokens=1), self._options, field)
        request.silent = True
        return request

    def score_request(self, queries: str | Sequence[str], documents: str | Sequence[str], field: str) -> Request:
        """One query for all documents, or one for each."""
        queries, documents = ([texts] if isinstance(texts, str) else list(texts) for texts in (queries, documents))
        check_count(len(documents), field)
        check_pairs(queries, documents, field)
        if self.pooling.labels:
            return self.request([(queries[i % len(queries)], text) for i, text in enumerate(documents)], field)
        numbers = np.arange(len(documents))
        self._pairs = np.array([numbers % len(queries), numbers + len(queries)])
        return self.request(queries + documents, field)

    def vectors(self, deltas: list[Delta]) -> np.ndarray:
        joined = b"".join(delta.extra.vector for delta in deltas if delta.extra)
        raw = np.frombuffer(joined, np.float32).reshape(len(deltas), -1)
        if not np.isfinite(raw).all():
            raise GreenroomError(
                "The model's output has NaN or infinity. Its weights may be damaged, or overflow its --dtype"
            )
        dimensions = self._params.dimensions
        activated = self._activated(raw[:, :dimensions].astype(np.float64))  # in which no square overflows
        return activated[:, : dimensions or self.pooling.kept_width].astype(np.float32)

    def scores(self, deltas: list[Delta]) -> list[float]:
        """A cross-encoder's output, or else the similarity of two embeddings."""
        vectors = self.vectors(deltas).astype(np.float64)
        if self.pooling.labels:
            return vectors[:, 0].tolist()
        return _similarities(self.pooling.similarity, *vectors[self._pairs]).tolist()

    def _activated(self, vectors: np.ndarray) -> np.ndarray:
        match self.pooling.activation if self._params.use_activation else "none":
            case "normalize":
                return _unit(vectors)
            case "sigmoid":
                return np.exp(-np.logaddexp(0, -vectors))
            case "softmax":
                return np.exp(vectors - np.logaddexp.reduce(vectors, axis=1, keepdims=True))
        return vectors

    def _prepared(self, one: str | tuple[str, str], field: str) -> str | tuple[str, str]:
        def prepare(text: str) -> str:
            text = self._maker.bounded(text, self._side if self._params.truncate_prompt_tokens else None, field)
            return _lowered(text, self._maker.tokenizer) if self.pooling.lower_case else text

        prompt = self.pooling.prompt
        return prepare(prompt + one) if isinstance(one, str) else (prepare(prompt + one[0]), prepare(one[1]))


def prompt_tokens(pooling: Pooling, tokenizer: Tokenizer) -> int:
    """How many of an input's first tokens count as the prompt. A special token that closes the input does not."""
    if not pooling.prompt:
        return 0
    tokens = tokenizer.encode(_lowered(pooling.prompt, tokenizer) if pooling.lower_case else pooling.prompt, True)
    return len(tokens) - (tokens[-1] in tokenizer.pretrained.all_special_ids)


def check_pairs(queries: Sequence[str], documents: Sequence[str], field: str) -> None:
    if len(queries) not in (1, len(documents)):
        raise RequestError(f"There must be one query, or one for each of the {len(documents)} documents", field)


def _lowered(text: str, tokenizer: Tokenizer) -> str:
    """As a tokenizer's own normalizer would: special tokens stay, and a final sigma is like any other."""
    pieces = _special_tokens(tokenizer).split(text)
    pieces[::2] = (piece.replace("\u03a3", "\u03c3").lower() for piece in pieces[::2])
    return "".join(pieces)


@functools.lru_cache(1)
def _special_tokens(tokenizer: Tokenizer) -> re.Pattern[str]:
    texts = (text for text, token in tokenizer.added_tokens.items() if token in tokenizer.special_ids)
    alternatives = "|".join(map(re.escape, texts)) or "(?!)"  # which matches nowhere
    return re.compile(f"({alternatives})")


def _similarities(kind: Similarity, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """Row by row. A distance is negated, so that a higher score is always better."""
    match kind:
        case "cosine":
            return (_unit(queries) * _unit(documents)).sum(1)
        case "dot":
            return (queries * documents).sum(1)
    return -np.linalg.norm(queries - documents, ord=1 if kind == "manhattan" else 2, axis=1)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
