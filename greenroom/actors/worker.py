"""A worker: one device's weights, KV cache and sampler, and a plain loop that runs plans on them."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

import msgspec
import torch

from greenroom.actors.base import TICK_SECONDS, Actor, Context
from greenroom.actors.blame import MOST_QUEUED, StepRecord
from greenroom.actors.lockstep import IDLE, Lockstep, decode_plan
from greenroom.actors.machine import keep_freed_memory
from greenroom.actors.placement import pin_cpus, pin_memory
from greenroom.errors import GreenroomError
from greenroom.kernels.choice import choose_kernels
from greenroom.kernels.interface import Kernels
from greenroom.messages import Message, ModelInfo, Notice, Placement, Plan, Roster, Seat, Wake
from greenroom.models.team import Team
from greenroom.runner.mover import Mover
from greenroom.runner.passes import Load
from greenroom.runner.pooler import Pooled
from greenroom.runner.runner import Runner
from greenroom.runner.sampler import Sampled
from greenroom.runner.start import start_runner
from greenroom.shm.ring import Link, RingReader, RingWriter
from greenroom.shm.segment import Descriptor
from greenroom.stores.interface import StoreLinks


class Worker(Actor):
    """The steps run in a thread of their own, so that heartbeats go on during a slow one."""

    def __init__(
        self,
        context: Context,
        model: ModelInfo,
        seat: Seat,
        meeting: Descriptor,
        life: int,
        weights: Descriptor,
        placement: Placement,
        record: Descriptor,
        plans: Link,
        results: list[Link],
        store: StoreLinks | None,
    ) -> None:
        """Workers that share a model find each other through the file `meeting`. Only one has `results`."""
        super().__init__(context)
        self._seat, self._meeting, self._life = seat, meeting, life
        self._model, self._weights, self._placement = model, weights, placement
        self._plans, self._results = RingReader(plans), RingWriter(results) if results else None
        self._lockstep = Lockstep(self._plans, lambda wave: self.loop.call_soon_threadsafe(self._wake_others, wave))
        self._record, self._store = StepRecord(record), store
        self._mover: Mover | None = None
        self._finished = self._finished_at_tick = 0
        self._step_seconds = self._started = 0.0
        self._warm = asyncio.Event()
        self._pin(pin_cpus, pin_memory)

    async def start(self) -> None:
        self.spawn(asyncio.to_thread(self._work))
        await self._warm.wait()
        if self._mover:
            self.spawn(asyncio.to_thread(self._mover.run))

    def receive(self, message: Message, sender: str) -> None:
        match message:
            case Placement() if message != self._placement:  # the pool was scaled
                self._placement = message
                self._pin(pin_cpus)
            case Wake(self._life, wave):
                self._lockstep.wake(wave)
            case _:
                super().receive(message, sender)

    def roster_changed(self, previous: Roster) -> None:
        if self.config.ranks_in_step > 1:  # the last coordinator may have taken a call with it
            self.follow_coordinator(lambda: self._wake_others(0))

    def _wake_others(self, wave: int) -> None:
        self._lockstep.wake(wave)
        if self.coordinator:
            self.coordinator.send(Wake(self._life, self._lockstep.wave))

    def tick(self) -> None:
        stuck = self._record.running and self._finished == self._finished_at_tick
        self._finished_at_tick, self._step_seconds = self._finished, self._step_seconds + TICK_SECONDS if stuck else 0.0
        if self._step_seconds > self.config.step_timeout:
            raise GreenroomError(f"hung: a step took over {self.config.step_timeout:g} s (--step-timeout)")

    def _work(self) -> None:
        torch.set_num_threads(1)  # the kernels have their own threads
        with torch.inference_mode():
            kernels = choose_kernels(self.config, self._model.dtype, self._placement.device, self._placement.threads)
            team = Team(self.config, kernels, self._seat)
            team.connect(f"/proc/self/fd/{self._meeting.fileno()}")
            runner = start_runner(self.config, self._model, kernels, team, self._weights, self._warn)
            if self._store:
                self._mover = Mover(self.config, self._model, kernels, self._seat, runner.caches, self._store)
            keep_freed_memory()  # only now, so that what loading took has gone back
            if self.config.profile_steps:
                self._profile(runner, kernels)
            self.loop.call_soon_threadsafe(self._warm.set)
            self._run_steps(runner, kernels, team)

    def _run_steps(self, runner: Runner, kernels: Kernels, team: Team) -> None:
        """While a GPU is busy this spins between its results and the ring; it blocks only when nothing runs."""
        queued = deque[tuple[Sampled | Pooled, Plan]]()
        while True:
            if queued and queued[0][0].done:
                self._finish(*queued.popleft())
            elif len(queued) < MOST_QUEUED and (coming := self._next_step(team, busy=bool(queued))):
                self._started = self._started if queued else time.perf_counter()
                plan, loads = coming
                kernels.set_threads(self._placement.threads)
                ids, alone = self._record.describe(plan)
                while queued and (alone or self._record.running[-1][1]):  # so that a fault has only one suspect
                    self._finish(*queued.popleft())
                self._record.begin(ids, alone)
                step = runner.forward(plan, loads)
                while queued and step.masked:
                    self._finish(*queued.popleft())
                queued.append((runner.sample(step), plan))

    def _next_step(self, team: Team, busy: bool) -> tuple[Plan, list[Load] | None] | None:
        if team.ranks.size > 1:
            return self._lockstep.next_step(team, busy)
        data = self._plans.poll() if busy else self._plans.receive()
        return (decode_plan(data), None) if data else None

    def _finish(self, step: Sampled | Pooled, plan: Plan) -> None:
        result, now = step.result(), time.perf_counter()
        result.seconds, self._started = now - self._started, now
        self._record.finish()
        self._finished += 1
        if self._mover and plan is not IDLE:
            self._mover.plans_done += 1
        if self._results and plan is not IDLE:
            self._results.send(msgspec.msgpack.encode(result))

    def _profile(self, runner: Runner, kernels: Kernels) -> None:
        stopwatch = self.stopwatch
        if self._model.gpus:
            stopwatch.settle = torch.cuda.synchronize
        stopwatch.watch(self, _finish="output")
        stopwatch.watch(runner, forward="prepare", sample="sample")
        stopwatch.watch(kernels, embed="embed", linear="linear", add_norm="norm", rotate_and_store="rotary")
        stopwatch.watch(kernels, attend="attention", group="experts", grouped_linear="experts", mix="experts")
        stopwatch.watch(kernels, interpose="collectives")
        if self._results:
            stopwatch.watch(self._results, send="transfer")
        stopwatch.count_steps(self, "_finish")

    def _warn(self, text: str) -> None:
        """From the steps' thread. The supervisor logs it once, however many workers say it."""
        self.loop.call_soon_threadsafe(self.supervisor.send, Notice(text))

    def _pin(self, *pins: Callable[[Placement], None]) -> None:
        for pin in pins if self.config.numa_bind else ():
            try:
                pin(self._placement)
            except OSError as error:
                self.supervisor.send(Notice(f"Going on without pinning: {error}"))
