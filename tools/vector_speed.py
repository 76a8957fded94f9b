"""Times embeddings and reranking through HTTP against sentence-transformers in its own process, by turns.

python -m tools.vector_speed
"""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sentence_transformers import CrossEncoder, SentenceTransformer

from greenroom.bench.prompts import WORDS
from tools.live_server import LiveServer

TEXTS, PER_REQUEST, CLIENTS, QUERY = 512, 32, 4, "Which office opens in the morning?"


def compare(model: str, path: str, body_of: Callable[[list[str]], Any], theirs: Callable[[list[str]], Any]) -> None:
    def ours(texts: list[str]) -> None:
        bodies = [body_of(texts[at : at + PER_REQUEST]) for at in range(0, len(texts), PER_REQUEST)]
        assert {status for status, _ in pool.map(lambda body: server.call(path, body), bodies)} == {200}

    def theirs_by_request(texts: list[str]) -> None:
        for at in range(0, len(texts), PER_REQUEST):
            theirs(texts[at : at + PER_REQUEST])

    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=min(230, 3 + int(rng.expovariate(1 / 50))))) for _ in range(TEXTS)]
    ways = {"ours": ours, "theirs, all at once and sorted by length": theirs, "theirs, by request": theirs_by_request}
    rates: dict[str, list[float]] = {name: [] for name in ways}
    with LiveServer(model) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(3):
            for name, way in ways.items():
                started = time.perf_counter()
                way(texts)
                rates[name].append(TEXTS / (time.perf_counter() - started))
    print(model, *(f"  {name}: {statistics.median(own):.1f} texts/s" for name, own in rates.items()), sep="\n")


def main() -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encode = SentenceTransformer(name, device="cpu").encode
    compare(name, "/v1/embeddings", lambda texts: {"input": texts, "encoding_format": "base64"}, encode)
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    rank = CrossEncoder(name, device="cpu").rank
    compare(name, "/v1/rerank", lambda texts: {"query": QUERY, "documents": texts}, lambda texts: rank(QUERY, texts))


if __name__ == "__main__":
    main()
