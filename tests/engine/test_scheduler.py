"""The scheduler against a simulated worker that checks every read of the cache."""

import itertools
import random
from array import array
from collections import Counter, deque
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from greenroom.config import EngineConfig, Speculation
from greenroom.engine.hashing import extend_hashes
from greenroom.engine.scheduler import Scheduler
from greenroom.engine.sizing import size_groups
from greenroom.engine.speculation import Speculator
from greenroom.messages import Attempt, CacheGroup, Result, Submit
from greenroom.sampling import SamplingParams

BLOCK = 16
END = 0
STORE = {"kv_offloading_size": 1}


def next_token(tokens, seed):
    return hash((*tokens, seed)) % 23


def expected_output(prompt, seed, max_tokens, end_ids):
    output = []
    while len(output) < max_tokens and not (output and output[-1] in end_ids):
        output.append(next_token(prompt + output, seed))
    return output


def records(data, width):
    return zip(*[iter(array("i", data))] * width, strict=True)


class Worker:
    """A cache cell holds a digest of the salt and the tokens up to it, so a wrong or unwritten block is caught."""

    def __init__(self, groups, salts, rng):
        self.groups, self.salts, self.rng = groups, salts, rng
        self.slots, self.cells, self.steps, self.computed = {}, {}, [], 0
        self.store = {}

    def move(self, transfer, failure):
        """The answers of two workers, of which either may fail on any block."""
        assert transfer.after <= len(self.steps)
        assert all(len(set(blocks)) == len(blocks) for blocks in transfer.blocks)
        answers = [[], []]
        for group, (hashes, blocks) in enumerate(zip(transfer.hashes, transfer.blocks, strict=True)):
            done = [[self.rng.random() >= failure for _ in hashes] for _ in answers]
            for index, block_hash in enumerate(hashes):
                key, works = (group, block_hash), all(own[index] for own in done)
                cells = [(group, blocks[index], position) for position in range(BLOCK)] if blocks else []
                if transfer.kind == "save" and works:
                    content = [self.cells[cell] for cell in cells]
                    assert self.store.setdefault(key, content) == content
                elif transfer.kind == "load":
                    content = self.store[key] if works and key in self.store else ["a failed load"] * BLOCK
                    self.cells.update(zip(cells, content, strict=True))
                done[0][index] &= key in self.store
            for answer, own in zip(answers, done, strict=True):
                answer.append(bytes(own))
        return answers

    def run(self, plan):
        for new in plan.admissions:
            tokens = list(array("i", new.tokens))
            self.slots[new.slot] = SimpleNamespace(id=new.id, tokens=tokens, done=new.computed, seed=new.seed, table={})
        for group, slot, index, block in records(plan.blocks, 4):
            assert 0 < block < self.groups[group].blocks
            self.slots[slot].table[group, index] = block
        for slot, done in records(plan.computed, 2):
            assert self.slots[slot].done == done
        for slot, position, token in records(plan.tokens, 3):  # a known token, or a draft after them
            assert self.slots[slot].tokens[position:] in ([token], [])
        entries = [
            (self.slots[slot], count - max(0, yields - 1), yields) for slot, count, yields in records(plan.entries, 3)
        ]
        self.steps.append([(state.id, count) for state, count, _ in entries])
        results, spans = [], []
        for state, count, yields in entries:
            assert count > 0 and (state.done + count == len(state.tokens)) == (yields > 0)
            accepted = self.rng.randint(0, yields) if yields > 1 else yields
            first, self.computed = state.done, self.computed + count
            for _ in range(accepted):
                state.tokens.append(next_token(state.tokens, state.seed))
            state.done = len(state.tokens) - 1 if yields else first + count
            written = max(first + count, state.done)
            for group, position in itertools.product(
                range(len(self.groups)), range(first, first + count + max(0, yields - 1))
            ):
                content = self.digest(state, position) if position < written else "a rejected draft"
                self.cells[self.address(state, group, position)] = content
            spans.append((state, first, written))
            if yields:
                results.append(state.tokens[len(state.tokens) - accepted :])
        for (state, first, written), (group, layout) in itertools.product(spans, enumerate(self.groups)):
            for position in range(max(0, first - layout.window + 1) if layout.window else 0, written):
                assert self.cells[self.address(state, group, position)] == self.digest(state, position)
        return Result(results, {}, 0.0)

    def address(self, state, group, position):
        return group, state.table[group, position // BLOCK], position % BLOCK

    def digest(self, state, position):
        return hash((self.salts[state.id], *state.tokens[: position + 1]))


class Spendthrift(Speculator):
    """Drafts all that it may."""

    def allot(self, sequences, spare):
        room = {one: one.max_length - len(one.tokens) - one.promised - 1 for one in sequences}
        return +Counter({one: min(3, most) for one, most in room.items()})


class Rank:
    def __init__(self, groups, speculator=None, depth=2, rng=None, **settings):
        self.config = EngineConfig(model="", **settings)
        self.scheduler, self.salts = Scheduler(self.config, groups, speculator), {}
        self.worker = Worker(groups, self.salts, rng)
        self.depth, self.plans, self.clock = depth, deque(), itertools.count(1)
        self.expected, self.outputs, self.cached, self.finished = {}, {}, {}, []
        self.transfers, self.answers, self.requests, self.handed_over = deque(), deque(), {}, []

    def add(
        self, prompt, max_tokens, n=1, priority=0, salt=b"", end_ids=(), alone=False, resume=0, hand_over=False, **more
    ):
        """`more` are further fields of its `Submit`."""
        hashes, attempts = [], []
        extend_hashes(hashes, salt, array("i", prompt), BLOCK)
        for _ in range(n):
            key = next(self.clock)
            self.expected[key], self.salts[key] = expected_output(prompt, key, max_tokens, end_ids), salt
            self.outputs[key] = self.expected[key][:-1][:resume]
            attempts.append(Attempt(key, 1, key, list(self.outputs[key]), alone))
        packed = array("i", prompt).tobytes()
        request = Submit(packed, salt, hashes, SamplingParams(), max_tokens, list(end_ids), priority, key, attempts)
        request = replace(request, hand_over=hand_over and not resume, **{"request_id": key} | more)
        self.requests.update((attempt.id, request) for attempt in attempts)
        self.scheduler.add("owner", request)
        return [attempt.id for attempt in attempts]

    def plan(self, budget=None):
        most = self.config.max_num_batched_tokens
        budget = max(budget or most, len(self.scheduler.running))
        if len(self.plans) < self.depth and (plan := self.scheduler.plan(budget, next(self.clock))):
            assert sum(count for _, count, _ in records(plan.entries, 3)) <= most
            self.plans.append(plan)
        self.audit()

    def complete(self):
        if self.plans:
            self.take(self.scheduler.complete(self.worker.run(self.plans.popleft())))
        self.audit()

    def move(self, failure=0.0):
        self.transfers += self.scheduler.transfers.take()
        if self.transfers:
            self.answers.append(self.worker.move(self.transfers.popleft(), failure))

    def answer(self):
        if self.answers:
            self.take(self.scheduler.complete_transfer(self.answers.popleft()))
        self.audit()

    def take(self, outputs):
        for output in outputs.get("owner", []):
            key = output.id
            assert output.offset == len(self.outputs[key])
            self.outputs[key] += output.tokens
            self.cached[key] = output.cached_tokens
            if output.finish:
                assert self.outputs[key] == self.expected[key]
                self.finished.append(key)
            elif output.extra and output.extra.handed_over:  # this rank stands in for the one that decodes
                assert len(self.outputs[key]) == 1 and key not in self.scheduler.sequences
                self.handed_over.append(key)
                attempts = [Attempt(key, 2, key, list(self.outputs[key]), False)]
                self.scheduler.add("owner", replace(self.requests[key], attempts=attempts, hand_over=False))

    def settle_transfers(self):
        """Whether there were any."""
        if self.scheduler.transfers:
            self.move()
        if not self.answers:
            return False
        self.answer()
        self.settle_transfers()
        return True

    def finish(self):
        for _ in range(20_000):
            for _ in range(self.depth):
                self.plan()
            if not self.settle_transfers() and not self.plans:
                break
            self.complete()
        assert not self.scheduler.sequences and not (self.scheduler.transfers and self.scheduler.transfers.fetching)
        assert all(pool.free == pool.capacity for pool in self.scheduler.cache.pools)

    def audit(self):
        running = self.scheduler.running
        assert len({sequence.slot for sequence in running}) == len(running) <= self.config.max_num_seqs
        for group, pool in enumerate(self.scheduler.cache.pools):
            held = Counter(block for sequence in running for block in sequence.tables[group] if block)
            held += self.scheduler.transfers.held[group] if self.scheduler.transfers else Counter()
            assert held == {block: count for block, count in enumerate(pool.holders) if count}
            assert pool.free == pool.capacity - len(held)


def full(blocks):
    return [CacheGroup(0, blocks + 1)]


@pytest.mark.parametrize("stored", [False, True], ids=["plain", "with a store"])
@pytest.mark.parametrize("seed", range(150))
def test_any_mix_of_events_gives_the_right_tokens_and_leaks_nothing(seed, stored):
    rng, max_len = random.Random(seed), 128
    windows, chunked = rng.choice([[0], [0], [0, 24], [20], [5, 0, 40]]), rng.random() < 0.8
    settings = {
        "max_num_seqs": rng.choice([1, 3, 8]),
        "max_num_batched_tokens": rng.choice([1, 7, 40, 200]) if chunked else max_len,
        "enable_chunked_prefill": chunked,
        "scheduling_policy": rng.choice(["fcfs", "priority"]),
        "enable_lora": rng.random() < 0.3,
        "max_loras": 1,
    } | (STORE if stored else {})
    tokens = rng.choice([max_len, max_len + 50, 4 * max_len])
    groups, _ = size_groups(EngineConfig(model="", **settings), windows, [1] * len(windows), 10**6, tokens)
    speculator = rng.choice([None, None, Spendthrift(Speculation(model="draft"), 8), Spendthrift(Speculation(), 8)])
    if not speculator or speculator.needs_tokens:
        settings["pipeline_parallel_size"] = rng.choice([1, 1, 2, 3])
    rank = Rank(groups, speculator, depth=rng.choice([1, 2, 3]), rng=rng, **settings)
    stems, aborted = [[rng.randrange(23) for _ in range(100)] for _ in range(2)], set()
    speed, failure = (rng.choice([0.5, 4, 10]), rng.choice([0, 0.02, 0.3])) if stored else (0, 0)
    odds = {"add": 1, "abort": 0.3, "plan": 6, "complete": 5, "move": speed, "answer": speed, "evict": speed / 20}
    for _ in range(400 if stored else 150):
        event = rng.choices(list(odds), odds.values())[0]
        if event == "add":
            earlier = list(rank.outputs.values()) or [[]]
            prompt = (rng.choice(stems)[: rng.choice([1, 16, 33, 64, 90])] + rng.choice(earlier))[:110]
            rank.add(
                prompt, rng.randint(1, max_len - len(prompt)), rng.choice([1, 1, 3]), rng.randrange(3),
                rng.choice([b"", b"", b"salt"]), rng.choice([(), (END,)]), rng.random() < 0.1, rng.choice([0, 0, 20]),
                stored and rng.random() < 0.2, tenant=rng.choice([b"", b"", b"a", b"b"]),
                adapter=rng.choice(["", "", "x", "y"]) if settings["enable_lora"] else "",
            )  # fmt: skip
        elif event == "abort" and rank.scheduler.sequences:
            aborted.add(key := rng.choice(list(rank.scheduler.sequences)))
            rank.scheduler.abort(key)
        elif event == "plan":
            rank.plan(rng.randint(1, settings["max_num_batched_tokens"]))
        elif event == "move":
            rank.move(failure)
        elif event == "answer":
            rank.answer()
        elif event == "evict" and rank.worker.store:
            del rank.worker.store[rng.choice(list(rank.worker.store))]
        else:
            rank.complete()
    rank.finish()
    assert sorted(rank.finished) == sorted(rank.expected.keys() - aborted)


@pytest.mark.parametrize("groups", [full(5), [CacheGroup(0, 6), CacheGroup(20, 6)]], ids=["full", "window"])
def test_every_order_of_preempt_abort_finish_save_done_and_load_failed(groups):
    """Of two sequences, one has saves pending and its last token in flight, and the other has a load pending."""
    earlier = Rank(groups, rng=random.Random(0), **STORE)
    earlier.add([2] * 33, 1)
    earlier.finish()
    for order in itertools.permutations(["preempt", "abort", "finish", "save done", "load failed", "plan"]):
        rank = Rank(groups, rng=random.Random(0), max_num_seqs=2, scheduling_policy="priority", **STORE)
        rank.worker.store = dict(earlier.worker.store)
        (saver,), (loader,) = rank.add([1] * 17, 2), rank.add([2] * 33, 3)
        rank.settle_transfers()
        rank.plan()
        rank.plan()
        rank.complete()
        victim = saver if order.index("abort") % 2 else loader
        for event in order:
            if event == "preempt":
                rank.add([3] * 15, 20, n=2, priority=-1)
                rank.plan()
            elif event == "abort":
                rank.scheduler.abort(victim)
            elif event in ("finish", "plan"):
                rank.complete() if event == "finish" else rank.plan()
            else:
                rank.move(failure=event == "load failed")
                rank.answer()
        rank.finish()
        assert set(rank.finished) >= rank.expected.keys() - {victim}


@pytest.mark.parametrize("windows", [[0], [0, 24], [24]])
def test_another_rank_loads_prompt_and_output_once_for_all_choices(windows):
    groups, prompt = [CacheGroup(window, 100) for window in windows], list(range(70))
    first, second = (Rank(groups, rng=random.Random(0), **STORE) for _ in range(2))
    second.worker.store = first.worker.store
    (key,) = first.add(prompt, 50)
    first.finish()
    keys = second.add(prompt + first.outputs[key] + [1] * 40, 1, n=3)
    second.finish()
    assert second.cached[keys[0]] == second.scheduler.transfers.counts["hits"] == 112
    assert second.worker.computed == 48 + 2 * BLOCK


def test_a_prefill_rank_yields_one_token_and_hands_over_once_it_has_saved():
    rank = Rank(full(100), rng=random.Random(0), **STORE)
    (key,), (short,) = rank.add([1] * 40, 9, hand_over=True), rank.add([2] * 40, 1, hand_over=True)
    rank.settle_transfers()
    for _ in range(3):
        rank.plan()
        rank.complete()
    assert len(rank.outputs[key]) == len(rank.worker.steps) == 1 and rank.finished == [short]
    while not rank.handed_over:
        rank.move()
        rank.answer()
    assert len(rank.worker.store) == 4
    rank.finish()
    assert rank.handed_over == [key]


def test_a_full_cache_preempts_the_latest_and_all_still_finish():
    rank = Rank(full(8))
    keys = [rank.add([index] * 20, 80)[0] for index in range(4)]
    rank.finish()
    assert rank.scheduler.preemptions > 0
    assert rank.finished == keys


@pytest.mark.parametrize("budget", [50, 2048])
def test_a_common_prefix_is_computed_once_for_requests_that_arrive_together(budget):
    rank, prefix = Rank(full(100), max_num_batched_tokens=budget), list(range(10 * BLOCK))
    keys = [rank.add([*prefix, index], 1)[0] for index in range(5)] + rank.add([*prefix, 9], 1, n=4)
    rank.finish()
    assert rank.worker.computed == len(prefix) + 9
    assert [rank.cached[key] for key in keys] == [0] + [len(prefix)] * 8


def test_generated_blocks_are_cached_but_not_across_salts():
    rank, prompt = Rank(full(100)), list(range(20))
    (first,) = rank.add(prompt, 50)
    rank.finish()
    (same,), (other,) = (rank.add(prompt + rank.outputs[first], 1, salt=salt) for salt in (b"", b"x"))
    rank.finish()
    assert (rank.cached[same], rank.cached[other]) == (64, 0)


def test_a_window_gives_blocks_back_and_hits_only_when_it_is_whole():
    rank, prompt = Rank([CacheGroup(0, 101), CacheGroup(32, 9)], max_num_batched_tokens=16), list(range(400))
    rank.add(prompt, 1)
    rank.finish()
    assert rank.scheduler.preemptions == 0
    for length, cached in ((400, 400), (100, 0)):  # the early windows have been evicted
        (key,) = rank.add([*prompt[:length], 1], 1)
        rank.finish()
        assert rank.cached[key] == cached


@pytest.mark.parametrize(("policy", "urgent_first"), [("priority", True), ("fcfs", False)])
def test_priority_overtakes_a_running_sequence_only_under_its_policy(policy, urgent_first):
    rank = Rank(full(100), max_num_seqs=1, scheduling_policy=policy)
    slow = rank.add([1], 50, priority=5)
    rank.plan()
    urgent = rank.add([2], 5, priority=-1)
    rank.finish()
    assert rank.finished == (urgent + slow if urgent_first else slow + urgent)


def test_a_long_prefill_does_not_stall_decoding():
    rank = Rank(full(100), max_num_batched_tokens=32)
    (decoding,), _ = rank.add([1], 30), rank.add(list(range(300)), 1)
    rank.finish()
    assert all((decoding, 1) in step for step in rank.worker.steps)


def test_a_suspect_has_its_steps_to_itself_until_it_makes_progress():
    rank = Rank(full(100), max_num_batched_tokens=32, depth=1)
    rank.add([1], 30)
    rank.plan()
    first, second = rank.add(list(range(70)), 5, n=2, alone=True)
    rank.finish()
    assert rank.worker.steps[1:5] == [[(first, 31)], [(first, 31)], [(first, 8)], [(first, 1)]]
    assert rank.worker.steps[5:7] == [[(second, 6)], [(second, 1)]] and len(rank.worker.steps[7]) == 3


def test_without_kv_a_request_is_never_split():
    rank = Rank([], max_num_batched_tokens=100)
    for _ in range(3):
        rank.add(list(range(60)), 1)
    rank.finish()
    assert [[count for _, count in step] for step in rank.worker.steps] == [[60]] * 3


def test_a_pipelines_stages_take_turns_on_halves_of_the_batch():
    scheduler = Scheduler(EngineConfig(model="m", pipeline_parallel_size=2), [CacheGroup(0, 100)])
    for key in range(8):
        attempts = [Attempt(key, 1, 0, [], False)]
        scheduler.add("", Submit(array("i", [key] * 5).tobytes(), b"", [], SamplingParams(), 20, [], 0, key, attempts))
    scheduler.plan(100, 1.0)
    scheduler.complete(Result([[9]] * 8, {}))
    plans = [scheduler.plan(100, 1.0)]
    for token in range(10, 30):
        plans.append(scheduler.plan(100, 1.0))
        assert scheduler.plan(100, 1.0) is None
        older, newer = (set(array("i", plan.entries)[::3]) for plan in plans[-2:])
        assert len(older) == len(newer) == 4 and not older & newer
        assert array("i", plans[-1].tokens)[2::3].tolist() == [max(9, token - 1)] * 4
        scheduler.complete(Result([[token]] * 4, {}))
