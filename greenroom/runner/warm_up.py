"""Steps that are run before the first request, so that none waits for a compiler or runs out of memory."""

from array import array

from greenroom.config import EngineConfig
from greenroom.messages import Admission, Plan
from greenroom.runner.runner import Runner
from greenroom.sampling import SamplingParams


def warm_up(runner: Runner, config: EngineConfig, max_len: int, every_shape: bool) -> None:
    """The block tables are still empty, so only the null block is written."""
    params = SamplingParams(
        top_p=0.9, repetition_penalty=1.1, logprobs=config.max_logprobs, min_tokens=1, allowed_token_ids=[0, 1]
    )
    for counts in _shapes(runner, config, max_len - 1) if every_shape else [[1]]:
        admissions = [
            Admission(slot, 0, False, bytes(4 * count), count, 0, 0, params, [0]) for slot, count in enumerate(counts)
        ]
        entries = array("i", [field for slot, count in enumerate(counts) for field in (slot, count, 1)])
        runner.sample(runner.forward(Plan(admissions, b"", entries.tobytes()))).result()


def _shapes(runner: Runner, config: EngineConfig, longest: int) -> list[list[int]]:
    """Each step's tokens by sequence.

    The largest of a kind come first, so that the rest fit in their memory. Prefills come last, because capturing a
    graph gives cached memory back, and theirs must stay taken for the profiling run to see it.
    """

    def spread(tokens: int, sequences: int) -> list[int]:
        sequences = min(most_sequences, max(sequences, -(-tokens // longest)))
        return [min(longest, (tokens + index) // sequences) for index in range(sequences)]

    def halves(most: int) -> list[int]:
        return [-(-most >> halvings) for halvings in range(most.bit_length() + 1)]

    most_tokens = config.max_num_batched_tokens
    most_sequences = min(config.max_num_seqs, most_tokens)
    decoding = sorted({*halves(most_sequences), *runner.passes.graph_sizes()}, reverse=True)
    prefills = [spread(most_tokens, most_sequences), *(spread(tokens, 1) for tokens in halves(most_tokens))]
    return [spread(min(size, most_sequences), size) for size in decoding] + prefills
