"""What every supervised actor has: a mailbox, heartbeats, the roster and a way to end."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from greenroom.actors.mailbox import Mailbox
from greenroom.actors.stopwatch import Stopwatch
from greenroom.config import EngineConfig
from greenroom.messages import ActorStatus, Heartbeat, Message, Role, Roster

SUPERVISOR = "supervisor"
TICK_SECONDS = 1.0


@dataclass(frozen=True)
class Context:
    name: str
    index: int
    directory: str  # where the sockets are
    config: EngineConfig


class Actor:
    """Is made on a running loop. Subclasses add to `receive`, `start`, `tick` and `roster_changed`."""

    def __init__(self, context: Context) -> None:
        self.context, self.config = context, context.config
        self.roster = Roster("starting", [])
        self.loop = asyncio.get_running_loop()
        self.coordinator: Mailbox | None = None
        self.supervisor = self.open_mailbox(SUPERVISOR)
        self.stopwatch = Stopwatch()
        self._ready = False
        self._ended: asyncio.Future[None] = self.loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Until `end`, or the first error in any handler: a restart is safer than going on in an unknown state."""
        self.loop.set_exception_handler(self._on_loop_error)
        self.spawn(self._beat())
        self.spawn(self._start())
        await self._ended

    async def start(self) -> None:
        """Returns when the actor is ready."""

    def receive(self, message: Message, sender: str) -> None:
        if isinstance(message, Roster):
            previous, self.roster = self.roster, message
            self.roster_changed(previous)

    def roster_changed(self, previous: Roster) -> None:
        pass

    def tick(self) -> None:
        pass

    def open_mailbox(self, peer: str = "") -> Mailbox:
        return Mailbox(self.context.directory, self.context.name, self.receive, peer)

    def living(self, role: Role, roster: Roster | None = None) -> dict[str, ActorStatus]:
        actors = (roster or self.roster).actors
        return {actor.name: actor for actor in actors if actor.role == role and actor.state in ("ready", "draining")}

    def follow_coordinator(self) -> Mailbox | None:
        """Keep `coordinator` connected to the current one. Returns the mailbox if it is new."""
        name = next(iter(self.living("coordinator")), None)
        if self.coordinator and self.coordinator.peer != name:
            self.coordinator.close()
            self.coordinator = None
        if name and not self.coordinator:
            self.coordinator = self.open_mailbox(name)
            return self.coordinator
        return None

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                self.end(error)

        task = self.loop.create_task(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def end(self, error: BaseException | None = None) -> None:
        if self._ended.done():
            return
        if error:
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    async def _start(self) -> None:
        await self.start()
        self._ready = True
        self.supervisor.send(Heartbeat(ready=True))

    async def _beat(self) -> None:
        while True:
            self.supervisor.send(Heartbeat(self._ready))
            await asyncio.sleep(TICK_SECONDS)
            self.tick()
            self.stopwatch.report_if_due()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, details: dict[str, Any]) -> None:
        if "handle" in details and "exception" in details:  # one of our callbacks, as opposed to a client's connection
            self.end(details["exception"])
        else:
            loop.default_exception_handler(details)
