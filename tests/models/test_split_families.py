"""Every family, split among real processes, against transformers. The test plays the engine cores."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM

from greenroom.actors.lockstep import IDLE
from greenroom.actors.placement import seats_of
from greenroom.config import EngineConfig
from greenroom.engine.scheduler import Scheduler
from greenroom.inspection.inspector import inspect_model
from greenroom.kernels.choice import choose_kernels
from greenroom.models.team import Team
from greenroom.runner.passes import Load
from greenroom.runner.slots import int32s
from greenroom.runner.start import start_runner
from greenroom.sampling import SamplingParams
from tests.models.test_families import Models, prompts_of
from tests.models_for_tests import FAMILIES
from tools.in_process import SMALL, ours_and_theirs, request_of

WITH_EXPERTS = [name for name, settings in FAMILIES.items() if any("experts" in key for key in settings)]
STEP_SECONDS = 240  # the first may compile the kernels
worker = {}  # in a worker's process, what it keeps between calls


def connect(config, seat, meeting):
    torch.set_num_threads(1)
    worker["kernels"] = choose_kernels(config, "float32", "cpu", threads=1)
    worker["team"] = Team(config, worker["kernels"], seat)
    worker["team"].connect(meeting)


@torch.inference_mode()
def load(config, info):
    worker["runner"] = start_runner(config, info, worker["kernels"], worker["team"], None)


@torch.inference_mode()
def step(plan, loads):
    result = worker["runner"].sample(worker["runner"].forward(plan, loads)).result()
    return result if worker["team"].samples else None


class Workers:
    """They connect once, and then load one model after another."""

    def __init__(self, models, settings):
        self._models = models
        self._settings = SMALL | settings | {"kernels": "cpu", "tokenizer": str(models.tokenizer)}
        self.seats = seats_of(self.config_of("any"))
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self.pools = [ProcessPoolExecutor(1, context) for _ in self.seats]

    def config_of(self, model):
        return EngineConfig.of(self._settings | {"model": model})

    def call(self, function, arguments_of):
        calls = [pool.submit(function, *arguments_of(seat)) for pool, seat in zip(self.pools, self.seats, strict=True)]
        return [call.result(STEP_SECONDS) for call in calls]

    def step(self, plans):
        """From each rank's plan to its result."""
        loads = [Load.of(*int32s(plan.entries, 3)[1:]) for plan in plans]
        return [result for result in self.call(step, lambda seat: (plans[seat.rank], loads)) if result]

    def check(self, family):
        folder, prompts = self._models.folder_of(family), prompts_of(1, 17, 110, 3)
        config, results = self.config_of(folder), [([], []) for _ in prompts]
        info = inspect_model(config)
        self.call(load, lambda _: (config, info))
        schedulers = [Scheduler(config, info.cache_groups) for _ in range(config.ranks_in_step)]
        for key, prompt in enumerate(prompts):  # so one rank decodes while the other prefills, and is idle first
            schedulers[key % len(schedulers)].add("", request_of(key, prompt, 6, SamplingParams(logprobs=5)))
        while any(scheduler.sequences for scheduler in schedulers):
            plans = [scheduler.plan(config.max_num_batched_tokens, 1.0) or IDLE for scheduler in schedulers]
            for scheduler, plan, result in zip(schedulers, plans, self.step(plans), strict=True):
                for output in scheduler.complete(result).get("", []) if plan is not IDLE else ():
                    results[output.id][0].extend(output.tokens)
                    results[output.id][1].extend(output.logprobs)
        ours, theirs = ours_and_theirs([AutoModelForCausalLM.from_pretrained(folder)], prompts, results)
        print(f"{family}: worst error {(ours - theirs).abs().max():.1e}")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


@contextmanager
def connected(models, folder, **settings):
    workers, others = Workers(models, settings), set(multiprocessing.active_children())
    try:
        workers.call(connect, lambda seat: (workers.config_of("any"), seat, str(folder / "meeting")))
        yield workers
    finally:
        for process in set(multiprocessing.active_children()) - others:  # after a failure, some wait for a peer
            process.kill()
        for pool in workers.pools:
            pool.shutdown()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("families"))


@pytest.fixture(scope="module")
def pipeline(models, tmp_path_factory):
    with connected(models, tmp_path_factory.mktemp("pipeline"), tensor_parallel_size=2, pipeline_parallel_size=2) as it:
        yield it


@pytest.fixture(scope="module")
def ranks(models, tmp_path_factory):
    settings = {"enable_expert_parallel": True, "data_parallel_size": 2, "tensor_parallel_size": 2}
    with connected(models, tmp_path_factory.mktemp("ranks"), **settings) as it:
        yield it


@pytest.mark.parametrize("family", FAMILIES)
def test_split_by_tensor_and_by_layer_it_matches_transformers(pipeline, family):
    pipeline.check(family)


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_with_its_experts_spread_it_matches_transformers(ranks, family):
    ranks.check(family)
