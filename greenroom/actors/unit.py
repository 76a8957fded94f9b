"""Processes that live and die together, and the loop that keeps them alive."""

import asyncio
import itertools
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from greenroom.actors.base import TICK_SECONDS, Context
from greenroom.actors.network import Network
from greenroom.actors.process import Child, Death, Launcher
from greenroom.actors.restarts import RestartPolicy
from greenroom.config import EngineConfig
from greenroom.errors import ConfigError, GreenroomError
from greenroom.logs import log
from greenroom.messages import ActorStatus, Role, State

FROZEN_TICKS = 5  # without a heartbeat and without using the CPU
BUSY_TICKS = 60  # without a heartbeat at all
DEVICE_ROLES = "worker", "inspector"  # they start CUDA, during which torch holds the GIL and no heartbeat gets out
CAUSE_SECONDS = 1.0  # how long a death may be noticed after those that it caused
PLANNED = Death("restarted on request", "done")

NODE = secrets.token_hex(3)  # in each actor's name, so that no two nodes, or lives of one, have the same
_lives = itertools.count()


@dataclass
class Host:
    """What units need from their supervisor."""

    config: EngineConfig
    directory: str
    entries: Mapping[Role, str]
    launcher: Launcher
    changed: Callable[[], None]
    members: dict[str, "Member"] = field(default_factory=dict)
    network: Network | None = None


class Post(NamedTuple):
    role: Role
    rank: int
    arguments: dict[str, Any]
    place: int | None = None  # of a worker, where its rank has several

    @property
    def title(self) -> str:
        return f"{self.role} {self.rank}" + ("" if self.place is None else f"/{self.place}")


@dataclass
class Member:
    post: Post
    name: str
    unit: "Unit"
    child: Child | None = None
    ready: bool = False
    fetched: bool = False  # an inspector's downloads have ended
    address: str = ""
    silent_ticks: int = 0
    stopped_ticks: int = 0
    cpu_seconds: float = 0.0

    @property
    def pid(self) -> int | None:
        return self.child.pid if self.child else None

    @property
    def is_in_timed_start(self) -> bool:
        return not self.ready and (self.post.role == "worker" or self.fetched)

    def check_pulse(self) -> None:
        """Counts ticks rather than seconds, so that a pause of the whole machine condemns no one."""
        if not self.child:
            return
        self.silent_ticks += 1
        if self.post.role in DEVICE_ROLES and not self.ready:
            self._check_device_start(self.child)
        elif self.silent_ticks == 2:
            self.cpu_seconds = self.child.cpu_seconds()
        elif self.silent_ticks >= FROZEN_TICKS:
            before, self.cpu_seconds = self.cpu_seconds, self.child.cpu_seconds()
            if self.cpu_seconds - before < 0.02 or self.silent_ticks >= BUSY_TICKS:
                self.child.kill(Death(f"frozen: no heartbeat for {self.silent_ticks} s", "killed"))

    def _check_device_start(self, child: Child) -> None:
        """A process that waits for a device's driver is silent and idle, so only its state shows that it is frozen."""
        self.stopped_ticks = self.stopped_ticks + 1 if child.is_stopped() else 0
        if self.stopped_ticks >= FROZEN_TICKS:
            child.kill(Death(f"frozen: stopped by a signal for {self.stopped_ticks} s", "killed"))
        # A download may take any time, so until that ends the inspector's limit is only on its silence.
        timeout = self.unit.host.config.start_timeout
        if self.post.role == "inspector" and self.silent_ticks * TICK_SECONDS > max(timeout, FROZEN_TICKS):
            child.kill(Death(f"hung: no heartbeat for over {timeout:g} s (--start-timeout)", "crash"))


def _followed_peer(death: asyncio.Future[Death]) -> bool:
    return death.result().kind == "peer"


class Unit(ABC):
    def __init__(self, host: Host, title: str, index: int) -> None:
        self.host, self.title, self.index = host, title, index
        self.state: State = "starting"
        self.members: list[Member] = []
        self.restarts = 0
        self.last_death: str | None = None
        self.policy = RestartPolicy(host.config.max_restarts)
        self._start_ticks = 0
        self._ready_at: float | None = None
        self._died_at: float | None = None

    @abstractmethod
    def posts(self, handed_over: ExitStack) -> list[Post]:
        """The members of a new life, with what each is given. `handed_over` closes when they have started."""

    def after_death(self, culprit: Post | None, death: Death) -> tuple[bool, frozenset[int]]:
        """Clean up. Returns whether it failed by its own fault, and which sequences may have caused that."""
        return death.kind != "killed", frozenset()

    async def keep(self) -> None:
        """Returns if the unit ends by its own choice, and raises if it is given up. Cancel it to stop the unit."""
        while True:
            try:
                culprit, who, death = await self._live()
            finally:
                await self._bury()
            now, ready_at, self._ready_at = time.monotonic(), self._ready_at, None
            crashed, blamed = self.after_death(culprit, death)
            delay: float | None = 0.0
            if death is not PLANNED:
                if death.kind == "done":
                    self._become("down")
                    return
                self.last_death = death.reason if death.kind == "config" else f"{who} died: {death.reason}"
                failed = crashed or (ready_at is None and not death.from_outside)
                delay = self.policy.delay_after(ready_at and now - ready_at, failed, blamed)
                if delay is None or (death.kind == "config" and not self.restarts):
                    self._become("down")
                    raise (ConfigError if death.kind == "config" else GreenroomError)(self.last_death)
                log.warning("%s; restarting %s%s", self.last_death, self.title, f" in {delay:g} s" if delay else "")
            self._died_at, self.restarts = self._died_at or now, self.restarts + 1
            self._become("starting")
            await asyncio.sleep(delay or 0)

    def check_pulses(self) -> None:
        """Called once a tick. Ends members that are frozen, and a start that has outlasted --start-timeout."""
        for member in self.members:
            member.check_pulse()
        starting = [member for member in self.members if member.is_in_timed_start]
        if not starting:
            return
        self._start_ticks += 1
        # Workers wait for one another as they start, so the one that is silent is the likeliest cause.
        culprit = max(starting, key=lambda member: member.silent_ticks)
        timeout = self.host.config.start_timeout
        if culprit.child and self._start_ticks * TICK_SECONDS > timeout:
            culprit.child.kill(Death(f"hung: not ready after {timeout:g} s (--start-timeout)", "crash"))

    def note_ready(self, member: Member) -> None:
        member.ready = True
        if self.state == "starting" and all(member.ready for member in self.members):
            self._ready_at = time.monotonic()
            if self._died_at:
                log.info("%s is back after %.1f s", self.title, self._ready_at - self._died_at)
            self._died_at = None
            self._become("ready")

    def give_fresh_start(self) -> None:
        """For a unit that was left down and is about to be kept again."""
        self.policy, self.restarts = RestartPolicy(self.host.config.max_restarts), self.restarts + 1
        self._become("starting")

    def drain(self) -> None:
        self._become("draining")

    def restart(self) -> None:
        for member in self.members:
            if member.child:
                member.child.kill(PLANNED)

    def statuses(self) -> list[ActorStatus]:
        return [
            ActorStatus(
                m.post.role,
                m.post.rank,
                m.name,
                m.pid,
                self.state,
                self.restarts,
                self.last_death,
                m.post.place or 0,
                m.address,
            )
            for m in self.members
        ]

    async def _live(self) -> tuple[Post | None, str, Death]:
        host, children = self.host, []
        self._start_ticks = 0
        try:
            with ExitStack() as handed_over:
                posts, life = self.posts(handed_over), f"{next(_lives)}@{NODE}"
                self.members = [Member(post, f"{re.sub('[ /]', '-', post.title)}.{life}", self) for post in posts]
                host.members.update((member.name, member) for member in self.members)
                for member in self.members:
                    role, rank, arguments, _ = member.post
                    context = Context(member.name, rank, host.directory, host.config, host.network)
                    member.child = await host.launcher.launch(host.entries[role], context, **arguments)
                    children.append(member.child)
        except (OSError, EOFError) as error:
            return None, self.title, Death(f"could not be started ({error!r})", "crash")
        host.changed()
        deaths = [child.death for child in children]
        done, living = await asyncio.wait(deaths, return_when=asyncio.FIRST_COMPLETED)
        cause = min(done, key=_followed_peer)
        while living and done and _followed_peer(cause):
            done, living = await asyncio.wait(living, timeout=CAUSE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            cause = min([cause, *done], key=_followed_peer)
        member = self.members[deaths.index(cause)]
        return member.post, f"{member.post.title} (pid {member.pid})", cause.result()

    async def _bury(self) -> None:
        children = [member.child for member in self.members if member.child]
        for member in self.members:
            self.host.members.pop(member.name, None)
            member.child = None
        for child in children:
            child.kill()
        for child in children:
            await asyncio.wait([child.death])
        for member in self.members:
            Path(self.host.directory, member.name).unlink(missing_ok=True)

    def _become(self, state: State) -> None:
        self.state = state
        self.host.changed()
