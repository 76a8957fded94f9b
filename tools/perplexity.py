"""What each `--quantization` costs a model: `python -m tools.perplexity MODEL TEXT_FILE --compare int8 int4`.

The text is cut and scored as llama.cpp's llama-perplexity does it, so the figures can stand side by side: separate
windows, of which only the second halves count. The model as stored, with the other flags, is the baseline.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from greenroom.cli.flags import add_settings
from greenroom.config import EngineConfig
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.inspection.inspector import inspect_model
from greenroom.kernels.choice import choose_kernels
from greenroom.kernels.interface import Batch
from greenroom.models.loading import load_models
from greenroom.models.team import Team


def scorer(settings: dict[str, Any], window: int, threads: int) -> tuple[Callable[[Tensor], Tensor], Tokenizer]:
    """The function gives a window's logprobs, from the middle up to the token before the last."""

    def logprobs(ids: Tensor) -> Tensor:
        hidden = model.hidden_states(ids.to(kernels.device), [batch] * len(info.cache_groups), places[window // 2 : -1])
        return model.head(hidden).log_softmax(-1).cpu()

    config = EngineConfig.of(settings | {"max_model_len": window})
    info, blocks = inspect_model(config), -(-window // config.block_size)
    kernels = choose_kernels(config, info.dtype, info.gpus[0].device if info.gpus else "cpu", threads)
    build, model = load_models(config, info, kernels, Team(config, kernels, None), None)[0]
    build.allocate_caches([blocks] * len(info.cache_groups))
    places = torch.arange(window, dtype=torch.int32, device=kernels.device)
    batch = Batch(places, 0 * places, places.new_tensor([0, window]), places[None, :blocks])
    return logprobs, Tokenizer(info.tokenizer_folder)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", metavar="MODEL")
    parser.add_argument("text", type=Path, metavar="TEXT_FILE")
    parser.add_argument("--compare", nargs="+", default=[], metavar="QUANTIZATION")
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--windows", type=int, default=24)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    add_settings(parser, EngineConfig)
    settings = vars(parser.parse_args())
    name, text, kinds, window, count, threads = map(
        settings.pop, ("name", "text", "compare", "window", "windows", "threads")
    )
    torch.set_num_threads(1)  # the kernels have their own
    baseline, tokenizer = scorer(settings | {"model": name}, window, threads)
    others = [scorer(settings | {"model": name, "quantization": kind}, window, threads)[0] for kind in kinds]
    ids = torch.tensor(tokenizer.encode(text.read_text("utf-8"), add_special_tokens=False), dtype=torch.int32)
    if len(ids) < count * window:
        parser.error(f"{text} has {len(ids)} tokens, too few for {count} windows of {window}")
    measures = []
    for piece in ids[: count * window].view(count, window):
        exact, targets = baseline(piece), piece[window // 2 + 1 :, None].long()
        for logprobs in (exact, *(other(piece) for other in others)):
            divergence = (exact.exp() * (exact - logprobs)).sum(1)
            measures.append(torch.stack([-logprobs.gather(1, targets)[:, 0], divergence]).double())
    print("| Weights | Perplexity | Loss | Mean KL |\n|---|---|---|---|")
    results = [torch.cat(measures[index :: 1 + len(kinds)], 1) for index in range(1 + len(kinds))]
    for kind, (surprise, divergence) in zip(["baseline", *kinds], results, strict=True):
        excess = surprise - results[0][0]
        ratio, error = math.exp(excess.mean()), excess.std() / math.sqrt(len(excess))
        loss = f"{ratio - 1:+.2%} ± {ratio * error:.2%}"
        print(f"| {kind} | {math.exp(surprise.mean()):.3f} | {loss} | {divergence.mean():.5f} |")


if __name__ == "__main__":
    main()
