"""Steps that are run before the first request, so that none waits for a compiler or runs out of memory.

The block tables are still empty, so only the null block is written.
"""

import math
from array import array
from typing import NamedTuple

from greenroom.config import EngineConfig
from greenroom.kernels.interface import halves
from greenroom.messages import Admission, ModelInfo, Plan
from greenroom.runner.runner import Runner
from greenroom.sampling import SamplingParams


class StepShape(NamedTuple):
    counts: list[int]  # tokens, by sequence
    drafts: bool = False  # all but each sequence's first token are drafted
    scores_prompt: bool = False  # with prompt logprobs, all rows go through the last layer, and not only the sampled


def warm_up(runner: Runner, config: EngineConfig, info: ModelInfo, every_shape: bool) -> None:
    """The largest step of each kind comes first, so that the rest fit in its memory.

    All come after the graphs, because a capture gives cached memory back, and the profiling run must see it taken.
    """
    shapes = [StepShape([1])]
    if every_shape:
        runner.capture_graphs()
        shapes = _drafting_shapes(config, info) + _decoding_shapes(config) + _prefill_shapes(config, info)
    for shape in shapes:
        runner.sample(runner.forward(_plan_for(shape, config))).result()


def _plan_for(shape: StepShape, config: EngineConfig) -> Plan:
    """Its sequences ask for every adjustment that the sampler has."""
    admissions = []
    entries = array("i")
    for slot, count in enumerate(shape.counts):
        is_scored = shape.scores_prompt and slot == 0
        params = SamplingParams(
            top_p=0.9,
            repetition_penalty=1.1,
            logit_bias={1: 1.0},
            min_tokens=1,
            allowed_token_ids=[0, 1],
            logprobs=config.max_logprobs,
            prompt_logprobs=config.max_logprobs if is_scored else None,
        )
        # Only the prompt is scored, so a short one saves the head's time. The step computes `count` tokens anyway.
        prompt_length = 2 if is_scored else count
        admission = Admission(
            slot=slot,
            id=0,
            alone=False,
            tokens=bytes(4 * prompt_length),
            prompt_length=prompt_length,
            computed=0,
            seed=0,
            params=params,
            end_ids=[0],
        )
        admissions.append(admission)
        entries.extend([slot, count, count if shape.drafts else 1])
    return Plan(admissions, b"", entries.tobytes())


def _most_sequences(config: EngineConfig) -> int:
    return min(config.max_num_seqs, config.max_num_batched_tokens)


def _decoding_shapes(config: EngineConfig) -> list[StepShape]:
    return [StepShape([1] * sequences) for sequences in halves(_most_sequences(config))]


def _drafting_shapes(config: EngineConfig, info: ModelInfo) -> list[StepShape]:
    """These have the most rows of logits, because requests may be admitted to a step whose drafts are allotted."""
    if not info.speculation:
        return []
    allotted_rows = max(config.max_num_seqs, 1 + info.speculation.most_tokens)
    most_rows = min(allotted_rows + config.max_num_seqs - 1, config.max_num_batched_tokens)
    longest = info.max_len - 1
    shapes = [StepShape(_spread(rows, _most_sequences(config), longest), drafts=True) for rows in halves(most_rows)]
    if info.draft and longest > 1:  # its head has a row for each sequence that has a draft
        most_drafting = min(most_rows // 2, config.max_num_seqs)
        shapes += [StepShape([2] * sequences, drafts=True) for sequences in halves(most_drafting) if sequences]
    return shapes


def _prefill_shapes(config: EngineConfig, info: ModelInfo) -> list[StepShape]:
    longest = info.max_len if info.pooling else info.max_len - 1  # a sampled token needs a place too
    most_tokens = config.max_num_batched_tokens
    most_sequences = _most_sequences(config)
    shapes = [StepShape(_spread(most_tokens, most_sequences, longest))]
    for tokens in halves(most_tokens):
        fewest_sequences = min(most_sequences, math.ceil(tokens / longest))
        shapes.append(StepShape(_spread(tokens, fewest_sequences, longest), scores_prompt=not info.pooling))
    return shapes


def _spread(tokens: int, sequences: int, longest: int) -> list[int]:
    """Nearly equal counts, none of them 0."""
    sequences = min(sequences, tokens)
    return [min(longest, (tokens + index) // sequences) for index in range(sequences)]
