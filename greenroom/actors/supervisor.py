"""Starts, watches and restarts every other actor, and holds all that must outlive them."""

import asyncio
import contextlib
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from greenroom.actors.base import SUPERVISOR, TICK_SECONDS
from greenroom.actors.blame import FatalStep
from greenroom.actors.board import Board
from greenroom.actors.history import History
from greenroom.actors.machine import allow_most_files, read_topology
from greenroom.actors.mailbox import Mailbox
from greenroom.actors.network import Network
from greenroom.actors.nodes import Head, Joiner, Nodes
from greenroom.actors.placement import plan_placement
from greenroom.actors.process import Launcher
from greenroom.actors.unit import Host, Member, Unit
from greenroom.actors.units import ApiUnit, Door, LoneActor, Rank
from greenroom.config import EngineConfig, ServerConfig
from greenroom.errors import ConfigError, GreenroomError
from greenroom.logs import log
from greenroom.messages import (
    ActorStatus,
    Blame,
    Command,
    Fetched,
    Heartbeat,
    Message,
    ModelInfo,
    Notice,
    Phase,
    Reply,
    Role,
    Roster,
    Seat,
)
from greenroom.shm.segment import Descriptor, new_segment

RANK_DRAIN_SECONDS = 5.0  # then a leaving rank's requests move, as they would after its death
FAREWELL_SECONDS = 2.0  # for API servers to send their last errors


class Supervisor:
    def __init__(
        self,
        config: EngineConfig,
        directory: str,
        entries: Mapping[Role, str],
        preload: str,
        doors: list[Door],
    ) -> None:
        """Without `doors` there are no API servers, and the front ends are elsewhere."""
        allow_most_files()
        self._config, self._doors = config, doors
        self._host = Host(config, directory, entries, Launcher(preload), self.announce)
        self._mailbox = Mailbox.local(directory, SUPERVISOR, self._receive)
        self._topology = read_topology(most_cpus=config.num_cpus)
        self._store = new_segment("kv", config.host_store_bytes) if config.kv_offloading_size else None
        self._weights = defaultdict[tuple[int, Seat], Descriptor](lambda: new_segment("weights"))
        self._board = Board.create(len(doors))
        self._history = History(self._board.events)
        self._nodes: Nodes | None = None
        self._model: ModelInfo | None = None
        self._units: dict[Unit, asyncio.Task[None]] = {}
        self._ranks: list[Rank] = []
        self._most_ranks, self._start_seconds = config.data_parallel_size, 0.0
        self._listeners: set[str] = set()
        self._notices: set[str] = set()
        self._phase: Phase = "starting"
        self._stop_reason = "The server is shutting down"
        self._failure: BaseException | None = None
        self._change = asyncio.Event()
        self._operating = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, on_ready: Callable[[ModelInfo], None]) -> None:
        """Returns after a stop that was asked for, and raises the root cause of any other."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.stop)
        self._spawn(self._check_pulses())
        self._spawn(self._start(on_ready))
        try:
            await self._until(lambda: self._phase in ("draining", "stopping"))
            patience = self._config.shutdown_timeout if isinstance(self._config, ServerConfig) else 0
            await self._until(lambda: self._phase == "stopping" or not self._any_left(ApiUnit), patience)
            self._enter("stopping")
            await self._until(lambda: not self._any_left(ApiUnit), FAREWELL_SECONDS)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=10)
            self._host.launcher.close()
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        """Drain; if asked again, or if not serving yet, stop at once."""
        log.info("Draining; signal again to stop at once" if self._phase == "serving" and self._doors else "Stopping")
        self._enter("draining" if self._phase == "serving" else "stopping")

    async def _start(self, on_ready: Callable[[ModelInfo], None]) -> None:
        started = time.monotonic()
        self._keep(inspector := LoneActor(self._host, "inspector"))
        await self._until(lambda: self._model is not None)
        await self._retire(inspector)
        assert self._model
        inspected = time.monotonic()
        if self._config.spans_nodes:
            await self._meet_nodes(self._model)
        if not self._config.headless:
            self._keep(LoneActor(self._host, "coordinator"))
        if self._config.data_parallel_backend == "ray":
            self._keep(LoneActor(self._host, "placer"))
        self._place_ranks(len(self._config.local_ranks))
        for index, door in enumerate(self._doors):
            self._keep(ApiUnit(self._host, index, self._model, self._board, door))
        await self._until(self._can_serve)
        if self._phase == "starting":
            now = time.monotonic()
            log.info(
                "Started in %.1f s: %.1f s to import and to fetch and check the model, %.1f s to load and warm up",
                now - started, inspected - started, now - inspected,
            )  # fmt: skip
            self._start_seconds = now - inspected
            self._enter("serving")
            on_ready(self._model)

    def _can_serve(self) -> bool:
        engines = (actor for actor in self._roster().actors if actor.role == "engine" and actor.state == "ready")
        return all(unit.state != "starting" for unit in self._units) and any(engines)

    async def _meet_nodes(self, model: ModelInfo) -> None:
        config = self._config
        while not self._host.network:
            try:
                head, key = config.data_parallel_address, config.data_parallel_key or ""
                self._host.network = await asyncio.to_thread(Network.toward, head, key)
            except OSError as error:
                self._receive(Notice(f"Waiting for a way to --data-parallel-address {head}: {error}"), "")
                await asyncio.sleep(TICK_SECONDS)
        self._nodes = (Head if config.is_head else Joiner)(self, config, model, self._board, self._host.network)

    def _receive(self, message: Message, sender: str) -> None:
        match message:
            case Heartbeat(ready, address):
                member = self._host.members.get(sender)
                if sender not in self._listeners:
                    self._listeners.add(sender)
                    self._mailbox.send(self._roster(), sender)
                    self._send_placements([member] if member else [])
                if member:
                    member.silent_ticks, member.address = 0, address
                    if ready and not member.ready:
                        member.unit.note_ready(member)
            case Fetched() if sender in self._host.members:
                self._host.members[sender].fetched = True
            case ModelInfo():
                self._model = message
                self._change.set()
            case Notice(text) if text not in self._notices:
                self._notices.add(text)
                log.warning("%s", text)
            case Command():
                self.obey(message, self._mailbox, sender)

    def obey(self, command: Command, mailbox: Mailbox, sender: str) -> None:
        async def carry_out() -> None:
            error = None
            async with self._operating:
                try:
                    await (self._restart_ranks() if command.ranks is None else self._scale(command.ranks))
                except GreenroomError as failure:
                    error = str(failure)
            mailbox.send(Reply(command.id, error), sender)

        self._spawn(carry_out())

    async def _scale(self, count: int) -> None:
        assert self._model
        if self._nodes or any(door.ranks for door in self._doors):
            raise GreenroomError("Ranks with nodes or ports of their own cannot be scaled; start or stop nodes instead")
        if count <= self._config.prefill_ranks:
            raise GreenroomError("--prefill-ranks must leave a rank to decode")
        if self._config.enable_expert_parallel and count != self._config.data_parallel_size:
            raise GreenroomError("With --enable-expert-parallel each rank has its own experts, so none can come or go")
        if count > self._model.max_ranks:
            limit = "GPUs" if self._model.gpus else "memory at this --kv-cache-memory-bytes"
            raise GreenroomError(f"There is room for {self._model.max_ranks} ranks at most, for lack of {limit}")
        log.info("Scaling from %d to %d ranks", sum(len(rank.indices) for rank in self._ranks), count)
        await asyncio.gather(*map(self._revive, self._ranks[:count]))
        leaving = self._ranks[count:]
        if leaving and all(rank.state == "down" for rank in self._ranks[:count]):
            self._report_down(self._ranks[:count])
        await asyncio.gather(*map(self._drain, leaving))
        for rank in leaving:
            self._ranks.remove(rank)
            await self._retire(rank)
            rank.close()
        self._place_ranks(count)
        await self._until(lambda: all(rank.state in ("ready", "down") for rank in self._ranks))
        self._report_down(self._ranks)

    async def _restart_ranks(self) -> None:
        for rank in sorted(self._ranks, key=lambda rank: rank.state == "ready"):
            if was_ready := rank.state == "ready":
                log.info("Restarting %s", rank.title)
                await self._drain(rank)
                rank.restart()
            await self._revive(rank)
            if was_ready:
                self._report_down([rank])  # the others might not come back either
        self._report_down(self._ranks)
        if self._nodes:
            await self._nodes.restart()

    async def _revive(self, rank: Rank) -> None:
        if rank.state == "down":
            rank.give_fresh_start()
            self._keep(rank)
        await self._until(lambda: rank.state in ("ready", "down"))

    def _report_down(self, ranks: list[Rank]) -> None:
        if down := [f"{rank.title} did not start: {rank.last_death}" for rank in ranks if rank.state == "down"]:
            raise GreenroomError("; ".join(down))

    async def _drain(self, rank: Rank) -> None:
        if rank.state == "ready":
            rank.drain()
            deadline = time.monotonic() + RANK_DRAIN_SECONDS
            while rank.state == "draining" and self._board.has_work(rank.indices) and time.monotonic() < deadline:
                await asyncio.sleep(0.05)

    def _place_ranks(self, count: int) -> None:
        assert self._model
        self._most_ranks = max(self._most_ranks, count)
        together, workers = self._config.ranks_in_step, self._config.workers_per_rank
        first, shared = self._config.local_ranks.start, (self._board, self._weights, self._store)
        for index in range(len(self._ranks) * together, count, together):
            self._ranks.append(Rank(self._host, first + index, self._model, *shared, self._blame))
            self._keep(self._ranks[-1])
        placements = plan_placement(self._topology, count * workers, self._model.gpus)
        for rank in self._ranks:
            rank.placements = placements[(rank.index - first) * workers :][: together * workers]
        for number, placement in enumerate(placements, first * workers):
            who = f"rank {number}" if workers == 1 else "worker {}/{}".format(*divmod(number, workers))
            engine = placement.device if self._model.gpus else f"{placement.threads} threads"
            log.info("%s: NUMA node %d, CPUs %s, %s", who, placement.node, ",".join(map(str, placement.cpus)), engine)
        self._send_placements(self._host.members.values())

    def _send_placements(self, members: Iterable[Member]) -> None:
        for member in members:
            if member.post.role == "worker" and isinstance(rank := member.unit, Rank):
                self._mailbox.send(rank.placements[rank.number_of(member.post)], member.name)

    def _blame(self, step: FatalStep, crashed: bool) -> None:
        self.broadcast(blame := Blame(step.sequences, crashed))
        if self._nodes:
            self._nodes.pass_on(blame)
        if step.alone:
            for rank in self._ranks:
                rank.policy.forgive(step.sequences[0])

    def _keep(self, unit: Unit) -> None:
        async def keep() -> None:
            try:
                await unit.keep()
            except GreenroomError as error:
                if not self._can_do_without(unit) or (isinstance(error, ConfigError) and self._phase == "starting"):
                    raise
                log.error("%s; %s is left down", error, unit.title)

        self._units[unit] = self._spawn(keep())

    def _can_do_without(self, unit: Unit) -> bool:
        if type(unit) is LoneActor:  # among ranks in step, the coordinator has more to do than to help routing
            return unit.post.role == "coordinator" and self._config.ranks_in_step == 1
        serves_others = bool(self._nodes) and self._config.is_head and not any(door.ranks for door in self._doors)
        return self._any_left(type(unit)) or (type(unit) is Rank and serves_others)

    async def _retire(self, unit: Unit) -> None:
        task = self._units.pop(unit)
        task.cancel()
        await asyncio.wait([task])
        self.announce()

    def _any_left(self, kind: type[Unit]) -> bool:
        return any(type(unit) is kind and unit.state != "down" for unit in self._units)

    async def _check_pulses(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for unit in self._units:
                unit.check_pulses()
            if self._nodes:
                self._nodes.tick()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.fail(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    async def _until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    self._change.clear()
                    await self._change.wait()

    def _enter(self, phase: Phase) -> None:
        self._phase = phase
        self.announce()

    def fail(self, error: BaseException) -> None:
        if self._phase != "stopping":
            self._failure, self._stop_reason = error, f"The server has failed: {error}"
            self._enter("stopping")

    def own_actors(self) -> list[ActorStatus]:
        return [status for unit in self._units for status in unit.statuses()]

    def _roster(self) -> Roster:
        actors = self.own_actors()
        if self._nodes:  # this node's come first, and are reached without the network
            actors = [replace(actor, address="") for actor in actors] + self._nodes.actors()
        return Roster(self._phase, actors, self._stop_reason, self._most_ranks, self._start_seconds)

    def announce(self) -> None:
        self._change.set()
        roster = self._roster()
        self._history.observe(roster)
        self.broadcast(roster)
        if self._nodes:
            self._nodes.publish()

    def broadcast(self, message: Message) -> None:
        self._listeners = self._mailbox.send_to_all(message, self._listeners)
