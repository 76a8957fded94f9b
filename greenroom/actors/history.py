"""Turns the differences between one roster and the next into events, as the supervisor announces them."""

from collections.abc import Iterator

from greenroom.actors.event_log import Event, EventKind, EventLog
from greenroom.messages import ActorStatus, Phase, Role, Roster

SUPERVISOR_RING = -1

Key = tuple[Role, int, str]


class History:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._phase: Phase = "starting"
        self._actors: dict[Key, ActorStatus] = {}

    def observe(self, roster: Roster) -> None:
        # A rank restarts as a whole, so its engine core stands for its workers.
        actors = {_key(actor): actor for actor in roster.actors if actor.role != "worker"}
        events = [event for key, actor in actors.items() for event in _changes(self._actors.get(key), actor)]
        events += [_event("left", actor) for key, actor in self._actors.items() if key not in actors]
        if self._phase == "starting":  # all actors join and get ready then, which is no news
            events = [event for event in events if event.reason]
        if roster.phase != self._phase:
            events.append(Event(roster.phase))
        for event in events:
            self._log.add(SUPERVISOR_RING, event)
        self._phase, self._actors = roster.phase, actors


def _key(actor: ActorStatus) -> Key:
    """A rank may come back on another node. Other actors are numbered within their node."""
    return actor.role, actor.rank, "" if actor.role == "engine" else actor.node


def _changes(before: ActorStatus | None, now: ActorStatus) -> Iterator[Event]:
    if before is None:
        yield _event("joined", now)
        return
    died = now.last_death != before.last_death
    if now.restarts > before.restarts:
        asked_for = before.state in ("draining", "down") and not died
        yield _event("restart", now, "on request" if asked_for else now.last_death)
        if now.state == "starting":
            return
    if now.state != before.state:
        yield _event(now.state, now, now.last_death if died and now.state == "down" else None)


def _event(kind: EventKind, actor: ActorStatus, reason: str | None = None) -> Event:
    return Event(kind, role=actor.role, rank=actor.rank, node=actor.node, reason=reason or "")
