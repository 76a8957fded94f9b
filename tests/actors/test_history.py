"""The events that a series of rosters leaves."""

from msgspec.structs import replace

from greenroom.actors.board import Board
from greenroom.actors.event_log import KEPT_EVENTS, MOST_REASON_CHARACTERS, Event
from greenroom.actors.history import History
from greenroom.messages import ActorStatus, Roster

READY = ActorStatus("engine", 1, "engine-1", pid=7, state="ready", restarts=0, last_death=None)


def events_after(*lives):
    """Each is how rank 1 differs from `READY` in one roster, or None if the roster lacks it."""
    log = Board.create(0).events
    history = History(log)
    history.observe(Roster("starting", [replace(READY, state="starting")]))
    history.observe(Roster("starting", [READY]))
    history.observe(Roster("serving", [READY]))
    for life in lives:
        rank = [] if life is None else [replace(READY, **life), replace(READY, **life, role="worker")]
        history.observe(Roster("serving", rank))
    first, *rest = log.read()
    assert (first.kind, first.role) == ("serving", None)
    return [(event.kind, event.reason) for event in rest]


def test_each_death_is_told_once_and_a_restart_on_request_is_not_blamed_on_it():
    killed = {"restarts": 1, "last_death": "killed"}
    again = killed | {"restarts": 2}
    lives = (
        killed | {"state": "starting"},
        killed,
        killed,
        killed | {"state": "draining"},
        again | {"state": "starting"},
    )
    assert events_after(*lives) == [("restart", "killed"), ("ready", ""), ("draining", ""), ("restart", "on request")]


def test_a_rank_that_is_lost_may_come_back_on_another_node_or_leave():
    lives = {"state": "down", "last_death": "silent"}, {"node": "other"}, None, {"state": "starting"}
    assert events_after(*lives) == [("down", "silent"), ("ready", ""), ("left", ""), ("joined", "")]


def test_the_log_keeps_the_latest_events_of_all_writers_whatever_their_text():
    log = Board.create(1).events
    for rank in range(500):
        log.add(rank % 2, Event("down", role="engine", rank=rank, node="n" * 260, reason="\x00" * 5000))
    events = log.read()
    assert sorted(event.rank for event in events) == list(range(500 - KEPT_EVENTS, 500))
    assert events[-1].reason == "\x00" * MOST_REASON_CHARACTERS
