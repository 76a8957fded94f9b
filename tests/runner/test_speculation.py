"""Output has the same bits with drafts as without."""

import signal
from collections import Counter

import pytest
from transformers import AutoTokenizer

from greenroom.config import Speculation
from greenroom.engine.speculation import Speculator
from greenroom.frontend.formats import Structure, structure_grammar
from greenroom.messages import Guide
from greenroom.sampling import SamplingParams
from tests.actors.test_supervision import begun
from tests.engine.test_scheduler import Spendthrift
from tests.models_for_tests import SMOL, write_tiny_model
from tools.in_process import Engine, request_of
from tools.live_server import LiveServer, joined

WAYS = [
    {"temperature": 0},
    {"temperature": 0.3, "top_p": 0.9, "top_k": 30},
    {"temperature": 0.2, "repetition_penalty": 1.1, "frequency_penalty": 0.3},
    {"temperature": 0, "logit_bias": {2: 50.0}, "min_tokens": 17},
    {"allowed_token_ids": [300, 301, 302], "guide": Guide("", [[300, 301], [302, 302, 302]])},
    {"guide": Guide(structure_grammar(Structure("regex", "(ab|c){30}")), [])},
]
PASSAGE = "The lighthouse keeper rose at five, trimmed the lamp, logged the weather, and fed the two grey goats. "


class Seer(Speculator):
    """Drafts what is to come, with a wrong token now and then."""

    def __init__(self, results):
        super().__init__(Speculation(), 64)
        self._outputs = [tokens for tokens, _ in results]

    def allot(self, sequences, spare):
        return +Counter({one: min(5, len(self._rest(one)) - 1, spare // len(sequences)) for one in sequences})

    def draft(self, sequence, count):
        return [token + ((len(sequence.tokens) + at) % 7 == 0) for at, token in enumerate(self._rest(sequence)[:count])]

    def _rest(self, sequence):
        return [*self._outputs[sequence.attempt.id][len(sequence.tokens) - sequence.prompt_length :], 2, 2][
            : sequence.max_length - len(sequence.tokens)
        ]


def requests():
    return [
        request_of(
            key, list(range(400, 420 + 7 * key)), 50, SamplingParams(logprobs=2, **way), guide=guide, end_ids=[2]
        )
        for key, way in enumerate(map(dict, WAYS))
        for guide in [way.pop("guide", None)]
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("windowed"), "mistral", sliding_window=20)


@pytest.fixture(scope="module")
def expected(model):
    return Engine(model).run(requests())


@pytest.mark.parametrize("eager", [False, True])
def test_any_draft_changes_nothing(model, expected, eager):
    seer = Seer(expected)
    assert Engine(model, enforce_eager=eager, max_num_seqs=64).run(requests(), seer) == expected
    _, drafted, accepted = seer.counts
    assert drafted / 3 < accepted < drafted


def test_a_draft_model_changes_nothing_and_its_own_drafts_are_right(model, expected, tmp_path):
    shares = []
    for draft in (model, write_tiny_model(tmp_path, num_hidden_layers=1)):
        engine = Engine(model, speculative_config={"model": str(draft)}, max_num_seqs=64)
        assert engine.run(requests(), Spendthrift(engine.info.speculation, 64)) == expected
        engine.run(requests()[:2], speculator := Spendthrift(engine.info.speculation, 64))
        shares.append(speculator.counts[2] / speculator.counts[1])
    assert shares[0] == 1 and shares[1] < 0.5


@pytest.mark.parametrize("flags", [["-pp", "2"], ["-tp", "2", "-sc", f'{{"model": "{SMOL}"}}']])
def test_a_split_model_that_drafts_fails_over_unchanged(flags):
    text = f"Copy this four times: {PASSAGE}\n1. {PASSAGE}\n2. {PASSAGE}\n3."
    request = {"prompt": AutoTokenizer.from_pretrained(SMOL)(text)["input_ids"], "logprobs": 1, "max_tokens": 48}
    request |= {"seed": 1, "temperature": 0.3, "stop": "grey goats. \n5", "return_token_ids": True}
    with LiveServer(SMOL, "--max-model-len", "256", "--kv-cache-memory-bytes", "32M", *flags) as server:
        for salt in range(10):  # on a busy machine, drafts may seem too dear at first
            (whole,) = joined(server.stream(**request, cache_salt=str(salt))).values()
            if accepted := server.metric("vllm:spec_decode_num_accepted_tokens_total"):
                break
        assert accepted
        events = begun(server.stream(**request))
        server.signal("worker", 0, signal.SIGKILL, place=1)
        assert joined(events) == {0: whole}
        for known in (5, 20):  # a lone token is never drafted
            lone = server.complete(**request | {"prompt": request["prompt"] + whole["tokens"][:known], "max_tokens": 1})
            assert lone["choices"][0]["logprobs"]["top_logprobs"] == [whole["logprobs"][known]]
