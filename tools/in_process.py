"""The scheduler and the runner in one process, to compare their logprobs with transformers'."""

from array import array
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.engine.scheduler import Scheduler
from greenroom.engine.speculation import Speculator
from greenroom.inspection.inspector import inspect_model
from greenroom.kernels.choice import choose_kernels
from greenroom.messages import Attempt, Logprobs, Submit
from greenroom.models.team import Team
from greenroom.runner.start import start_runner
from greenroom.sampling import SamplingParams

Results = list[tuple[list[int], list[Logprobs]]]
SMALL = {"kv_cache_memory_bytes": 32 << 20, "max_num_batched_tokens": 48, "max_num_seqs": 16}


class Engine:
    def __init__(self, model: Path | str, directory: Path | str = "", **settings: Any) -> None:
        self.config = config = EngineConfig.of({"model": model} | SMALL | settings)
        self.info = info = inspect_model(config, str(directory))
        kernels = choose_kernels(config, info.dtype, info.gpus[0].device if info.gpus else "cpu", threads=2)
        self._runner = start_runner(config, info, kernels, Team(config, kernels, None), None)

    def run(self, requests: list[Submit], speculator: Speculator | None = None) -> Results:
        """From an empty cache. The requests are numbered from 0."""
        scheduler, runner = Scheduler(self.config, self.info.cache_groups, speculator), self._runner
        results: Results = [([], []) for _ in requests]
        for request in requests:
            scheduler.add("", request)
        while plan := scheduler.plan(self.config.max_num_batched_tokens, 1.0):
            for output in scheduler.complete(runner.sample(runner.forward(plan)).result()).get("", []):
                results[output.id][0].extend(output.tokens)
                results[output.id][1].extend(output.logprobs or ())
        return results


def request_of(key: int, prompt: list[int], max_tokens: int, params: SamplingParams, **more: Any) -> Submit:
    attempts = [Attempt(key, 1, prompt[0], [], False)]
    packed = array("i", prompt).tobytes()
    end_ids = more.pop("end_ids", [])
    return Submit(packed, b"", [], params, max_tokens, end_ids, 0, key, attempts, request_id=key, **more)


def generate(model: Path | str, prompts: list[list[int]], max_tokens: int, count: int, **settings: Any) -> Results:
    """For each prompt, its sampled tokens and their scores, with `count` alternatives."""
    params = SamplingParams(logprobs=count)
    return Engine(model, **settings).run([request_of(key, one, max_tokens, params) for key, one in enumerate(prompts)])


def ours_and_theirs(oracles: list[Any], prompts: list[list[int]], results: Results) -> tuple[Tensor, ...]:
    """The logprobs that we reported, and each oracle's for the same tokens."""
    ours, theirs = [], [[] for _ in oracles]
    for prompt, (tokens, scores) in zip(prompts, results, strict=True):
        ids = torch.tensor([[token, *score.top_ids] for token, score in zip(tokens, scores, strict=True)])
        ours.append(torch.tensor([[score.logprob, *score.top_logprobs] for score in scores]))
        for oracle, rows in zip(oracles, theirs, strict=True):
            with torch.no_grad():
                logits = oracle(torch.tensor([prompt + tokens], device=oracle.device)).logits[0, len(prompt) - 1 : -1]
            rows.append(logits.float().log_softmax(-1).cpu().gather(1, ids))
    return torch.cat(ours), *map(torch.cat, theirs)
