"""Routing and the coordinator with 256 ranks and 16 API servers. The ranks and the servers are simulated; the router,
the coordinator and their sockets are real.
"""

import asyncio
import itertools
import multiprocessing
import random
import statistics
import time

import numpy as np
import psutil
import uvloop

from greenroom.actors.base import Context
from greenroom.actors.board import Board
from greenroom.actors.coordinator import Coordinator
from greenroom.actors.core import REPORTS_PER_SECOND
from greenroom.actors.mailbox import Mailbox
from greenroom.actors.run_directory import run_directory
from greenroom.config import EngineConfig
from greenroom.engine.hashing import landmark_at_or_before, landmark_key
from greenroom.frontend.routing import Router
from greenroom.messages import Message, RankReport, Reports, Subscribe

RANKS, SERVERS, SECONDS = 256, 16, 10
rng = random.Random(0)


def report_of(rank: int, hashes: list[bytes], present: bool = True) -> RankReport:
    depths = {landmark_at_or_before(depth + 1) for depth in range(len(hashes))}
    return RankReport(str(rank), 50, 0, 0.5, {landmark_key(hashes[depth - 1]): present for depth in depths}, False)


def blocks(count: int) -> list[bytes]:
    return [rng.randbytes(32) for _ in range(count)]


def time_routing() -> None:
    """Chats of 500 to 8,000 tokens, with one of a few system prompts, come back for another turn."""
    board, ranks = Board.create(SERVERS), np.arange(RANKS)
    router, systems = Router(board, 0, 16), [blocks(20) for _ in range(8)]
    router.know({str(rank): rank for rank in range(RANKS)})
    board.in_flight[:] = np.random.default_rng(0).poisson(3, board.in_flight.shape)
    chats, times = [rng.choice(systems) + blocks(rng.randrange(10, 480)) for _ in range(5000)], []
    for chat in chats * 2:
        started = time.perf_counter()
        rank = router.choose(ranks, chat)
        times.append(1e6 * (time.perf_counter() - started))
        router.apply(report_of(rank, chat))
    print(f"routing: {statistics.mean(times):.0f} µs a request, {statistics.quantiles(times, n=100)[-1]:.0f} at p99")


def coordinate(directory: str) -> None:
    async def run() -> None:
        await Coordinator(Context("coordinator", 0, directory, EngineConfig(model="none"))).run()

    uvloop.run(run())


async def time_coordinator(directory: str, process: psutil.Process) -> None:
    """Each report has a new prompt of 1,000 tokens, and an old one that was evicted."""

    def count(message: Message, _: str) -> None:
        nonlocal received
        received += len(message.reports) if isinstance(message, Reports) else 0

    received, chats = 0, [blocks(64) for _ in range(40)]
    servers, ranks = (
        [Mailbox.local(directory, f"{role}{index}", count, "coordinator") for index in range(size)]
        for role, size in (("api", SERVERS), ("engine", RANKS))
    )
    for server in servers:
        server.send(Subscribe())
    changes = [
        report_of(0, new).landmarks | report_of(0, old, False).landmarks for old, new in itertools.pairwise(chats)
    ]
    await asyncio.sleep(2)
    started, before = time.monotonic(), sum(process.cpu_times()[:2])
    for sent in range(SECONDS * REPORTS_PER_SECOND):
        await asyncio.sleep(max(0, started + sent / REPORTS_PER_SECOND - time.monotonic()))
        turn, rank = divmod(sent, RANKS)
        ranks[rank].send(RankReport(str(rank), 50, 0, 0.5, changes[turn % len(changes)], False))
    while received < SERVERS * SECONDS * REPORTS_PER_SECOND:
        await asyncio.sleep(0.01)
    used, took = sum(process.cpu_times()[:2]) - before, time.monotonic() - started
    print(f"coordinator: {used / SECONDS:.0%} of a core for {REPORTS_PER_SECOND} reports/s, delivered in {took:.1f} s")


if __name__ == "__main__":
    time_routing()
    with run_directory() as folder:
        child = multiprocessing.get_context("fork").Process(target=coordinate, args=[folder], daemon=True)
        child.start()
        uvloop.run(time_coordinator(folder, psutil.Process(child.pid)))
