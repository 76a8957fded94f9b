"""The real scheduler and runner on a `StrictDevice`, under a seeded load."""

import random
from collections import Counter, deque
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from greenroom.actors.lockstep import IDLE
from greenroom.actors.placement import seats_of
from greenroom.config import EngineConfig
from greenroom.engine.scheduler import Scheduler
from greenroom.engine.speculation import Speculator
from greenroom.frontend.adapters import AdapterShelf
from greenroom.inspection import inspector
from greenroom.kernels.gpu.choices import Choices
from greenroom.kernels.gpu.graphs import Graphs
from greenroom.messages import Gpu
from greenroom.models.team import Team
from greenroom.runner.passes import Load
from greenroom.runner.slots import int32s
from greenroom.runner.start import start_runner
from greenroom.sampling import SamplingParams
from tests.kernels.offline_gpu import kernels_for
from tests.runner.strict_device import DOWNLOADED_TOKENS, StrictDevice
from tools.in_process import request_of

SAMPLING = [
    {"temperature": 0},
    {"top_k": 5, "top_p": 0.9, "min_p": 0.1},
    {"logprobs": 0},
    {"logprobs": 3},
    {"prompt_logprobs": 2},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.3},
    {"logit_bias": {7: 2.0, 9: -1.0}},
    {"min_tokens": 3},
    {"allowed_token_ids": list(DOWNLOADED_TOKENS)},
]
END_OF_TEXT = 2


class RandomDrafts(Speculator):
    """Any drafts that the real one could allot. It goes by the times of steps, and here there are none."""

    def __init__(self, config, info, rng):
        super().__init__(info.speculation, config.max_num_seqs)
        self._rng = rng

    def allot(self, sequences, spare):
        drafts = Counter()
        for sequence in sequences:
            rows_left = min(spare, self._most_rows - len(sequences)) - drafts.total()
            tokens_left = sequence.max_length - len(sequence.tokens) - sequence.promised - 1
            drafts[sequence] = min(self._rng.randint(0, self._settings.most_tokens), rows_left, tokens_left)
        return +drafts


class RandomChoices(Choices):
    """What tuning could find on some card: any one way for each decision."""

    def __init__(self, seed):
        super().__init__()
        self._seed = seed

    def pick(self, decision):
        if decision.name not in self.chosen:
            self.chosen[decision.name] = random.Random(f"{self._seed} {decision.name}").randrange(len(decision.ways))
        return super().pick(decision)


def check_decisions(choices, warm_decisions):
    """A decision that only a request meets could be tuned to a way that was never compiled, whichever it has here."""
    late = [name for name, one in choices.asked.items() if name not in warm_decisions and len(one.ways) > 1]
    if late:
        pytest.fail("Decided after the warm-up:\n" + "\n".join(late))


def any_size(rng, most):
    """From 1 to `most`, with each doubling as likely as the next."""
    return min(most, int((most + 1) ** rng.random()))


class MetaEngine:
    """One rank's scheduler, and each of the workers that share its model. `seen` counts what the load came to."""

    def __init__(self, settings, directory="", gpu="sm_90", guide=None, inherent_waits=(), seed=0, graph_tokens=None):
        """With a `seed` other than 0, the kernels' tuned choices are random too.

        `graph_tokens` lowers the limit for mixed graphs, so that a small budget has eager steps as well.
        """
        self.config = EngineConfig.of(settings)
        gpus = [Gpu("meta", -1)] * len(seats_of(self.config))
        with mock.patch.object(inspector, "find_gpus", lambda _: gpus):
            self.info = inspector.inspect_model(self.config, str(directory))
        self.seen = Counter()
        self.waits = set()
        self._gpu = gpu
        self._guide = guide
        self._inherent_waits = inherent_waits
        self._seed = seed
        self._graph_tokens = graph_tokens
        self._rng = random.Random(seed)

    def run(self, waves=2):
        """The worker that samples goes first, since the scheduler needs its results. The rest get the same plans."""
        seats = seats_of(self.config)
        sampler = next(seat for seat in seats if seat.stage == self.config.pipeline_parallel_size - 1)
        with self._worker(sampler) as step:
            plans = self._serve(step, waves)
        for seat in seats:
            if seat != sampler:
                with self._worker(seat) as step:
                    for plan in plans:
                        step(plan).result()
        return self

    @contextmanager
    def _worker(self, seat):
        """Yields a function that queues a plan's step."""

        def step(plan):
            if team.ranks.size > 1 and self._rng.random() < 0.1:
                run(IDLE)
            return run(plan)

        def run(plan):
            loads = self._loads(plan, seat) if team.ranks.size > 1 else None
            earlier_replays = device.replays
            with device.stepping():
                sampled = runner.sample(runner.forward(plan, loads))
            self.seen["replays" if device.replays > earlier_replays else "eager steps"] += 1
            return sampled

        with StrictDevice(self._gpu, self._inherent_waits).installed() as device:
            kernels = self._kernels_on(device)
            team = Team(self.config, kernels, seat)
            for peers in (team.ranks, team.stages, team.tensor, team.experts):
                if peers and peers.size > 1:
                    peers.group = mock.Mock()  # the device stands in for the collectives
            runner = start_runner(self.config, self.info, kernels, team, None)
            device.end_warm_up()
            warm_decisions = set(kernels.choices.asked)
            yield step
            device.check_nothing_was_compiled()
            check_decisions(kernels.choices, warm_decisions)
        self.seen["tuned choices"] += sum(way > 0 for way in kernels.choices.chosen.values())
        self.waits |= device.waits

    def _kernels_on(self, device):
        kernels = kernels_for(self._gpu, self.config.batch_invariant, getattr(torch, self.info.dtype))
        kernels.graphs = Graphs(device)
        kernels.graphs.on_failure = pytest.fail  # or else eager steps would hide it
        if self._graph_tokens:
            kernels.mixed_graph_tokens = self._graph_tokens
        if self._seed:
            kernels.choices = RandomChoices(self._seed)
        return kernels

    def _loads(self, plan, seat):
        """The steps of all ranks that share experts. The others decode or prefill as they like."""
        loads = []
        for _ in range(self.config.ranks_in_step):
            if self._rng.random() < 0.3:
                tokens = any_size(self._rng, self.config.max_num_batched_tokens)
                loads.append(Load(tokens, prefills=True, prompts=any_size(self._rng, self.config.max_num_seqs)))
            else:
                loads.append(Load(any_size(self._rng, self.config.max_num_seqs), prefills=False))
        loads[seat.rank] = Load.of(*int32s(plan.entries, 3)[1:])
        return loads

    def _serve(self, step, waves):
        """Requests arrive in bursts, with a budget that varies, and a step is queued behind the one before."""
        config, rng = self.config, self._rng
        speculator = self.info.speculation and RandomDrafts(config, self.info, rng)
        scheduler = Scheduler(config, self.info.cache_groups, speculator)
        plans, queued = [], deque()
        for wave in range(waves):
            arriving = self._requests(wave)
            while arriving or scheduler.sequences or queued:
                if arriving and rng.random() < 0.7:
                    for _ in range(any_size(rng, len(arriving))):
                        scheduler.add("", arriving.pop())
                budget = rng.choice([config.max_num_batched_tokens, any_size(rng, config.max_num_batched_tokens)])
                if plan := scheduler.plan(budget, 1.0):
                    plans.append(plan)
                    self._count(plan)
                    queued.append(step(plan))
                if queued and (len(queued) > 1 or not plan):
                    for output in scheduler.complete(queued.popleft().result()).get("", []):
                        self.seen["prefix hits"] += output.cached_tokens > 0
        return plans

    def _requests(self, wave):
        """Every other wave has more than can run at once. Prompts are starts of one text, so they share prefixes."""
        config, info, rng = self.config, self.info, self._rng
        count = max(len(SAMPLING), config.max_num_seqs + 2) if wave % 2 == 0 else 3
        shelf = AdapterShelf(config, info)
        adapters = ["", *map(shelf.find, shelf.names())] if config.adapter_slots else [""]
        longest_draft = info.speculation and info.speculation.num_speculative_tokens
        most_output = max(8, longest_draft or 0)
        longest = min(info.max_len - most_output, 2 * config.max_num_batched_tokens)
        requests = []
        for number in range(count):
            length = longest if number == count - 1 else any_size(rng, longest)
            prompt = [10 + position % 50 for position in range(length)]
            params = SamplingParams() if info.pooling else SamplingParams(**SAMPLING[(wave + number) % len(SAMPLING)])
            request = request_of(
                wave << 16 | count - number,
                prompt,
                1 if info.pooling else rng.randint(2, most_output),
                params,
                end_ids=[END_OF_TEXT],
                adapter=adapters[number % len(adapters)],
                guide=self._guide if number % 2 else None,
            )
            requests.append(request)
        return requests

    def _count(self, plan):
        _, counts, yields = int32s(plan.entries, 3)
        self.seen["steps"] += 1
        self.seen["chunks"] += any(yields == 0)
        self.seen["drafts"] += any(yields > 1)
        self.seen["mixed steps"] += any(counts == yields) and any(counts > yields)
