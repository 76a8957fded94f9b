"""The time of each kernel in the runner's real steps. torch's profiler names them, so a new kernel needs no entry."""

import random

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from greenroom.engine.scheduler import Scheduler
from greenroom.sampling import SamplingParams
from tools.gpu_check.check import DEFAULT_LIMITS, Check
from tools.gpu_check.records import KernelTime
from tools.in_process import Engine, request_of

STEPS = 4
PROMPTS_IN_A_STEP = 4


class SteppedEngine(Engine):
    def start(self, count: int, length: int, max_tokens: int) -> None:
        """From an empty cache, with this many random prompts."""
        rng = random.Random(0)
        self.scheduler = Scheduler(self.config, self.info.cache_groups)
        for key in range(count):
            prompt = rng.choices(range(self.info.vocab_size), k=length)
            self.scheduler.add("", request_of(key, prompt, max_tokens, SamplingParams()))

    def step(self, budget: int) -> None:
        plan = self.scheduler.plan(budget, 1.0)
        if not plan:
            raise RuntimeError("The requests ended early: the KV cache is too small for them all to run at once")
        self.scheduler.complete(self._runner.sample(self._runner.forward(plan)).result())


@torch.inference_mode()
def kernel_times(check: Check, shape: str, cache_size: str) -> None:
    """With a server's limits, and so with the kernels that were tuned for it."""
    settings = DEFAULT_LIMITS | {"kv_cache_memory_bytes": "64M" if check.rehearsal else cache_size}
    engine = SteppedEngine(check.model(shape, weights=False), kernels=check.kernels, load_format="dummy", **settings)
    budget = PROMPTS_IN_A_STEP * check.prompt_length

    for work, streams in {"one stream": 1, "decode in a crowd": check.crowd}.items():
        engine.start(streams, check.context, max_tokens=check.output_length)
        while engine.scheduler.waiting or not all(one.decoding for one in engine.scheduler.running):
            engine.step(budget)
        check.expect(len(engine.scheduler.running) == streams, f"The KV cache does not hold {streams} streams")
        _profile(check, engine, f"{shape}, {work}", budget)

    engine.start(PROMPTS_IN_A_STEP * (1 + STEPS), check.prompt_length, max_tokens=1)
    _profile(check, engine, f"{shape}, prefill", budget)


def _profile(check: Check, engine: SteppedEngine, work: str, budget: int) -> None:
    """A rehearsal has torch's own operations on the CPU in place of kernels."""
    engine.step(budget)  # the first of its kind may be slower
    activity = ProfilerActivity.CPU if check.rehearsal else ProfilerActivity.CUDA
    with profile(activities=[activity], acc_events=True) as profiler:  # torch 2.11 warns without `acc_events`
        for _ in range(STEPS):
            engine.step(budget)
    device = DeviceType.CPU if check.rehearsal else DeviceType.CUDA
    kernels = [event for event in profiler.key_averages() if event.device_type == device]
    check.expect(kernels, f"{work}: the profiler saw no kernel")
    for kernel in kernels:
        microseconds = kernel.self_cpu_time_total if check.rehearsal else kernel.self_device_time_total
        check.output.add(KernelTime(check.part, work, kernel.key, microseconds / STEPS, kernel.count / STEPS))
