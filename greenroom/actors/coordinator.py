"""Gathers the ranks' reports into one view, and keeps every front end's copy of it current. It also wakes ranks."""

import time
from dataclasses import dataclass, field

from greenroom.actors.base import Actor, Context
from greenroom.messages import Message, RankReport, Reports, Roster, Subscribe, Wake

RELAY_SECONDS = 0.002  # reports within this time travel together


@dataclass(slots=True)
class RankView:
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    landmarks: set[int] = field(default_factory=set)
    heard_at: float = field(default_factory=time.monotonic)

    def apply(self, report: RankReport) -> None:
        self.running, self.waiting, self.cache_usage = report.running, report.waiting, report.cache_usage
        self.heard_at = time.monotonic()
        if report.complete:
            self.landmarks.clear()
        for key, present in report.landmarks.items():
            (self.landmarks.add if present else self.landmarks.discard)(key)

    def as_report(self, engine: str) -> RankReport:
        landmarks = dict.fromkeys(self.landmarks, True)
        return RankReport(engine, self.running, self.waiting, self.cache_usage, landmarks, complete=True)


class Coordinator(Actor):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._mailbox = self.listen()
        self._views: dict[str, RankView] = {}
        self._subscribers: set[str] = set()
        self._unsent: list[RankReport] = []
        self._wake, self._sleepers = Wake(0, 0), set[str]()

    def receive(self, message: Message, sender: str) -> None:
        match message:
            case RankReport(engine):
                self._views.setdefault(engine, RankView()).apply(message)
                if not self._unsent:
                    self.loop.call_later(RELAY_SECONDS, self._relay)
                self._unsent.append(message)
            case Subscribe():
                self._subscribers.add(sender)
                self._mailbox.send(Reports([view.as_report(engine) for engine, view in self._views.items()]), sender)
            case Wake():
                self._sleepers.add(sender)
                if (message.life, message.wave) > (self._wake.life, self._wake.wave):
                    self._wake = message
                    self._sleepers = self._mailbox.send_to_all(message, self._sleepers)
                elif message != self._wake:
                    self._mailbox.send(self._wake, sender)
            case _:
                super().receive(message, sender)

    def roster_changed(self, previous: Roster) -> None:
        listed = {actor.name for actor in self.roster.actors if actor.pid}
        self._views = {engine: view for engine, view in self._views.items() if engine in listed}

    def _relay(self) -> None:
        reports, self._unsent = Reports(self._unsent), []
        self._subscribers = self._mailbox.send_to_all(reports, self._subscribers)
