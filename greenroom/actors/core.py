"""An engine core: connects one rank's scheduler to the front ends and to its workers."""

import asyncio
import time
from collections import deque

import msgspec

from greenroom.actors import board as metrics
from greenroom.actors.base import Actor, Context
from greenroom.engine.pacing import SCORING_TARGET_SECONDS, Pacer
from greenroom.engine.scheduler import Scheduler
from greenroom.engine.speculation import Speculator
from greenroom.errors import PeerGoneError
from greenroom.messages import Abort, Message, ModelInfo, Output, Outputs, RankReport, Result, Roster, Submit
from greenroom.shm.ring import Link, RingReader, RingWriter
from greenroom.shm.segment import Descriptor

LEAD_SECONDS = 0.03  # how long before a step's earliest end the next one is planned
REPORT_SECONDS = 0.005
REPORTS_PER_SECOND = 2000  # from all ranks together

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Result).decode


class EngineCore(Actor):
    def __init__(
        self,
        context: Context,
        model: ModelInfo,
        board: metrics.Board,
        plans: list[Link],
        results: Link,
        transfers: list[Link],
        answers: list[Link],
    ) -> None:
        """`transfers` and `answers` lead to and from each worker, if there is a KV store."""
        super().__init__(context)
        self._speculator = Speculator(model.speculation, self.config.max_num_seqs) if model.speculation else None
        self._scheduler = Scheduler(self.config, model.cache_groups, self._speculator)
        self._pacer = Pacer(self.config.max_num_batched_tokens)
        # A prompt's token takes far longer with logprobs than without.
        self._scoring_pacer = Pacer(self.config.max_num_batched_tokens, SCORING_TARGET_SECONDS)
        self._has_scored = False  # in the last step
        self._plans, self._results = RingWriter(plans), RingReader(results)
        self._mailbox = self.listen()
        self._cells = board.cells(-1, context.index)
        self._step_started = 0.0
        self._plan_timer: asyncio.Handle | None = None
        self._report_due = False
        self._full_rings: dict[RingWriter, Descriptor] = {}
        self._transfers = RingWriter(transfers) if transfers else None
        self._answers = {RingReader(link): deque[list[bytes]]() for link in answers}
        for link in answers:
            self.loop.add_reader(link.written, self._take_answers)
        self.loop.add_reader(results.written, self._take_results)
        for link in plans:
            self.loop.add_reader(link.tether, self.end, PeerGoneError("a worker has exited"))
        if self.config.profile_steps:
            stopwatch = self.stopwatch
            stopwatch.watch(self._scheduler, add="schedule", plan="schedule", complete="output")
            stopwatch.watch(self._plans, post="transfer")
            stopwatch.watch(self._results, poll="transfer")
            stopwatch.watch(self._mailbox, send="transfer")
            stopwatch.count_steps(self._scheduler, "complete")

    def receive(self, message: Message, sender: str) -> None:
        match message:
            case Submit():
                message.arrival += time.monotonic()
                self._scheduler.add(sender, message)
            case Abort(ids):
                for sequence_id in ids:
                    self._scheduler.abort(sequence_id)
            case _:
                return super().receive(message, sender)
        if not self._plan_timer:
            self._plan_timer = self.loop.call_soon(self._plan)  # after the rest of the burst
        self._send_transfers()
        return self._publish_load()

    def roster_changed(self, previous: Roster) -> None:
        for owner in self.living("api", previous).keys() - self.living("api").keys():
            self._disown(owner)
        self.follow_coordinator(lambda: self._report(complete=True))

    def tick(self) -> None:
        self._report()

    def _plan(self) -> None:
        """Keep the workers a plan ahead, but decide late, so that a new request does not sit out two long steps."""
        scheduler, stages, self._plan_timer = self._scheduler, self.config.pipeline_parallel_size, None
        while len(scheduler.in_flight) <= stages:
            now = time.monotonic()
            if not scheduler.in_flight:
                self._step_started = now
            elif len(scheduler.in_flight) == stages:
                slack = self._step_started + 0.8 * self._pacer.least_seconds(scheduler.in_flight[0].tokens) - now
                if slack > 2 * LEAD_SECONDS:
                    self._plan_timer = self.loop.call_later(slack - LEAD_SECONDS, self._plan)
                    break
            scoring_budget = self._scoring_pacer.budget(0)
            # Plain tokens take no longer than scored ones, which may be all that has been timed.
            budget = max(self._pacer.budget(len(scheduler.running)), scoring_budget if self._has_scored else 0)
            plan = scheduler.plan(budget, now, scoring_budget)
            if plan is None:
                break
            self._await_room(self._plans, self._plans.post(_encode(plan)))
        self._send_transfers()
        self._publish_load()

    def _send_transfers(self) -> None:
        if self._transfers and (transfers := self._scheduler.transfers):
            for transfer in transfers.take():
                transfer.sent = time.monotonic()
                self._await_room(self._transfers, self._transfers.post(_encode(transfer)))
            while transfers.counts:
                name, count = transfers.counts.popitem()
                metrics.STORE_COUNTS[name].observe(self._cells, count)

    def _await_room(self, ring: RingWriter, full: Descriptor | None) -> None:
        """The core never blocks on a ring: its worker may itself be waiting for a result to be read."""
        if awaited := self._full_rings.pop(ring, None):
            self.loop.remove_reader(awaited)
        if full:
            self._full_rings[ring] = full
            self.loop.add_reader(full, lambda: self._await_room(ring, ring.flush()))

    def _take_results(self) -> None:
        while (data := self._results.poll()) is not None:
            result = _decode(data)
            step = self._scheduler.in_flight[0]
            pacer = self._scoring_pacer if step.scores_prompts else self._pacer
            pacer.observe(step.tokens, result.seconds)
            self._has_scored = step.scores_prompts
            accepted = sum(len(tokens) - 1 for tokens in result.tokens if tokens) if step.drafted else 0
            metrics.STEP_TOKENS.observe(self._cells, step.tokens - step.drafted + accepted)  # as vLLM counts them
            outputs = self._scheduler.complete(result)
            self._step_started = time.monotonic()
            self._go_on(outputs)

    def _take_answers(self) -> None:
        for ring, answers in self._answers.items():
            while (data := ring.poll()) is not None:
                answers.append(msgspec.msgpack.decode(data, type=list[bytes]))
        outputs: dict[str, list[Output]] = {}
        while all(self._answers.values()):
            oldest = [answers.popleft() for answers in self._answers.values()]
            for owner, batch in self._scheduler.complete_transfer(oldest).items():
                outputs.setdefault(owner, []).extend(batch)
        self._go_on(outputs)

    def _go_on(self, outputs: dict[str, list[Output]]) -> None:
        if self._plan_timer:
            self._plan_timer.cancel()
        self._plan()
        for owner, batch in outputs.items():
            if not self._mailbox.send(Outputs(batch), owner):
                self._disown(owner)

    def _disown(self, owner: str) -> None:
        self.receive(
            Abort([key for key, sequence in self._scheduler.sequences.items() if sequence.owner == owner]), owner
        )

    def _publish_load(self) -> None:
        scheduler, cells = self._scheduler, self._cells
        cells[metrics.RUNNING.cell] = len(scheduler.running)
        cells[metrics.WAITING.cell] = scheduler.waiting
        cells[metrics.CACHE_USAGE.cell] = scheduler.cache.usage
        cells[metrics.PREEMPTIONS.cell] += scheduler.preemptions
        scheduler.preemptions = 0
        if self._speculator and self._speculator.counts[0]:
            for metric, count in zip(
                (metrics.DRAFTS, metrics.DRAFTED, metrics.ACCEPTED), self._speculator.counts, strict=True
            ):
                metric.observe(cells, count)
            self._speculator.counts = [0, 0, 0]
        # Routers need to hear of new prefixes before a chat's next turn. All else can wait for the tick.
        if not self._report_due and self.roster.most_ranks > 1 and scheduler.cache.has_news:
            self._report_due = True
            self.loop.call_later(max(REPORT_SECONDS, self.roster.most_ranks / REPORTS_PER_SECOND), self._report)

    def _report(self, complete: bool = False) -> None:
        scheduler, self._report_due = self._scheduler, False
        landmarks = scheduler.cache.take_landmarks(complete)
        if self.coordinator:
            load = len(scheduler.running), scheduler.waiting, scheduler.cache.usage
            self.coordinator.send(RankReport(self.context.name, *load, landmarks, complete))
