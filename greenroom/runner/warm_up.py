"""Steps that are run before the first request, so that none waits for a compiler or runs out of memory."""

from array import array

from greenroom.config import EngineConfig
from greenroom.messages import Admission, Plan
from greenroom.runner.runner import Runner
from greenroom.sampling import SamplingParams


def warm_up(runner: Runner, config: EngineConfig, max_len: int, every_shape: bool) -> None:
    """The block tables are still empty, so only the null block is written."""
    params = SamplingParams(top_p=0.9, repetition_penalty=1.1, logprobs=config.max_logprobs, min_tokens=1)
    for counts in _shapes(runner, config, max_len - 1) if every_shape else [[1]]:
        admissions = [
            Admission(slot, 0, False, bytes(4 * count), count, 0, 0, params, [0]) for slot, count in enumerate(counts)
        ]
        entries = array("i", [field for slot, count in enumerate(counts) for field in (slot, count, 1)])
        runner.sample(runner.forward(Plan(admissions, b"", entries.tobytes()))).result()


def _shapes(runner: Runner, config: EngineConfig, longest: int) -> list[list[int]]:
    """Each step's tokens by sequence. The largest come first, so that the rest fit in the memory that they leave."""
    tokens = config.max_num_batched_tokens
    sequences = min(config.max_num_seqs, tokens)
    shapes = [[min(longest, tokens // sequences)] * sequences]
    shapes += [[min(longest, tokens >> halvings)] for halvings in range(tokens.bit_length())]
    return shapes + [[1] * min(size, sequences) for size in reversed(runner.graph_sizes())]
