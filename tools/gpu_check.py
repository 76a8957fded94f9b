"""Checks the GPU back end and measures it, with no network. It needs 80 GB of GPU memory and 20 GB of disk.

python -m tools.gpu_check [PART ...] [--rehearse]
"""

import argparse
import contextlib
import gc
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import uvloop
from rich.console import Console
from rich.table import Table
from transformers import AutoConfig, AutoModelForCausalLM

from greenroom.bench.load import run_load
from greenroom.bench.results import Run
from greenroom.bench.settings import BenchSettings
from tools.in_process import generate, ours_and_theirs
from tools.live_server import LiveServer, joined, wait_for
from tools.random_models import SHAPES, random_model, write_adapter, write_model

PARTS = (
    "kernels", "logits", "graphs", "families", "features", "split", "ceilings", "speed_1b", "speed_8b", "quantized",
    "invariant", "failover", "transformers",
)  # fmt: skip
FEW = "--max-num-seqs", "8", "--max-num-batched-tokens", "256", "--kv-cache-memory-bytes", "256M"  # a short start
NO_TESTS = 5  # pytest's exit status
TARGETS = {"1B, one stream": 750, "8B, one stream": 175, "8B, prefill": 38000, "8B, decode in a crowd": 12000}
SCHEMES = {"fp8": 8, "int8": 8.5, "int4": 4.5}  # bits for each weight, with its share of a scale
# Two layers of each. The rest is transformers' default, which has the published model's width and attention.
CUT_DOWN = {"num_hidden_layers": 2, "vocab_size": 512, "intermediate_size": 512}
FAMILIES = {
    "deepseek_v3": {"first_k_dense_replace": 1, "n_routed_experts": 32, "moe_intermediate_size": 256},
    "gpt_oss": {"num_local_experts": 16},
}
TOY_LATENTS = {"q_lora_rank": 32, "kv_lora_rank": 32, "moe_intermediate_size": 32}
TOY = TOY_LATENTS | {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}


def require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


class Check:
    """A rehearsal goes through the same steps on the CPU, with a toy model and a sixteenth of the lengths."""

    def __init__(self, folder: Path, rehearse: bool) -> None:
        self._folder, self._rehearse = folder, rehearse
        self._device, self._kernels, scale = ("cpu", "cpu", 16) if rehearse else ("cuda", "triton", 1)
        self._crowd, self._context, self._prompt, self._output = (size // scale for size in (256, 1000, 2048, 256))
        self.ours, self.invariant_rates, self.theirs, self.limits = ({} for _ in range(4))
        self.notes: list[str] = []

    def kernels(self) -> None:
        def passes(file: Path) -> bool:
            command = [sys.executable, "-m", "pytest", "-q", "--confcutdir", file.parent, file, "-k", "triton"]
            return subprocess.run(command, cwd=file.parents[2]).returncode in (0, NO_TESTS)

        tests = Path(__file__).parents[1] / "tests"
        files = [tests / "models/test_families.py", *tests.glob("kernels/test_*.py")]
        with ThreadPoolExecutor() as pool:  # most of the time goes into compiling
            require(
                all(pool.map(passes, [file for file in files if "compile" not in file.name])), "Kernel tests failed"
            )

    def logits(self) -> None:
        folder, prompts = self._model("1B"), self._prompts()
        load, dtypes = AutoModelForCausalLM.from_pretrained, (torch.float32, torch.bfloat16)
        oracles = [load(folder, dtype=dtype).to(self._device) for dtype in dtypes]
        for invariant in (False, True):
            ours, exact, rounded = ours_and_theirs(oracles, prompts, self._generate(prompts, batch_invariant=invariant))
            error, their_error = (ours - exact).abs().mean(), (rounded - exact).abs().mean()
            self.notes.append(f"Mean logprob error, {invariant=}: {error:.5f}; transformers in bf16: {their_error:.5f}")
            require(error <= their_error, "Our logprobs are further from float32 than transformers' bfloat16")

    def graphs(self) -> None:
        prompts = self._prompts()
        replayed = self._generate(prompts, batch_invariant=True)
        require(
            replayed == self._generate(prompts, batch_invariant=True, enforce_eager=True), "Graphs differ from eager"
        )
        alone = self._generate(prompts, batch_invariant=True, max_num_seqs=1, max_num_batched_tokens=19)
        require(replayed == alone, "The bits depend on the batch")

    def families(self) -> None:
        """Latent attention, sinks and grouped experts, at their real sizes and under graphs."""
        prompts, load = self._prompts(), AutoModelForCausalLM.from_pretrained
        for family, settings in FAMILIES.items():
            folder = self._folder / family
            config = AutoConfig.for_model(family, **CUT_DOWN | settings | (TOY if self._rehearse else {}))
            torch.manual_seed(0)
            with torch.device(self._device):
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
            tokenizer = str(self._model("toy"))
            results = self._generate(prompts, folder, tokenizer=tokenizer, max_num_seqs=2, max_model_len=2048)
            oracles = [load(folder, dtype=dtype).to(self._device) for dtype in (torch.float32, torch.bfloat16)]
            ours, exact, rounded = ours_and_theirs(oracles, prompts, results)
            shutil.rmtree(folder)
            # Rounding changes a few tokens' experts, and those would make up most of a mean.
            error, their_error = (ours - exact).abs().median(), (rounded - exact).abs().median()
            self.notes.append(f"Median logprob error, {family}: {error:.5f}; transformers in bf16: {their_error:.5f}")
            require(error <= their_error, f"Our {family} is further from float32 than transformers' bfloat16")

    def features(self) -> None:
        """A draft model, an adapter and the host's KV store, which must all leave the base model's bits alone."""
        prompts, model = self._prompts(), self._model("1B")
        write_adapter(adapter := self._folder / "adapter", SHAPES[self._shape("1B")]["hidden_size"])
        flags = (
            "--batch-invariant",
            "-sc.model",
            str(model),
            "--lora-modules",
            f"one={adapter}",
            "--kv-offloading-size",
            "0.5",
        )
        expected = [tokens for tokens, _ in self._generate(prompts, batch_invariant=True)]
        with self._server("1B", *flags, *FEW) as server:
            require(self._tokens(server, prompts) == expected, "Drafts changed the output")
            require(self._tokens(server, prompts, model="one") != expected, "The adapter changed nothing")
            server.wait_until_back("worker", 0, server.signal("worker", 0, signal.SIGKILL))
            require(self._tokens(server, prompts) == expected, "Blocks from the store changed the output")
            require(server.metric("vllm:external_prefix_cache_hits_total"), "Nothing came from the store")

    def split(self) -> None:
        if not self._rehearse and torch.cuda.device_count() < 2:
            self.notes.append("Splitting a model needs two GPUs, and was not checked")
            return
        prompts = self._prompts()
        expected = torch.tensor([scores[0].top_logprobs[0] for _, scores in self._generate(prompts)])
        for flag in ["-tp"] if self._rehearse else ["-tp", "-pp"]:
            with self._server("1B", flag, "2", *FEW) as server:
                choices = server.complete(prompt=prompts, temperature=0, logprobs=0, ignore_eos=True)["choices"]
            error = (torch.tensor([one["logprobs"]["token_logprobs"][0] for one in choices]) - expected).abs().max()
            require(error < 0.1, f"With {flag} 2, a logprob differs by {error:.3f}")

    def ceilings(self) -> None:
        side = 256 if self._rehearse else 8192
        square = torch.randn(side, side, dtype=torch.bfloat16, device=self._device)
        source, destination = torch.zeros(2, 16 * side * side, dtype=torch.bfloat16, device=self._device)
        bandwidth = 2 * source.nbytes / self._seconds(lambda: destination.copy_(source), 20)
        flops = 2 * side**3 / self._seconds(lambda: square @ square.T, 50)
        self.notes.append(f"Ceilings: copy {bandwidth / 1e9:,.0f} GB/s, bf16 product {flops / 1e12:,.1f} TFLOP/s")
        for shape in ("1B", "8B"):
            model = random_model(self._shape(shape), "meta")
            config, layers = model.config, model.model.num_parameters(exclude_embeddings=True)
            weights = 2 * (layers + config.vocab_size * config.hidden_size)
            cache = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * self._context
            attention = 2 * config.num_hidden_layers * config.hidden_size * self._prompt
            self.limits[f"{shape}, one stream"] = bandwidth / weights
            for scheme, bits in SCHEMES.items():
                self.limits[f"{shape} {scheme}, one stream"] = bandwidth / (weights * bits / 16)
            self.limits[f"{shape}, prefill"] = flops / (2 * layers + attention)
            self.limits[f"{shape}, decode in a crowd"] = bandwidth / (weights / self._crowd + cache)

    def speed_1b(self) -> None:
        with self._server("1B") as server:
            self.ours["1B, one stream"] = self._one_stream(server)

    def speed_8b(self) -> None:
        with self._server("8B") as server:
            self.ours |= self._rates(server)

    def quantized(self) -> None:
        """Small limits keep each start short: there are few kernels to compile, and one graph."""
        small = "--max-num-seqs", "1", "--max-num-batched-tokens", "16", "--max-model-len", "512"
        kernels, schemes = ("reference", ["int4"]) if self._rehearse else (self._kernels, SCHEMES)
        for scheme in schemes:
            flags = "--quantization", scheme, "--kernels", kernels, "--kv-cache-memory-bytes", "256M"
            with self._server("8B", *flags, *small) as server:
                self.ours[f"8B {scheme}, one stream"] = self._one_stream(server)

    def invariant(self) -> None:
        with self._server("8B", "--batch-invariant") as server:
            self.invariant_rates |= self._rates(server)

    def failover(self) -> None:
        requests = [
            {"prompt": prompt, "seed": 1, "max_tokens": 1000, "ignore_eos": True, "return_token_ids": True}
            for prompt in self._prompts()
        ]
        with self._server("8B", "--batch-invariant") as server, ThreadPoolExecutor(len(requests)) as pool:
            streams = pool.map(lambda request: joined(server.stream(**request)), requests)
            wait_for(lambda: server.metric("vllm:generation_tokens_total"), 30)
            killed, pid = time.monotonic(), server.signal("worker", 0, signal.SIGKILL)
            server.wait_until_back("worker", 0, pid)
            self.notes.append(f"8B, a killed worker serves again after {time.monotonic() - killed:.1f} s (target: 15)")
            disturbed = list(streams)
            require(server.metric("greenroom:failovers_total"), "The kill interrupted no stream")
            twins = pool.map(lambda request: joined(server.stream(**request, cache_salt="twin")), requests)
            require(disturbed == list(twins), "A failed-over stream differs from its twin")

    def transformers(self) -> None:
        def seconds(rows: int, length: int, tokens: int) -> float:
            ids = torch.randint(3, 500, (rows, length), device=self._device)
            return self._seconds(lambda: model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens), 1)

        for shape in ("1B", "8B"):
            model = random_model(self._shape(shape), self._device)
            self.theirs[f"{shape}, one stream"] = 32 / seconds(1, 32, 32)
        self.theirs["8B, prefill"] = 4 * self._prompt / seconds(4, self._prompt, 1)
        rows = self._crowd // 4  # its prefill of the whole crowd does not fit
        decoding = seconds(rows, self._context, 33) - seconds(rows, self._context, 1)
        self.theirs["8B, decode in a crowd"] = rows * 32 / decoding

    def report(self) -> None:
        table = Table("Tokens/s", "Ours", "H100 target", "This card's limit", "transformers", "--batch-invariant")
        for work in TARGETS | self.ours:
            columns = self.ours, TARGETS, self.limits, self.theirs, self.invariant_rates
            cells = [f"{column[work]:,.0f}" if work in column else "" for column in columns]
            if cells[0] and cells[-1]:
                cells[-1] += f" ({self.invariant_rates[work] / self.ours[work] - 1:+.0%})"
            table.add_row(work, *cells)
        table.title = "A rehearsal: no figure is a GPU's" if self._rehearse else torch.cuda.get_device_name()
        table.caption = f"A crowd is {self._crowd} streams at {self._context} tokens; transformers has a quarter of it"
        Console(width=120, markup=False).print(table, *self.notes, sep="\n")

    def _tokens(self, server: LiveServer, prompts: list[list[int]], **fields: Any) -> list[list[int]]:
        """As `_generate` draws them."""
        fields |= {"max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
        return [server.complete(prompt=one, seed=one[0], **fields)["choices"][0]["token_ids"] for one in prompts]

    def _rates(self, server: LiveServer) -> dict[str, float]:
        prefill = self._load(server, 8, requests=64, input_len=self._prompt, output_len=1)
        crowd = {"requests": self._crowd, "input_len": self._context - self._output // 2}
        self._load(server, self._crowd, **crowd, output_len=1)  # so that the next run finds its prompts cached
        with self._watching_idleness():
            decode = self._load(server, self._crowd, **crowd, output_len=self._output)
        return {
            "8B, one stream": self._one_stream(server),
            "8B, prefill": prefill.prompt_tokens / prefill.seconds,
            "8B, decode in a crowd": decode.output_tokens_per_s,
        }

    def _one_stream(self, server: LiveServer) -> float:
        return self._load(server, 1, requests=3, input_len=32, output_len=self._output).output_tokens_per_s

    def _load(self, server: LiveServer, clients: int, **settings: Any) -> Run:
        run = uvloop.run(run_load(BenchSettings(seed=0, **settings), server.url, clients, [], lambda *_: None))
        require(not run.errors, f"Requests failed: {run.errors}")
        return run

    @contextlib.contextmanager
    def _watching_idleness(self) -> Iterator[None]:
        if not shutil.which("nvidia-smi"):
            yield
            return
        query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "200"]
        card = f"--id=GPU-{torch.cuda.get_device_properties().uuid}"
        with subprocess.Popen([*query, card], stdout=subprocess.PIPE, text=True) as watcher:
            try:
                yield
            finally:
                watcher.terminate()
            if samples := [int(word) for word in watcher.communicate()[0].split() if word.isdigit()]:
                self.notes.append(f"GPU idle in a crowd: {100 - statistics.median(samples):g}% (target: under 3%)")

    def _seconds(self, work: Callable[[], Any], repeats: int) -> float:
        """The first round warms up."""
        for _ in range(2):
            started = time.perf_counter()
            for _ in range(repeats):
                work()
            getattr(torch, self._device).synchronize()
        return (time.perf_counter() - started) / repeats

    def _prompts(self) -> list[list[int]]:
        rng = random.Random(0)
        return [[rng.randrange(3, 500) for _ in range(length)] for length in (1, 17, 40, 300, self._context)]

    def _generate(self, prompts: list[list[int]], folder: Path | None = None, **settings: Any) -> Any:
        sizes = {"kv_cache_memory_bytes": "256M", "max_num_batched_tokens": 256}
        return generate(folder or self._model("1B"), prompts, 24, 10, kernels=self._kernels, **sizes | settings)

    def _server(self, shape: str, *flags: str) -> LiveServer:
        folder = self._model(shape)
        gc.collect()
        torch.cuda.empty_cache()
        return LiveServer(folder, "--kernels", self._kernels, "--gpu-memory-utilization", "0.85", *flags)

    def _shape(self, shape: str) -> str:
        return "toy" if self._rehearse else shape

    def _model(self, shape: str) -> Path:
        if not (folder := self._folder / self._shape(shape)).exists():
            write_model(folder, folder.name, self._device)
        return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rehearse", action="store_true", help="try this script itself, on the CPU")
    arguments, failed = parser.parse_args(), []
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part {', '.join(unknown)}")
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU")
    with tempfile.TemporaryDirectory() as folder:
        check = Check(Path(folder), arguments.rehearse)
        for part in arguments.parts or PARTS:
            started = time.monotonic()
            try:
                getattr(check, part)()
            except Exception:  # the other parts still have something to say
                traceback.print_exc()
                failed.append(part)
            print(f"{part}: {'FAILED' if part in failed else 'done'} in {time.monotonic() - started:.0f} s", flush=True)
        check.report()
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
