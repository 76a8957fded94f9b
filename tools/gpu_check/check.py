"""What a part works with: models, servers, sizes, and the means to record what it finds."""

import gc
import math
import os
import platform
import random
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import greenroom
from greenroom.config import EngineConfig, flag
from tools.gpu_check.records import Column, Figure, Note, Output, Rate, start_section
from tools.in_process import Results, generate
from tools.live_server import LiveServer
from tools.random_models import write_model, write_settings

# Kernels are tuned once for each set of step limits, so the parts keep to few sets: the defaults, and these.
SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 256, "max_model_len": 2048, "kv_cache_memory_bytes": "256M"}
SMALL_FLAGS = [word for name, value in SMALL.items() for word in (flag(name), str(value))]
DEFAULT_LIMITS = {name: getattr(EngineConfig(model="any"), name) for name in SMALL}
# Under --batch-invariant and on a CPU, drafts are on by default. How often they are right means nothing here.
NO_DRAFTS = "-sc.method", "none"
NEW_TOKENS = 24


class Check:
    """A rehearsal goes through the same steps on the CPU, with toy models and a sixteenth of the lengths."""

    def __init__(self, part: str, output: Output, models: Path, rehearsal: bool) -> None:
        self.part = part
        self.output = output
        self.models = models  # a folder that all the parts share
        self.rehearsal = rehearsal
        self.device = "cpu" if rehearsal else "cuda"
        self.kernels = "cpu" if rehearsal else "triton"
        self.crowd = self.scaled(256)  # streams
        self.context = self.scaled(1000)  # tokens that each of them has
        self.prompt_length = self.scaled(2048)
        self.output_length = self.scaled(256)

    def scaled(self, size: int) -> int:
        return size // 16 if self.rehearsal else size

    def rate(self, work: str, tokens_per_s: float, column: Column = "ours") -> None:
        self.output.add(Rate(self.part, work, column, tokens_per_s))

    def figure(self, name: str, value: float, unit: str = "") -> None:
        if math.isfinite(value):
            self.output.add(Figure(self.part, name, float(value), unit))
        else:
            self.expect(False, f"{name} is {value}")

    def note(self, text: str) -> None:
        self.output.add(Note(self.part, "fact", text))

    def skip(self, reason: str) -> None:
        self.output.add(Note(self.part, "skip", reason))

    def expect(self, condition: object, problem: str) -> None:
        """A problem fails the part, which goes on to its other figures."""
        if not condition:
            self.output.add(Note(self.part, "problem", problem))

    def shape(self, name: str) -> str:
        if not self.rehearsal:
            return name
        return "toy" if name in ("1B", "8B") else f"toy {name}"

    def model(self, name: str, weights: bool = True) -> Path:
        """It is written once for all the parts. Without weights it needs `--load-format dummy`."""
        shape = self.shape(name)
        folder = self.models / (shape if weights else f"{shape} dummy").replace(" ", "-")
        if not folder.exists():
            unfinished = self.models / "unfinished"  # a part may be killed while it writes
            shutil.rmtree(unfinished, ignore_errors=True)
            if weights:
                write_model(unfinished, shape, self.device)
            else:
                write_settings(unfinished, shape)
            unfinished.rename(folder)
        return folder

    def prompts(self) -> list[list[int]]:
        rng = random.Random(0)
        return [[rng.randrange(3, 500) for _ in range(length)] for length in (1, 17, 40, 300, self.context)]

    def generate(self, model: Path, **settings: Any) -> Results:
        """For `prompts`, in this process."""
        self.free_memory()
        return generate(model, self.prompts(), NEW_TOKENS, 10, kernels=self.kernels, **SMALL | settings)

    @contextmanager
    def server(self, model: Path, *flags: str) -> Iterator[LiveServer]:
        self.free_memory()
        if "--kernels" not in flags:
            flags = *flags, "--kernels", self.kernels
        log = self.output.server_log
        start_section(log, f"{self.part}: greenroom serve {model.name} {' '.join(flags)}")
        started = time.monotonic()
        # The part's deadline bounds the start. In our process group, the server ends when that group is killed.
        with LiveServer(model, *flags, log_file=log, start_seconds=math.inf, start_new_session=False) as server:
            self.figure("Start", time.monotonic() - started, "s")
            yield server

    def free_memory(self) -> None:
        """A server sizes its cache by the card's memory, and refuses to start if another process holds much of it."""
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()


def describe_machine(check: Check) -> None:
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    check.note(f"Python {platform.python_version()}, {packages}; {len(os.sched_getaffinity(0))} CPUs")
    check.note(f"Source: {Path(greenroom.__file__).parent}")
    if check.rehearsal:
        return
    if not torch.cuda.is_available():
        raise RuntimeError("torch sees no GPU; --rehearse needs none")
    free, total = torch.cuda.mem_get_info()
    cards = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    check.note(f"{cards}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free")
