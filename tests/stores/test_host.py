"""The host store by itself, under processes that race and die."""

import hashlib
import multiprocessing
import random
import time

import numpy as np

from greenroom.shm.segment import new_segment
from greenroom.stores.host import HostStore, slots_in

SIZE = 1 << 16


def hashes(numbers):
    return [hashlib.sha256(str(number).encode()).digest() for number in numbers]


def rows(numbers, size=SIZE):
    return np.repeat(np.array(numbers, np.int64)[:, None], size // 8, 1).view(np.uint8)


def churn(segment, seed, started):
    store, rng = HostStore(segment, 0, 1, [SIZE]), random.Random(seed)
    started.set()
    while True:
        numbers = rng.sample(range(24), 4)
        store.save(0, hashes(numbers), rows(numbers))


def test_no_torn_block_is_read_while_writers_race_and_are_killed():
    segment, fork, rng, hits = new_segment("test", 9 * SIZE), multiprocessing.get_context("fork"), random.Random(0), 0
    store, numbers = HostStore(segment, 0, 1, [SIZE]), list(range(24))

    def check():
        read = np.zeros((len(numbers), SIZE), np.uint8)
        loaded = store.load(0, hashes(numbers), read)
        assert (read[loaded] == rows(numbers)[loaded]).all()
        return sum(loaded)

    for life in range(30):
        events = fork.Event(), fork.Event()
        writers = [fork.Process(target=churn, args=(segment, (life * 2 + n), one)) for n, one in enumerate(events)]
        for writer, started in zip(writers, events, strict=True):
            writer.start()
            started.wait()
        try:
            hits += sum(check() for _ in range(3))
            time.sleep(rng.random() / 200)
        finally:
            for writer in writers:
                writer.kill()
                writer.join()
        hits += check()
    assert hits and all(store.save(0, hashes(range(50, 58)), rows(range(50, 58))))


def test_the_least_recently_used_go_first_and_a_prefix_from_its_end():
    store = HostStore(new_segment("test", 9 * SIZE), 0, 1, [SIZE])
    for numbers in (range(4), range(4, 8)):
        store.save(0, hashes(numbers), rows(numbers))
    store.find(0, hashes(range(4)))
    store.save(0, hashes([8, 9]), rows([8, 9]))
    assert np.flatnonzero(store.find(0, hashes(range(10)))).tolist() == [0, 1, 2, 3, 4, 5, 8, 9]


def test_workers_and_groups_keep_apart_when_full():
    segment, sizes = new_segment("test", 300_001), [[64, 256], [128, 0], [8, 8]]
    stores = [HostStore(segment, place, 3, own) for place, own in enumerate(sizes)]
    shelves = [(place, group, size) for place, own in enumerate(sizes) for group, size in enumerate(own) if size]
    numbers = np.arange(2000)
    for place, group, size in shelves:
        stores[place].save(group, hashes(numbers), rows(numbers * 10 + 2 * place + group, size))
    for place, group, size in shelves:
        read = np.zeros((len(numbers), size), np.uint8)
        loaded = stores[place].load(group, hashes(numbers), read)
        assert sum(loaded) > 0.8 * slots_in(300_001, 3, sizes[place])
        assert (read[loaded] == rows(numbers * 10 + 2 * place + group, size)[loaded]).all()
