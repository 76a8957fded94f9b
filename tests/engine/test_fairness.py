"""Requests and API keys share a rank, against the simulated worker."""

from collections import Counter

import pytest

from greenroom.sampling import SamplingParams
from tests.engine.test_scheduler import BLOCK, Rank, full, records


def run(rank, steps):
    for _ in range(steps):
        rank.plan()
        rank.complete()


def seats(rank):
    return Counter(sequence.request.tenant for sequence in rank.scheduler.running)


def add_prompts(rank, prompts, max_tokens, **fields):
    """As one request."""
    return [key for prompt in prompts for key in rank.add(prompt, max_tokens, request_id=-1, **fields)]


@pytest.mark.parametrize("blocks", [500, 12], ids=["out of seats", "out of blocks"])
def test_a_small_request_does_not_wait_for_a_large_ones_long_replies(blocks):
    rank = Rank(full(blocks), max_num_seqs=16)
    add_prompts(rank, [[index] for index in range(4)], 15, n=16)
    run(rank, 3)
    small = rank.add([9], 1)
    run(rank, 1)
    assert rank.finished == small
    rank.finish()


@pytest.mark.parametrize("groups", [full(500), []], ids=["decoder", "encoder"])
def test_a_small_request_does_not_wait_for_a_large_ones_prompts(groups):
    rank = Rank(groups, max_num_batched_tokens=64)
    add_prompts(rank, [[index] * 60 for index in range(40)], 1)
    run(rank, 3)
    (small,) = rank.add([99], 1)
    run(rank, 3)
    assert small in rank.finished
    rank.finish()


def test_keys_end_up_with_equal_seats_however_many_requests_each_has():
    rank = Rank(full(900), max_num_seqs=12)
    for index in range(40):
        rank.add([index], 60, tenant=b"many")
    run(rank, 2)
    assert seats(rank) == {b"many": 12}
    rank.add([1], 60, n=20, tenant=b"one")
    rank.add([1], 60, n=2, tenant=b"modest")
    run(rank, 10)
    assert seats(rank) == {b"many": 5, b"one": 5, b"modest": 2}
    run(rank, 20)
    assert rank.scheduler.preemptions == 7
    rank.finish()


def test_a_key_gets_its_turn_among_anothers_short_requests():
    rank = Rank([], max_num_batched_tokens=64)
    for index in range(40):
        rank.add([index] * 60, 1, tenant=b"many")
    run(rank, 3)
    (own,) = rank.add([99] * 60, 1, tenant=b"one")
    run(rank, 1)
    assert rank.finished[-1] == own


def test_ordinary_requests_go_in_their_order_and_their_choices_together():
    rank = Rank(full(900), max_num_seqs=64)
    keys = []
    for index in range(40):
        keys += rank.add([index], 10, n=4)
        run(rank, index % 4 == 3)
    rank.finish()
    assert rank.finished == keys
    assert rank.scheduler.preemptions == 0


def test_fairness_takes_no_seat_from_a_more_urgent_request():
    rank = Rank(full(100), max_num_seqs=4, scheduling_policy="priority")
    urgent = rank.add([1], 10, n=8, priority=-1, tenant=b"a")
    run(rank, 1)
    other = rank.add([2], 1, tenant=b"b")
    rank.finish()
    assert rank.finished == urgent + other


def test_only_the_base_models_requests_go_past_one_that_waits_for_an_adapters_slot():
    rank = Rank(full(100), enable_lora=True, max_loras=1)
    holder, blocked, later = (rank.add([1], 10, adapter=name) for name in "xyx")
    base = rank.add([2], 1)
    rank.finish()
    assert rank.finished == base + holder + blocked + later


def test_a_short_prompt_goes_past_long_ones_but_a_twin_waits_for_their_prefix():
    rank = Rank(full(500), max_num_batched_tokens=32)
    rank.add([1] * 640, 1, n=2)
    rank.add([2] * 640, 1)
    run(rank, 2)
    short = rank.add([3] * 40, 1)
    run(rank, 2)
    assert rank.finished == short
    rank.finish()
    assert rank.worker.computed == 640 + BLOCK + 640 + 40


def test_short_prompts_at_most_double_a_long_ones_time():
    rank = Rank(full(500), max_num_batched_tokens=32)
    (long,) = rank.add([1] * 640, 1)
    run(rank, 1)
    for index in range(200):
        rank.add([index] * 15, 1)
    run(rank, 2 * 640 // 31)
    assert long in rank.finished
    assert len(rank.finished) > 30


def test_nothing_goes_past_a_prompt_that_must_be_whole_in_its_step():
    rank = Rank([], max_num_batched_tokens=100)
    (long,), _ = rank.add([1] * 90, 1), rank.add([2] * 5, 1)
    rank.plan(budget=20)
    rank.finish()
    assert rank.worker.steps[0] == [(long, 90)]


def test_waiting_for_an_adapters_slot_preempts_nothing_that_cannot_free_it():
    rank = Rank(full(100), enable_lora=True, max_loras=1, scheduling_policy="priority")
    rank.add([1], 30, adapter="x")
    rank.add([2], 30, n=8, priority=1)
    run(rank, 1)
    rank.add([3], 1, adapter="y")
    rank.finish()
    assert rank.scheduler.preemptions == 0


def test_a_key_with_many_seats_still_gets_its_turn_at_an_adapters_slot():
    rank = Rank(full(500), enable_lora=True, max_loras=1)
    rank.add([1], 200, n=8, tenant=b"busy")
    for step in range(40):
        rank.add([2], 10, adapter="x", tenant=b"steady")
        if step == 3:
            (own,) = rank.add([3], 1, adapter="y", tenant=b"busy")
        run(rank, 1)
    assert own in rank.finished


def test_those_that_went_past_a_long_prompt_do_not_take_its_blocks():
    rank = Rank(full(50), max_num_batched_tokens=32)
    (long,) = rank.add([1] * 640, 1)
    run(rank, 1)
    for index in range(12):
        rank.add([2 + index] * 15, 300)
    run(rank, 2 * 640 // 31)
    assert long in rank.finished


def test_a_prompt_with_logprobs_has_its_own_budget_and_others_keep_theirs():
    rank = Rank(full(100))
    rank.add([1] * 300, 1)
    rank.add([2] * 300, 1, params=SamplingParams(prompt_logprobs=1))
    plan = rank.scheduler.plan(1000, 1.0, scoring_budget=50)
    assert [count for _, count, _ in records(plan.entries, 3)] == [300, 51]
