import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from greenroom.actors.board import Board
from greenroom.actors.coordinator import RankView
from greenroom.engine.hashing import landmark_at_or_before, landmark_key
from greenroom.frontend.routing import Router
from tools.live_server import LiveServer

HASHES = [random.Random(depth).randbytes(32) for depth in range(500)]


def holding(blocks, **load):
    depths = {landmark_at_or_before(depth) for depth in range(1, blocks + 1)}
    return RankView(landmarks={landmark_key(HASHES[depth - 1]) for depth in depths}, **load)


@pytest.mark.parametrize(
    ("views", "in_flight", "expected"),
    [
        ([holding(0), holding(0)], [3, 2], 1),
        ([holding(12), holding(15)], [2, 3], 1),
        ([holding(12), holding(0)], [20, 2], 1),  # a short prefix does not justify a queue
        ([holding(500), holding(0)], [20, 2], 0),
        ([holding(0, cache_usage=0.99, waiting=1), holding(0)], [2, 3], 1),
    ],
)
def test_cached_prefix_is_weighed_against_load(views, in_flight, expected):
    board = Board.create(2)
    board.in_flight[0, :2] = in_flight
    for router in (Router(board, row, 16) for row in (0, 1)):
        router.apply(views[0].as_report("early"))
        router.know({"early": 0, "gone": 1})
        router.apply(holding(500).as_report("gone"))
        router.know({"early": 0, "late": 1})
        router.apply(views[1].as_report("late"))
        assert router.choose(np.arange(2), HASHES) == expected


def test_among_many_ranks_the_longest_prefix_wins():
    rng, router = random.Random(0), Router(Board.create(1), 0, 16)
    router.know({str(rank): rank for rank in range(256)})
    lengths = [rng.randrange(300) for _ in range(256)]
    for _ in range(30):
        rank = rng.randrange(256)
        lengths[rank] = rng.randrange(500)
        for own, length in enumerate(lengths):
            router.apply(holding(length).as_report(str(own)))
        router._board.recent[:] = 0
        ranks = np.array(rng.sample(range(256), 20))
        best = max(landmark_at_or_before(lengths[own]) for own in ranks)
        assert landmark_at_or_before(lengths[router.choose(ranks, HASHES)]) == best


@pytest.fixture(scope="module")
def server(tiny_model):
    with LiveServer(tiny_model, "-dp", "2", "-asc", "2") as server:
        yield server


def served(server):
    return [server.metric("vllm:request_success_total", engine=rank) for rank in (0, 1)]


def test_a_burst_right_after_the_start_is_spread_evenly(server):
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda i: server.complete(prompt=[i] * 40, max_tokens=200, ignore_eos=True), range(32)))
    assert min(served(server)) >= 13


@pytest.mark.parametrize("clients", [1, 8])
def test_chats_keep_their_history_and_still_spread(server, clients):
    def chat(number):
        rng, history, reused = random.Random(number), list(system), []
        for _ in range(4):
            known, history = len(history), history + [rng.randrange(1000) for _ in range(40)]
            reply = server.complete(prompt=history, max_tokens=40, ignore_eos=True, return_token_ids=True)
            reused.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= known - 16)
            history += reply["choices"][0]["token_ids"]
        return reused[1:]

    system, before = [clients] * 200, served(server)
    with ThreadPoolExecutor(clients) as pool:
        reused = [turn for turns in pool.map(chat, range(16)) for turn in turns]
    assert sum(reused) >= 0.8 * len(reused)
    assert max(now - then for now, then in zip(served(server), before, strict=True)) <= 0.65 * 64


def test_a_new_coordinator_rebuilds_its_view_from_the_ranks(server):
    prompts = [[7000 + rank] * 900 for rank in (0, 1)]
    server.wait_until_back("coordinator", 0, server.signal("coordinator", 0, 9))
    for rank, prompt in enumerate(prompts):
        server.complete(rank, prompt=prompt)
    server.wait_until_back("coordinator", 0, server.signal("coordinator", 0, 9))
    for api in (0, 1):  # new ones know only what the new coordinator tells them
        pid = server.signal("api", api, 9)
        server.wait_until_back("api", api, pid)
    time.sleep(3)  # no client can choose an API server, to see that each has heard from the coordinator
    for prompt in [*prompts, *prompts[::-1]]:
        assert server.complete(prompt=prompt)["usage"]["prompt_tokens_details"]["cached_tokens"] == 896


def test_the_header_pins_a_rank(server):
    before = served(server)
    for _ in range(3):
        server.complete(1, prompt="Hi")
    assert served(server) == [before[0], before[1] + 3]
    statuses = [
        server.call("/v1/completions", {"prompt": "Hi"}, {"X-data-parallel-rank": v})[0] for v in ("2", "-1", "x")
    ]
    assert statuses == [400, 400, 200]


def test_an_api_server_that_starts_does_not_freeze_the_other(server):
    other = server.actors()["api", 1]["pid"]
    for _ in range(6):
        pid = server.signal("api", 0, 9)
        while (api := server.actors()["api", 0])["pid"] == pid or api["state"] != "ready":
            pass  # a connection must arrive at just the wrong moment
    assert server.actors()["api", 1]["pid"] == other
