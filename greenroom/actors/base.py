"""What every supervised actor has: a mailbox, heartbeats, the roster and a way to end."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from greenroom.actors.mailbox import Mailbox
from greenroom.actors.network import Link, Network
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
    network: Network | None = None  # if there are other nodes


class Actor:
    """Is made on a running loop. Subclasses add to `receive`, `start`, `tick` and `roster_changed`."""

    def __init__(self, context: Context) -> None:
        self.context, self.config = context, context.config
        self.roster = Roster("starting", [])
        self.loop = asyncio.get_running_loop()
        self.coordinator: Mailbox | None = None
        self.supervisor = Mailbox.local(context.directory, context.name, self.receive, SUPERVISOR)
        self.stopwatch = Stopwatch()
        self._ready, self._address = False, ""
        self._ended: asyncio.Future[None] = self.loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Until `end`, or the first error in any handler: a restart is safer than going on in an unknown state."""
        self.loop.set_exception_handler(self._on_loop_error)
        self.spawn(self._beat())
        self.spawn(self._start())
        try:
            await self._ended
        finally:
            for task in self._tasks:
                task.cancel()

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

    def listen(self) -> Mailbox:
        mailbox = Mailbox.local(self.context.directory, self.context.name, self.receive)
        self._address = self.context.network.listen(mailbox) if self.context.network else ""
        return mailbox

    def connect(self, peer: ActorStatus, changed: Callable[[], object]) -> Mailbox:
        """`changed` is called when a link to another node comes up or breaks. One on this node is always up."""
        if peer.address and self.context.network:
            return Link(self.context.network, peer.address, self.context.name, self.receive, peer.name, changed)
        return Mailbox.local(self.context.directory, self.context.name, self.receive, peer.name)

    def living(self, role: Role, roster: Roster | None = None) -> dict[str, ActorStatus]:
        actors = (roster or self.roster).actors
        return {actor.name: actor for actor in actors if actor.role == role and actor.state in ("ready", "draining")}

    def follow_coordinator(self, greet: Callable[[], object]) -> None:
        """Keep `coordinator` connected to the current one, and call `greet` for each new connection."""
        status = next(iter(self.living("coordinator").values()), None)
        if self.coordinator and self.coordinator.peer != (status and status.name):
            self.coordinator.close()
            self.coordinator = None
        if status and not self.coordinator:
            self.coordinator = self.connect(status, greet)
            greet()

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
        self.supervisor.send(Heartbeat(True, self._address))

    async def _beat(self) -> None:
        while True:
            self.supervisor.send(Heartbeat(self._ready, self._address))
            await asyncio.sleep(TICK_SECONDS)
            self.tick()
            self.stopwatch.report_if_due()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, details: dict[str, Any]) -> None:
        if "handle" in details and "exception" in details:  # one of our callbacks, as opposed to a client's connection
            self.end(details["exception"])
        else:
            loop.default_exception_handler(details)
