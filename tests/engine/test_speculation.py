"""Guessing, and the choice of how much to draft, against simulated devices."""

import random
from array import array

import pytest

from greenroom.config import EngineConfig, Speculation
from greenroom.engine.guesses import FIRST_ODDS, Lookup
from greenroom.engine.scheduler import Scheduler
from greenroom.engine.speculation import Speculator
from greenroom.errors import ConfigError
from greenroom.messages import CacheGroup, Result
from greenroom.sampling import SamplingParams
from tests.engine.test_scheduler import Rank, Spendthrift, full, records
from tools.in_process import request_of

DEVICES = {
    "memory-bound up to 5 rows": lambda rows: (0.02**3 + (0.004 * rows) ** 3) ** (1 / 3),
    "each row costs the same": lambda rows: 0.01 * rows,
}


def guess(tokens, count, sizes=range(4, 1, -1)):
    lookup, tokens = Lookup(list(FIRST_ODDS), sizes), array("i", tokens)
    return lookup.draft(tokens, count) if next(lookup.chances(tokens, 1000), None) else None


def test_a_guess_follows_the_latest_of_the_longest_matches():
    assert guess([1, 2, 3, 7, 2, 3, 8, 2, 3], 1) == [8]
    assert guess([1, 2, 3, 7, 2, 3, 8, 1, 2, 3], 2) == [7, 2]
    assert guess([5, 6, 5, 6], 5) == [5, 6, 5, 6, 5]
    assert guess([1, 2, 3, 4, 2], 1) is None and guess([1], 1) is None
    assert guess([1 << 8, 2 << 8, 0, 9, 1, 2], 1) is None  # the same bytes, across tokens


def seconds_for(texts, device, speculator):
    """Each text's first 100 tokens are the prompt, and the model goes on with the rest."""
    scheduler, total, rng = Scheduler(EngineConfig(model="m"), [CacheGroup(0, 9999)], speculator), 0.0, random.Random(0)
    for key, text in enumerate(texts):
        scheduler.add("", request_of(key, text[:100], len(text) - 100, SamplingParams()))
    lengths, own = {}, {}
    while plan := scheduler.plan(8192, 1.0):
        for admission in plan.admissions:
            lengths[admission.slot], own[admission.slot] = 100, texts[admission.id]
        drafts, result = {(slot, at): token for slot, at, token in records(plan.tokens, 3)}, Result([], {})
        for slot, _, _ in records(plan.entries, 3):
            first = last = lengths[slot]
            while drafts.get((slot, last)) == own[slot][last]:
                last += 1
            lengths[slot] = last + 1
            result.tokens.append(own[slot][first : last + 1])
        seconds = device(sum(count for _, count, _ in records(plan.entries, 3)))
        result.seconds, total = seconds * rng.uniform(0.9, 1.2), total + seconds * (not plan.admissions)
        scheduler.complete(result)
    return total


def speedup(kind, clients, device):
    rng = random.Random(1)
    starts = [[rng.randrange(10**6) for _ in range(100)] for _ in range(clients)]
    texts = {
        "edits": [start + [t if rng.random() > 0.05 else rng.randrange(10**6) for t in start * 6] for start in starts],
        "false leads": [[rng.randrange(8) for _ in range(700)] for _ in starts],
    }[kind]
    plain, drafting = (seconds_for(texts, DEVICES[device], one) for one in (None, Speculator(Speculation(), 256)))
    print(kind, clients, device, plain / drafting)
    return plain / drafting


def test_drafts_pay_when_rows_are_cheap_and_guesses_good():
    assert speedup("edits", 1, "memory-bound up to 5 rows") > 2.2


@pytest.mark.parametrize("kind", ["edits", "false leads"])
@pytest.mark.parametrize("clients", [1, 32])
@pytest.mark.parametrize("device", DEVICES)
def test_drafts_never_cost_much(kind, clients, device):
    assert speedup(kind, clients, device) > 0.97


@pytest.mark.parametrize(
    ("wish", "message"),
    [
        ({"method": "eagle"}, "eagle"),
        ({"method": "draft_model"}, "needs a model"),
        ({"draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size"),
        ({"prompt_lookup_min": 3, "prompt_lookup_max": 2}, "is more than"),
    ],
)
def test_a_wish_that_is_not_implemented_is_refused(wish, message):
    with pytest.raises(ConfigError, match=message):
        EngineConfig.of({"model": "m", "speculative_config": wish})


def test_a_sequence_that_is_preempted_and_readmitted_in_one_plan_loses_its_draft():
    for seed in range(60):
        rng = random.Random(seed)
        rank = Rank(full(rng.randint(7, 12)), Spendthrift(Speculation(), 64), depth=1, rng=rng)
        stem = [rng.randrange(23) for _ in range(40)]
        keys = [rank.add([*stem[: rng.choice([5, 16, 32])], seed + key], 60)[0] for key in range(4)]
        rank.finish()
        assert sorted(rank.finished) == keys
