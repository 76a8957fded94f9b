"""Checks and tunes the kernels unless a verdict is cached, and then acts on the verdict."""

import time
from collections.abc import Callable

import torch

from greenroom.errors import ConfigError, GreenroomError
from greenroom.kernels.gpu import TritonKernels
from greenroom.kernels.gpu.stand_ins import TorchKernels
from greenroom.kernels.self_check import tuning
from greenroom.kernels.self_check.calls import MODEL_KERNELS, Call
from greenroom.kernels.self_check.cases import Case, model_cases, sampling_cases
from greenroom.kernels.self_check.comparison import UncheckedError, fault_in
from greenroom.kernels.self_check.steps import Limits, steps_within
from greenroom.kernels.self_check.verdict import Verdict, VerdictFile
from greenroom.logs import log

_MOST_TUNINGS = 2  # that end with the process: the user may have stopped one, but a tile may crash the compiler


class SelfCheck:
    def __init__(
        self, kernels: TritonKernels, calls: list[Call], limits: Limits, vocab_size: int, warn: Callable[[str], None]
    ) -> None:
        """`vocab_size` is 0 for a worker that has no logits to sample from."""
        self._kernels = kernels
        self._warn = warn
        self._on_gpu = kernels.device.type == "cuda"
        self._card = torch.cuda.get_device_name(kernels.device) if self._on_gpu else "Triton's interpreter"
        self._cases = model_cases(kernels, calls, steps_within(limits), limits)
        if vocab_size:
            self._cases += sampling_cases(kernels.device, vocab_size)
        titles = [case.title for case in self._cases]
        self._file = VerdictFile(self._card, (kernels.target, kernels.dtype, kernels.batch_invariant, limits, titles))

    def run(self, timer: tuning.Timer | None) -> None:
        """Without a `timer`, nothing is tuned."""
        with self._file.locked():
            verdict = self._file.read()
            if not verdict.complete:
                self._check(verdict)
            if timer and not self._kernels.batch_invariant and verdict.tuned is None:
                self._tune(verdict, timer)
        self._apply(verdict)

    def _check(self, verdict: Verdict) -> None:
        started = time.monotonic()
        log.info("Checking the kernels on %s, as at each first start with these shapes", self._card)
        for case in self._cases:
            if case.kernel in verdict.wrong:
                continue
            try:
                fault = fault_in(self._kernels, case)
            except UncheckedError as error:
                verdict.unchecked.setdefault(case.kernel, str(error))
                continue
            if fault:
                log.debug("Failed: %s", case.title)
                self._refuse_without_stand_in(case, fault)
                verdict.wrong[case.kernel] = fault
                self._file.write(verdict)
                self._require_working_device(f"The kernel {case.kernel}")
        verdict.complete = True
        self._file.write(verdict)
        log.info("Checked %d cases in %.1f s", len(self._cases), time.monotonic() - started)

    def _refuse_without_stand_in(self, case: Case, fault: str) -> None:
        """Such a verdict is not kept, since the cause may be one that the user can mend, such as a missing header."""
        if case.kernel == "attend":
            obstacle = "torch has no paged attention to take its place"
        elif self._kernels.batch_invariant:
            obstacle = "torch's cannot take its place under --batch-invariant"
        else:
            return
        raise ConfigError(
            f"The Triton kernel {case.kernel} failed its self-check on {self._card}: {fault}, and {obstacle}. "
            f"The case was {case.title}"
        )

    def _require_working_device(self, suspect: str) -> None:
        """After a bad address, CUDA refuses all work until the process ends. Its successor reads the verdict."""
        try:
            getattr(torch, self._kernels.device.type).synchronize()
        except RuntimeError as error:
            raise GreenroomError(f"{suspect} left the device unusable in the self-check: {error}") from None

    def _tune(self, verdict: Verdict, timer: tuning.Timer) -> None:
        if verdict.tunings_begun >= _MOST_TUNINGS:
            verdict.tuning_failure = "tuning did not finish"
            return
        verdict.tunings_begun += 1
        self._file.write(verdict)
        started = time.monotonic()
        cases = [case for case in self._cases if case.kernel not in verdict.wrong]
        tuned = tuning.tune(self._kernels, [case for case in cases if case.timed], timer)
        self._require_working_device("A tile that was being timed")
        faster = sum(bool(one.index) for one in tuned.values())
        log.info("Tuned %d decisions in %.1f s, and changed %d", len(tuned), time.monotonic() - started, faster)
        verdict.tuning_failure = self._fault_after_tuning(cases) if faster else ""
        verdict.tuned = {} if verdict.tuning_failure else tuned
        self._file.write(verdict)
        self._require_working_device("A tuned tile")

    def _fault_after_tuning(self, cases: list[Case]) -> str:
        for case in cases:
            try:
                fault = fault_in(self._kernels, case)
            except UncheckedError as error:
                fault = f"it could not be checked ({error})"
            if fault:
                return f"once tuned, the kernel {case.kernel} failed ({fault})"
        return ""

    def _apply(self, verdict: Verdict) -> None:
        def on_graph_failure(reason: str) -> None:
            verdict.graph_failure = reason
            with self._file.locked():
                self._file.write(verdict)
            self._report(f"{reason}, so steps run eagerly")

        kernels, graphs = self._kernels, self._kernels.graphs
        kernels.choices.chosen = {name: one.index for name, one in (verdict.tuned or {}).items()}
        stand_ins = TorchKernels(kernels.device, kernels.dtype)
        for kernel, fault in verdict.wrong.items():
            setattr(kernels, kernel, getattr(stand_ins, kernel))
            self._report(f"the Triton kernel {kernel} failed ({fault}), so torch's runs in its place, more slowly")
        for kernel, cause in verdict.unchecked.items():
            self._report(f"the kernel {kernel} could not be checked at every size ({cause})")
        if verdict.tuning_failure:
            self._report(f"{verdict.tuning_failure}, so the default tiles are used")
        if graphs:
            graphs.on_failure = on_graph_failure
            # torch's kernels may read values on the host, which a graph cannot.
            graphs.enabled = not verdict.graph_failure and verdict.wrong.keys().isdisjoint(MODEL_KERNELS)
            if verdict.graph_failure:
                self._report(f"{verdict.graph_failure}, so steps run eagerly")

    def _report(self, finding: str) -> None:
        self._warn(f"Self-check: on {self._card}, {finding}. To check again, delete {self._file.folder}")
