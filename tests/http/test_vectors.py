"""Embeddings and scores against sentence-transformers, and the other poolings against transformers."""

import base64

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from greenroom import LLM, PoolingParams, RequestError
from tests.http.sdks import sdk_clients
from tests.models_for_tests import SMOL, TINY
from tools.live_server import LiveServer

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Berlin has 3.7 million people.", "", "Un café, s'il vous plaît 日本語", "Rivers run downhill. " * 30, "a"]
SPACED = (" " * 900).join("Berlin is the capital of Germany, and its largest city by far".split())  # noqa: SIM905
LONG, QUERY = "The city lies on the Spree, and has many museums. " * 70, "How many people live in Berlin?"


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)


@pytest.fixture(scope="module")
def embedder():
    with LiveServer(EMBEDDER, "--max-num-batched-tokens", "300") as server:
        yield server


def test_embeddings(embedder):
    def embed(texts, **fields):
        return np.array(
            [one.embedding for one in client.create(model=EMBEDDER, input=texts, **fields).data], np.float32
        )

    from sentence_transformers import SentenceTransformer

    client, oracle = sdk_clients(embedder)[0].embeddings, SentenceTransformer(EMBEDDER, device="cpu")
    vectors = embed(TEXTS * 20, encoding_format="float")
    close(vectors, oracle.encode(TEXTS * 20))
    assert (embed(TEXTS[2], encoding_format="float") == vectors[2]).all()
    packed = embedder.call("/v1/embeddings", {"input": oracle.tokenizer(TEXTS).input_ids, "encoding_format": "base64"})[
        1
    ]
    assert [base64.b64decode(one["embedding"]) for one in packed["data"]] == [one.tobytes() for one in vectors[:5]]
    close(
        embed(TEXTS, dimensions=64, encoding_format="float"),
        oracle.encode(TEXTS, truncate_dim=64, normalize_embeddings=True),
    )
    close(embed([LONG], encoding_format="float", extra_body={"truncate_prompt_tokens": -1}), oracle.encode([LONG]))
    assert embedder.metric("vllm:prompt_tokens_total") > 0
    close(embed([SPACED], encoding_format="float"), oracle.encode([SPACED]))
    scores = embedder.call("/v1/score", {"text_1": QUERY, "text_2": TEXTS})[1]["data"]
    close([one["score"] for one in scores], oracle.encode(TEXTS) @ oracle.encode(QUERY))


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        *(("/v1/embeddings", {"input": given}, "input") for given in (LONG, [], [[]], [30522], ["a", 1], ["a"] * 2049)),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions"),
        ("/v1/embeddings", {"input": "a b c", "truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
        ("/v1/score", {"queries": ["a", "b"], "documents": ["a"] * 3}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/classify", {"input": "a"}, "model"),
        ("/v1/completions", {"prompt": "a"}, "model"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(embedder, path, body, param):
    status, reply = embedder.call(path, body)
    assert (status, reply["error"]["param"]) == (400, param)


def test_reranking():
    documents = [*filter(None, TEXTS), LONG]
    from sentence_transformers import CrossEncoder

    expected = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in documents])
    with LiveServer(RERANKER) as server:
        request = {"query": QUERY, "documents": documents, "truncate_prompt_tokens": -1}
        results = server.call("/v1/rerank", request)[1]["results"]
        assert server.call("/v2/rerank", request | {"top_n": 2})[1]["results"] == results[:2]
        (labelled,) = server.call("/classify", {"input": QUERY})[1]["data"]
    assert [(one["index"], one["document"]["text"]) for one in results] == [
        (i, documents[i]) for i in np.argsort(-expected)
    ]
    np.testing.assert_allclose([one["relevance_score"] for one in results], np.sort(expected)[::-1], rtol=0, atol=2e-4)
    assert (labelled["label"], labelled["num_classes"]) == ("LABEL_0", 1)


def write(folder, kind, model_type, **settings):
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(model_type, **TINY | settings)).eval()
    model.save_pretrained(folder)
    (tokenizer := AutoTokenizer.from_pretrained(SMOL)).save_pretrained(folder)
    with torch.no_grad():
        return [model(tokenizer(text, return_tensors="pt").input_ids)[0][0] for text in filter(None, TEXTS)]


@pytest.mark.parametrize("model_type", ["llama", "xlm-roberta"])
def test_classifiers_through_llm(tmp_path, model_type):
    logits = write(tmp_path, AutoModelForSequenceClassification, model_type, num_labels=3, pad_token_id=1)
    with LLM(tmp_path) as llm:
        close([one.outputs.probs for one in llm.classify(list(filter(None, TEXTS)))], torch.stack(logits).softmax(-1))
        with pytest.raises(RequestError, match="is a classifier"):
            llm.embed("a")


@pytest.mark.parametrize("kind", ["LAST", "MEAN"])
def test_pooled_decoders_through_llm(tmp_path, kind):
    states, texts = write(tmp_path, AutoModel, "llama"), list(filter(None, TEXTS))
    expected = torch.stack([one[-1] if kind == "LAST" else one.mean(0) for one in states])
    with LLM(
        tmp_path, pooler_config={"pooling_type": kind}, max_num_batched_tokens=50 if kind == "LAST" else 300
    ) as llm:
        raw = llm.embed(texts * 20, pooling_params=PoolingParams(use_activation=False))
        close([one.outputs.embedding for one in raw], expected.repeat(20, 1))
        close(
            [one.outputs.score for one in llm.score(texts[0], texts)], torch.cosine_similarity(expected[:1], expected)
        )
