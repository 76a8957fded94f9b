"""Requests for embeddings, labels and scores, and what becomes of the vectors that they get back."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
from tokenizers import Encoding

from greenroom.errors import RequestError
from greenroom.frontend.generation import Delta
from greenroom.frontend.requests import Options, Request, RequestMaker, check_characters, check_count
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
        self._maker, self._params, self._options, self.pooling = maker, params, options, pooling
        self.normalizes = pooling.activation == "normalize" and params.use_activation
        self._pairs = np.zeros((2, 0), int)

    def request(self, inputs: Sequence[Input], field: str) -> Request:
        check_count(len(inputs), field)
        maker, params = self._maker, self._params
        truncate, side, special = params.truncate_prompt_tokens, params.truncation_side, params.add_special_tokens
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
            if encoding is not None and isinstance(one, tuple) and self.pooling.segmented:
                return [
                    token + kind * maker.model.vocab_size for token, kind in zip(tokens, encoding.type_ids, strict=True)
                ]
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
        vectors = np.nan_to_num(np.frombuffer(joined, np.float32)).reshape(len(deltas), -1)[
            :, : self._params.dimensions
        ]
        match self.pooling.activation if self._params.use_activation else "none":
            case "normalize":
                return _unit(vectors)
            case "sigmoid":
                return np.exp(-np.logaddexp(0, -vectors))
            case "softmax":
                return np.exp(vectors - np.logaddexp.reduce(vectors, axis=1, keepdims=True))
        return vectors

    def scores(self, deltas: list[Delta]) -> list[float]:
        """A cross-encoder's output, or else the cosine of two embeddings."""
        vectors = self.vectors(deltas)
        return (vectors[:, 0] if self.pooling.labels else _unit(vectors)[self._pairs].prod(0).sum(1)).tolist()

    def _prepared(self, one: str | tuple[str, str], field: str) -> str | tuple[str, str]:
        def prepare(text: str) -> str:
            text = self._maker.bounded(text, side, field)
            return text.lower() if self.pooling.lower_case else text

        side = self._params.truncation_side if self._params.truncate_prompt_tokens else None
        return prepare(one) if isinstance(one, str) else (prepare(one[0]), prepare(one[1]))


def check_pairs(queries: Sequence[str], documents: Sequence[str], field: str) -> None:
    if len(queries) not in (1, len(documents)):
        raise RequestError(f"There must be one query, or one for each of the {len(documents)} documents", field)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
