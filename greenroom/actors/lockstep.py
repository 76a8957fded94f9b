"""Ranks that share experts take every step together, idle ones too, and sleep when none has work."""

import os
from collections.abc import Callable

import msgspec
import torch

from greenroom.messages import Plan
from greenroom.models.team import Team
from greenroom.runner.passes import Load
from greenroom.runner.slots import int32s
from greenroom.shm.ring import RingReader
from greenroom.shm.segment import Descriptor

IDLE = Plan([], b"", b"")
decode_plan = msgspec.msgpack.Decoder(Plan).decode


class Lockstep:
    """The workers agree on each step, and so on each sleep. The first to get a plan has the others woken."""

    def __init__(self, plans: RingReader, wake_others: Callable[[int], object]) -> None:
        self._plans, self._wake_others = plans, wake_others
        self._bell = Descriptor(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
        self._sleeps, self._asleep = 1, True
        self.wave = 0  # the last sleep that there has been a call to end

    def wake(self, wave: int) -> None:
        """For the actor's thread."""
        self.wave = max(self.wave, wave)
        os.eventfd_write(self._bell.fileno(), 1)

    def next_step(self, team: Team, busy: bool) -> tuple[Plan, list[Load]] | None:
        """A worker that is `busy` does not yet say that it has no plan."""
        assert team.experts
        data = self._plans.poll()
        if data is None and busy:
            return None
        if self._asleep and self.wave < self._sleeps:
            if data is None:
                self._plans.wait(self._bell)
                return None
            self._wake_others(self._sleeps)
        plan = IDLE if data is None else decode_plan(data)
        everyones = team.experts.gather(torch.tensor(Load.of(*int32s(plan.entries, 3)[1:])))
        by_rank = torch.stack(everyones).view(team.ranks.size, -1, len(Load._fields)).amax(1)
        loads = [Load(*load) for load in by_rank.tolist()]
        self._asleep = not any(load.tokens for load in loads)
        if self._asleep:
            self._sleeps += 1
            return None
        if data is None and loads[team.ranks.index].tokens:  # another worker of this rank has it already
            plan = decode_plan(self._plans.receive())
        return plan, loads
