"""The actor behind both an API server and `LLM`: sends requests to ranks, and sends them again when a rank goes."""

import asyncio
import itertools
import math
import random
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import msgspec
import numpy as np

from greenroom.actors.base import Actor, Context
from greenroom.actors.board import Board
from greenroom.actors.mailbox import Mailbox
from greenroom.config import EngineConfig
from greenroom.errors import GreenroomError, PoisonError, RequestError, UnavailableError
from greenroom.frontend.accounting import count_ending, count_failover, count_tokens
from greenroom.frontend.adapters import AdapterShelf
from greenroom.frontend.generation import Choice, Generation
from greenroom.frontend.requests import Request, RequestMaker
from greenroom.frontend.routing import Router
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.frontend.vetting import Vetter
from greenroom.messages import (
    Abort,
    ActorStatus,
    Attempt,
    Blame,
    Message,
    ModelInfo,
    Notice,
    Output,
    Outputs,
    Reports,
    Roster,
    Submit,
    Subscribe,
)
from greenroom.runner.grammars import setup_of

KEEP_ALIVE_SECONDS = 2.0
UNREACHABLE_TICKS = 10
LEAST_PATIENCE = 120
VERDICT_SECONDS = 1.5  # after a link breaks, for word of a death and of the requests to blame for it
# A kill from outside during a sequence's step is one strike: that is its doing only if the machine ran out of memory.
CRASH_STRIKES, SUSPECT_STRIKES, FATAL_STRIKES = 6, 2, 12
MOST_LONE_CRASHES = 2  # even with progress between them
MOST_LOSSES = 24  # of its rank with no progress, for a request that kills one outside any step


def seed_source(config: EngineConfig, name: str) -> random.Random:
    """With a seed, it is the same in each run, but different for each node, front end and restart."""
    if config.seed is None:
        return random.Random()
    return random.Random(f"{config.seed} {config.local_ranks.start} {name.partition('@')[0]}")


@dataclass(slots=True)
class Engine:
    rank: int
    mailbox: Mailbox
    cells: "memoryview[float]"
    choices: dict[int, Choice] = field(default_factory=dict)
    broken: bool = False
    unlinked_ticks: int = 0


class Frontend(Actor):
    def __init__(self, context: Context, model: ModelInfo, board: Board, own_ranks: range | None = None) -> None:
        """With `own_ranks`, it uses others only while none of those is ready."""
        super().__init__(context)
        self.model, self.board, self.own_ranks = model, board, own_ranks
        self.tokenizer = Tokenizer(model.tokenizer_folder)
        self.requests = RequestMaker(self.config, model, self.tokenizer)
        self.adapters = AdapterShelf(self.config, model)
        self.vetter = Vetter(partial(setup_of, self.tokenizer.backend, model))
        self.started = asyncio.Event()
        self.most_unread_values: float = math.inf  # tokens and logprobs of one request
        self.generations: set[Generation] = set()
        self.router = Router(board, context.index, self.config.block_size)
        self._engines: dict[str, Engine] = {}
        self._statuses: dict[int, ActorStatus] = {}  # of engines, by rank
        self._usable: dict[int, Engine] = {}
        self._decoding = self._prefilling = np.zeros(0, int)  # ranks to choose from
        self._unplaced: dict[Choice, float] = {}  # since when
        self._seeds = seed_source(self.config, context.name)
        self._ids = itertools.count(secrets.randbits(62))  # unique across front ends and their restarts

    async def vet(self, request: Request) -> None:
        if request.guide and request.guide.grammar:
            request.guide.grammar = await self.vetter.check(request.guide.grammar, request.guide_field)

    @contextmanager
    def generate(self, request: Request, streamed: bool) -> Iterator[Generation]:
        """Start a request that has been vetted. Whatever is left of it on exit is aborted."""
        self.check_open()
        self._check_rank(self._pinned_rank(request))
        generation, params = Generation(request, self.tokenizer, streamed), request.params
        for prompt in request.prompts:
            seed = self._seeds.getrandbits(63) if params.seed in (None, -1) else params.seed or 0
            for offset in range(params.n):
                own_seed = (seed + offset + 2**63) % 2**64 - 2**63
                generation.choices.append(
                    Choice(generation, prompt, len(generation.choices), next(self._ids), own_seed)
                )
        self.generations.add(generation)
        try:
            self._place(generation.choices)
            yield generation
        finally:
            self.generations.discard(generation)
            self._withdraw(generation.choices, "abort")
            generation.choices = []  # they point back at it, and would wait for the cycle collector

    def check_open(self) -> None:
        if self.roster.phase in ("draining", "stopping"):
            raise UnavailableError(self.roster.stop_reason)

    def own_engines(self) -> list[Engine]:
        linked = (engine for engine in self._engines.values() if engine.mailbox.linked)
        return [engine for engine in linked if not self.own_ranks or engine.rank in self.own_ranks]

    def fail(self, generation: Generation, error: Exception, reason: str = "error") -> None:
        if generation.unfinished and not generation.error:
            generation.error = error
            self._withdraw(generation.choices, reason)
            generation.wake(time.monotonic())

    def receive(self, message: Message, sender: str) -> None:
        match message:
            case Outputs(outputs):
                engine, now = self._engines[sender], time.monotonic()
                for output in outputs:
                    self._take(engine, output, now)
            case Reports(reports):
                for report in reports:
                    self.router.apply(report)
            case Blame():
                self._strike(message)
            case _:
                super().receive(message, sender)

    def roster_changed(self, previous: Roster) -> None:
        if self.roster.phase != "starting":
            self.started.set()
        if self.roster.phase == "stopping":
            for generation in self.generations:
                self.fail(generation, UnavailableError(self.roster.stop_reason))
        self.follow_coordinator(lambda: self.coordinator and self.coordinator.send(Subscribe()))
        self._follow_engines()

    def _follow_engines(self) -> None:
        living = self.living("engine")
        for name in self._engines.keys() - living.keys():
            self._lose(name)
        for name in living.keys() - self._engines.keys():
            mailbox, rank = self.connect(living[name], partial(self._link_changed, name)), living[name].rank
            self._engines[name] = Engine(rank, mailbox, self.board.cells(self.context.index, rank))
        self.router.know({name: status.rank for name, status in living.items()})
        self._statuses = {actor.rank: actor for actor in self.roster.actors if actor.role == "engine"}
        usable = {name: engine for name, engine in self._engines.items() if engine.mailbox.linked and not engine.broken}
        self._usable = {engine.rank: engine for name, engine in usable.items() if living[name].state == "ready"}
        prefilling = [rank for rank in sorted(self._usable) if rank < self.config.prefill_ranks]
        decoding = sorted(self._usable)[len(prefilling) :] or prefilling
        self._prefilling, self._decoding = (
            np.array([rank for rank in ranks if rank in (self.own_ranks or ())] or ranks, int)
            for ranks in (prefilling, decoding)
        )
        self._place(list(self._unplaced))

    def tick(self) -> None:
        now, patience = time.monotonic(), self.config.failover_timeout
        if patience is None:
            patience = max(LEAST_PATIENCE, round(3 * self.roster.start_seconds))
        for choice in [choice for choice, since in self._unplaced.items() if now - since > patience]:
            self.fail(choice.generation, UnavailableError(f"No rank could take the request for {patience:g} s"))
        for generation in self.generations:
            if generation.streamed and now - generation.woken_at > KEEP_ALIVE_SECONDS:
                generation.wake(now)
        for adapter in {generation.request.options.adapter for generation in self.generations} - {""}:
            self.adapters.keep(adapter)
        for engine in self._engines.values():
            engine.unlinked_ticks += not engine.mailbox.linked
            if engine.unlinked_ticks == UNREACHABLE_TICKS and not engine.mailbox.linked:
                address = self._statuses[engine.rank].address
                self.supervisor.send(
                    Notice(f"Rank {engine.rank} cannot be reached at {address}; is a firewall between?")
                )

    def _take(self, engine: Engine, output: Output, now: float) -> None:
        choice = engine.choices.get(output.id)
        if choice is None or choice.attempt != output.attempt:
            return
        before, generation = len(choice.tokens), choice.generation
        if output.extra and output.extra.error:
            kind = GreenroomError if output.extra.is_servers_fault else RequestError
            self.fail(generation, kind(output.extra.error))
            return
        if output.offset > before:  # something was lost on the way
            self._withdraw([choice])
            self._place([choice])
            return
        if output.extra and output.extra.handed_over:  # this comes by itself, after the token
            self._release(engine, [choice.id], tell=False)
            self._place([choice])
            return
        if not before:
            choice.note_admission(output)
        choice.extend(output)
        choice.strikes = choice.losses = 0
        count_tokens(engine.cells, choice, before, now)
        if choice.finish_reason:
            count_ending(engine.cells, choice, choice.finish_reason)
            self._release(engine, [choice.id], tell=not output.finish)
            generation.unfinished -= 1
            choice.tokens = []  # they were kept for a replay
        if generation.unread_values > self.most_unread_values:
            problem = f"Over {self.most_unread_values:,} tokens and logprobs of the reply are waiting to be sent"
            self.fail(generation, RequestError(f"{problem}. Stream it and keep reading, or ask for less at once"))
        if generation.streamed or not generation.unfinished:
            generation.wake(now)

    def _place(self, choices: Iterable[Choice]) -> None:
        """A prompt's choices stay together, so that it is computed once."""
        for _, together in itertools.groupby(choices, lambda c: (id(c.prompt), c.strikes >= SUSPECT_STRIKES)):
            group = list(together)
            if engine := self._engine_for(group[0]):
                self._submit(engine, group)
            else:
                for choice in group:
                    self._unplaced.setdefault(choice, time.monotonic())

    def _engine_for(self, choice: Choice) -> Engine | None:
        ready, statuses, prompt = self._usable, self._statuses, choice.prompt
        rank = None if choice.attempt else self._pinned_rank(choice.generation.request)
        if rank not in statuses or statuses[rank].state == "down":
            rank = None  # its rank has gone while it waited
        if ready and choice.strikes >= SUSPECT_STRIKES:
            # All suspects go to one rank, and not to the last one standing while another is on its way.
            if len(ready) > 1 or all(actor.state != "starting" for actor in statuses.values()):
                rank = max(ready)
        elif ready and rank is None:
            to_prefill = len(self._prefilling) and prompt.hashes and not choice.tokens  # only full blocks can move
            rank = self.router.choose(self._prefilling if to_prefill else self._decoding, prompt.hashes)
        return None if rank is None else ready.get(rank)

    def _submit(self, engine: Engine, choices: list[Choice]) -> None:
        attempts = []
        for choice in choices:
            self._unplaced.pop(choice, None)
            choice.attempt += 1
            engine.choices[choice.id] = choice
            attempts.append(
                Attempt(choice.id, choice.attempt, choice.seed, choice.tokens, choice.strikes >= SUSPECT_STRIKES)
            )
        self.board.in_flight[self.context.index, engine.rank] = len(engine.choices)
        prompt, generation = choices[0].prompt, choices[0].generation
        request, params = generation.request, generation.request.params
        only_prefills = engine.rank < self.config.prefill_ranks and engine.rank not in self._decoding
        hand_over = only_prefills and not choices[0].tokens and self._pinned_rank(request) is None
        if params.stop:  # a rank has no use for them
            params = msgspec.structs.replace(params, stop=None)
        submit = Submit(
            prompt=prompt.tokens.tobytes(),
            salt=request.salt,
            hashes=prompt.hashes,
            params=params,
            max_tokens=prompt.max_tokens,
            end_ids=request.end_ids,
            priority=request.options.priority,
            arrival=generation.arrived_at - time.monotonic(),
            attempts=attempts,
            guide=request.guide,
            adapter=request.options.adapter,
            hand_over=hand_over,
            tenant=request.options.tenant,
            request_id=generation.choices[0].id,
        )
        engine.mailbox.send(submit)

    def _strike(self, blame: Blame) -> None:
        for engine in self._engines.values():
            for key in engine.choices.keys() & blame.sequences:
                engine.mailbox.drain(VERDICT_SECONDS)  # progress made before the fatal step must not clear its strike
                if choice := engine.choices.get(key):
                    choice.strikes += CRASH_STRIKES if blame.crashed else 1
                    choice.lone_crashes += blame.crashed and len(blame.sequences) == 1
                    if choice.strikes >= FATAL_STRIKES or choice.lone_crashes > MOST_LONE_CRASHES:
                        self.fail(choice.generation, PoisonError("The request killed a rank, and did so again alone"))

    def _link_changed(self, name: str) -> None:
        def give_up() -> None:
            if self._engines.get(name) is engine:
                self._lose(name)
                self._follow_engines()

        engine = self._engines[name]
        if not engine.mailbox.linked:
            engine.broken = True
            self.loop.call_later(VERDICT_SECONDS, give_up)
        self._follow_engines()

    def _lose(self, name: str) -> None:
        engine = self._engines.pop(name)
        engine.mailbox.close()
        count_failover(self.board, self.context.index, engine.rank, len(engine.choices))
        self._unplaced.update(dict.fromkeys(engine.choices.values(), time.monotonic()))
        lost = list(engine.choices.values())
        self._release(engine, list(engine.choices), tell=False)
        for choice in lost:
            choice.losses += 1
            if choice.losses > MOST_LOSSES:
                self.fail(choice.generation, PoisonError(f"The request lost its rank {choice.losses} times in a row"))

    def _withdraw(self, choices: list[Choice], reason: str | None = None) -> None:
        unfinished = {choice.id: choice for choice in choices if not choice.finish_reason}
        for choice in unfinished.values():
            if self._unplaced.pop(choice, None) and reason:
                count_ending(self.board.cells(self.context.index, 0), choice, reason)
        for engine in self._engines.values() if unfinished else ():
            if keys := [key for key in unfinished if key in engine.choices]:
                self._release(engine, keys, tell=True)
                for key in keys if reason else ():
                    count_ending(engine.cells, unfinished[key], reason or "")

    def _release(self, engine: Engine, keys: list[int], tell: bool) -> None:
        for key in keys:
            del engine.choices[key]
        self.board.in_flight[self.context.index, engine.rank] = len(engine.choices)
        if tell:
            engine.mailbox.send(Abort(keys))

    def _pinned_rank(self, request: Request) -> int | None:
        """A client counts from the first rank that this front end serves."""
        rank = request.options.data_parallel_rank
        return rank if rank is None or not self.own_ranks else rank + self.own_ranks.start

    def _check_rank(self, rank: int | None) -> None:
        if rank is not None:
            ranks = self.own_ranks or range(
                self.config.data_parallel_size if self.config.spans_nodes else len(self._statuses)
            )
            if rank not in ranks:
                raise RequestError(
                    f"There is no data-parallel rank {rank - ranks.start}; ranks go from 0 to {len(ranks) - 1}"
                )
            if rank not in self._statuses or self._statuses[rank].state == "down":
                raise UnavailableError(f"Rank {rank} is down")
