"""Tells the Triton kernels' self-check what a worker's models call, and how large their steps can be."""

from collections.abc import Callable
from functools import partial

import torch

from greenroom.config import EngineConfig
from greenroom.kernels.gpu import TritonKernels
from greenroom.kernels.interface import Batch
from greenroom.kernels.self_check.calls import CallRecorder
from greenroom.kernels.self_check.procedure import SelfCheck
from greenroom.kernels.self_check.steps import Limits
from greenroom.kernels.self_check.tuning import time_on_gpu
from greenroom.messages import ModelInfo
from greenroom.models.builder import Builder
from greenroom.models.model import Model

_LEAST_HEAD_ROWS = 512  # logits for a whole step's tokens would take gigabytes, and no step makes them
_INTERPRETED_TOKENS, _INTERPRETED_LENGTH = 2, 80  # the interpreter is slow, and has one tile for all sizes


def check_kernels(
    config: EngineConfig, info: ModelInfo, models: list[tuple[Builder, Model]], warn: Callable[[str], None]
) -> None:
    """The models have their weights, but no caches yet: the check has the use of that memory."""
    build = models[0][0]
    kernels, team = build.kernels, build.team
    assert isinstance(kernels, TritonKernels)
    tokens = config.max_num_batched_tokens
    head_rows = max(_LEAST_HEAD_ROWS, 2 * config.max_num_seqs)  # drafts may double them
    recorder = CallRecorder(kernels)
    zeros = torch.zeros(2, dtype=torch.int32, device=kernels.device)
    batches = [Batch(zeros[:1], zeros[:1], zeros, zeros[None])] * max(1, len(info.cache_groups))
    team.step_tokens[:] = [1] * team.ranks.size
    for _, model in models:
        inputs = zeros[:1] if team.stages.first else torch.zeros(1, model.width, device=kernels.device)
        hidden = recorder.record(partial(_first_token, model, inputs, batches), tokens)
        if team.stages.last:
            recorder.record(partial(model.head, hidden), head_rows)

    on_gpu = kernels.device.type == "cuda"
    limits = Limits(
        tokens=tokens if on_gpu else min(tokens, _INTERPRETED_TOKENS),
        sequences=config.max_num_seqs if on_gpu else 1,
        max_len=info.max_len if on_gpu else min(info.max_len, _INTERPRETED_LENGTH),
        block_size=config.block_size,
        cache_dtype=build.cache_dtype,
    )
    vocab_size = info.vocab_size if team.stages.last and not info.pooling else 0
    SelfCheck(kernels, list(recorder.calls.values()), limits, vocab_size, warn).run(time_on_gpu if on_gpu else None)
    torch.cuda.empty_cache()


def _first_token(model: Model, inputs: torch.Tensor, batches: list[Batch]) -> torch.Tensor:
    if model.adapters:
        model.adapters.choose(batches[0].slots)
    return model.hidden_states(inputs, batches)
