"""Checks and tunes the kernels unless a verdict is cached, and then acts on the verdict."""

import time
from collections.abc import Callable

import msgspec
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

# At a case, or at tuning, that end with the process. The user may have stopped one, but a compiler may crash or hang.
_MOST_ATTEMPTS = 2


class SelfCheck:
    def __init__(
        self, kernels: TritonKernels, calls: list[Call], limits: Limits, vocab_size: int, warn: Callable[[str], None]
    ) -> None:
        """`vocab_size` is 0 for a worker that has no logits to sample from."""
        self._kernels = kernels
        self._warn = warn
        on_gpu = kernels.device.type == "cuda"
        self._card = torch.cuda.get_device_name(kernels.device) if on_gpu else "Triton's interpreter"
        limits = limits.as_reached()
        self._cases = model_cases(kernels, calls, steps_within(limits, kernels.mixed_graph_tokens), limits)
        if vocab_size:
            self._cases += sampling_cases(kernels.device, vocab_size)
        titles = [case.title for case in self._cases]
        self._file = VerdictFile(self._card, (kernels.target, kernels.dtype, kernels.batch_invariant, limits, titles))

    def run(self, timer: tuning.Timer | None) -> None:
        """Without a `timer`, nothing is tuned."""
        with self._file.locked():
            verdict = self._file.read()
            if not verdict.complete:
                started = time.monotonic()
                log.info("Checking the kernels on %s, as at each first start with these shapes", self._card)
                self._check(verdict, self._cases)
                log.info("Checked %d cases in %.1f s", len(self._cases), time.monotonic() - started)
            elif verdict.unchecked:
                self._check(verdict, [case for case in self._cases if case.title in verdict.unchecked])
            if timer and not self._kernels.batch_invariant and verdict.tuned is None:
                self._tune(verdict, timer)
        self._apply(verdict)

    def _check(self, verdict: Verdict, cases: list[Case]) -> None:
        attempts = {verdict.running: verdict.attempts}
        # The case that the last process ended in goes first, so that its count is not overwritten by another's.
        for case in sorted(cases, key=lambda case: case.title not in attempts):
            verdict.unchecked.pop(case.title, None)
            if case.kernel in verdict.wrong:
                continue
            verdict.running = case.title
            verdict.attempts = attempts.get(case.title, 0) + 1
            self._file.write(verdict)
            try:
                if verdict.attempts > _MOST_ATTEMPTS:
                    self._condemn(verdict, case, "it crashed or hung the process twice")
                elif fault := fault_in(self._kernels, case):
                    self._condemn(verdict, case, fault)
            except UncheckedError as error:
                verdict.unchecked[case.title] = str(error)
        passed = {case.kernel for case in self._cases if case.title not in verdict.unchecked}
        for case in self._cases:
            if case.kernel not in passed and case.kernel not in verdict.wrong:
                self._condemn(verdict, case, f"none of its cases could be run: {verdict.unchecked[case.title]}")
        verdict.complete = True
        verdict.running = ""
        self._file.write(verdict)

    def _condemn(self, verdict: Verdict, case: Case, fault: str) -> None:
        log.debug("Failed: %s", case.title)
        if obstacle := self._obstacle_to_stand_in(case.kernel):
            self._file.write(Verdict(self._card))  # the user may mend the cause, such as a missing header
            raise ConfigError(
                f"The Triton kernel {case.kernel} failed its self-check on {self._card}: {fault}, and {obstacle}. "
                f"The case was {case.title}"
            )
        verdict.wrong[case.kernel] = fault
        self._file.write(verdict)
        self._require_working_device(f"The kernel {case.kernel}")

    def _obstacle_to_stand_in(self, kernel: str) -> str:
        if kernel == "attend":
            return "torch has no paged attention to take its place"
        return "torch's cannot take its place under --batch-invariant" if self._kernels.batch_invariant else ""

    def _require_working_device(self, suspect: str) -> None:
        """After a bad address, CUDA refuses all work until the process ends. Its successor reads the verdict."""
        try:
            getattr(torch, self._kernels.device.type).synchronize()
        except RuntimeError as error:
            raise GreenroomError(f"{suspect} left the device unusable in the self-check: {error}") from None

    def _tune(self, verdict: Verdict, timer: tuning.Timer) -> None:
        if verdict.tunings_begun >= _MOST_ATTEMPTS:
            verdict.tuning_failure = "tuning did not finish"
            return
        verdict.tunings_begun += 1
        self._file.write(verdict)
        started = time.monotonic()
        cases = [one for one in self._cases if one.kernel not in verdict.wrong and one.title not in verdict.unchecked]
        tuned = tuning.tune(self._kernels, [case for case in cases if case.timed], timer)
        self._require_working_device("A tile that was being timed")
        faster = sum(bool(one.index) for one in tuned.values())
        log.info("Tuned %d decisions in %.1f s, and changed %d", len(tuned), time.monotonic() - started, faster)
        for case in cases if faster else ():
            if fault := self._undo_ways_that_fail(case):
                verdict.tuning_failure = f"once tuned, the kernel {case.kernel} failed ({fault})"
                self._require_working_device("A tuned tile")
        verdict.tuned = {name: one for name, one in tuned.items() if name in self._kernels.choices.chosen}
        self._file.write(verdict)

    def _undo_ways_that_fail(self, case: Case) -> str | None:
        """Returns the fault, if the case has one. Its decisions then go back to their defaults, which passed."""
        choices = self._kernels.choices
        choices.asked.clear()
        try:
            fault = fault_in(self._kernels, case)
        except UncheckedError as error:  # a way may need more memory than the default
            fault = str(error) if choices.asked else None
        for name in choices.asked if fault else ():
            choices.chosen.pop(name, None)
        return fault

    def _apply(self, own: Verdict) -> None:
        """Workers that share a model each compute its routers, so all must take the same ways to get the same bits."""
        kernels = self._kernels
        encoded = kernels.workers.exchange(msgspec.json.encode(own))
        wrong: dict[str, str] = {}
        kernels.choices.chosen = {}
        for verdict in reversed([msgspec.json.decode(one, type=Verdict) for one in encoded]):  # so the first one wins
            wrong |= verdict.wrong
            if verdict.card == own.card:
                kernels.choices.chosen |= {name: one.index for name, one in (verdict.tuned or {}).items()}

        stand_ins = TorchKernels(kernels.device, kernels.dtype)
        for kernel, fault in wrong.items():
            setattr(kernels, kernel, getattr(stand_ins, kernel))
            self._report(f"the Triton kernel {kernel} failed ({fault}), so torch's runs in its place, more slowly")
        for title, cause in list(own.unchecked.items())[:1]:
            self._report(f"{len(own.unchecked)} cases could not be run ({cause}), such as {title}")
        if own.tuning_failure:
            self._report(f"{own.tuning_failure}, so default tiles are used")
        if graphs := kernels.graphs:
            graphs.on_failure = lambda reason: self._warn(f"Self-check: {reason}, so steps run eagerly")
            graphs.enabled = wrong.keys().isdisjoint(MODEL_KERNELS)  # torch's may read values on the host

    def _report(self, finding: str) -> None:
        self._warn(f"Self-check: on {self._card}, {finding}. To check again, delete {self._file.folder}")
