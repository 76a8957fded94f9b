"""Embeddings, classification, scoring and reranking."""

import base64
import time
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from greenroom.errors import RequestError, checked
from greenroom.frontend.generation import Delta
from greenroom.frontend.requests import Request, prompts_in
from greenroom.frontend.vectors import Task, VectorJob
from greenroom.http.exchange import Exchange, Json
from greenroom.sampling import PoolingParams

Texts = str | list[str]


class Inputs(Struct):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"


class Pairs(Struct):
    text_1: Texts | None = None
    text_2: Texts | None = None
    queries: Texts | None = None
    documents: Texts | None = None


class Document(Struct):
    text: str


class Ranking(Struct):
    query: str
    documents: list[str | Document]
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0
    return_documents: bool = True


class VectorExchange(Exchange):
    task: Task
    unsupported = {  # noqa: RUF012
        "embed_dtype": ["float32"], "endianness": ["native", "little"], "messages": [], "max_tokens_per_doc": [0],
        "max_tokens_per_query": [0], "prompt_name": [], "instruction": [],
    }  # fmt: skip

    def translate(self, fields: Json) -> Request:
        self.job = VectorJob(self.maker, self.task, checked(fields, PoolingParams), self.options)
        if fields.get("normalize", normalizes := self.job.normalizes) != normalizes:
            raise RequestError("`normalize` cannot change what the model does; see `use_activation`", "normalize")
        return self.make_request(fields)

    def make_request(self, fields: Json) -> Request:
        own = checked(fields, Inputs)
        self.encoding_format = own.encoding_format
        return self.job.request(prompts_in(own.input, "input"), "input")

    def reply(self, **content: Any) -> Json:
        tokens = self.generation.usage()[0]
        head = {
            "id": f"{self.task}-{self.request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": self.model,
        }
        return head | content | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


class Embedding(VectorExchange):
    task = "embed"

    def whole(self, deltas: list[Delta]) -> Json:
        vectors = self.job.vectors(deltas)
        as_floats = self.encoding_format == "float"
        encoded = [one if as_floats else base64.b64encode(one.tobytes()).decode() for one in vectors]
        return self.reply(data=[{"index": i, "object": "embedding", "embedding": one} for i, one in enumerate(encoded)])


class Classification(VectorExchange):
    task = "classify"

    def whole(self, deltas: list[Delta]) -> Json:
        labels = self.job.pooling.labels
        return self.reply(
            data=[
                {"index": index, "label": labels[probs.argmax()], "probs": probs.tolist(), "num_classes": len(labels)}
                for index, probs in enumerate(self.job.vectors(deltas))
            ]
        )


class Score(VectorExchange):
    task = "score"

    @classmethod
    def is_light(cls, body: bytearray) -> bool:
        return False  # the query is tokenized with each document

    def make_request(self, fields: Json) -> Request:
        own = checked(fields, Pairs)
        queries, documents = (own.queries, own.documents) if own.text_1 is None else (own.text_1, own.text_2)
        if queries is None or documents is None:
            raise RequestError("Give `text_1` and `text_2`, or `queries` and `documents`")
        return self.job.score_request(queries, documents, "documents" if own.text_1 is None else "text_2")

    def whole(self, deltas: list[Delta]) -> Json:
        scores = enumerate(self.job.scores(deltas))
        return self.reply(data=[{"index": index, "object": "score", "score": score} for index, score in scores])


class Rerank(Score):
    def make_request(self, fields: Json) -> Request:
        self._own = own = checked(fields, Ranking)
        self._texts = [one if isinstance(one, str) else one.text for one in own.documents]
        return self.job.score_request(own.query, self._texts, "documents")

    def whole(self, deltas: list[Delta]) -> Json:
        ranked = sorted(enumerate(self.job.scores(deltas)), key=lambda pair: -pair[1])[: self._own.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": score} for index, score in ranked]
        for result in results if self._own.return_documents else ():
            result["document"] = {"text": self._texts[result["index"]]}
        return self.reply(results=results)
