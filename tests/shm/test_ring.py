import hashlib
import multiprocessing
import os
import random
from contextlib import ExitStack

import pytest

from greenroom.errors import PeerGoneError
from greenroom.shm.ring import RingReader, RingWriter, new_ring

spawn = multiprocessing.get_context("spawn")


@pytest.mark.parametrize("seed", range(60))
def test_every_reader_gets_every_message_in_any_interleaving(seed):
    rng = random.Random(seed)
    capacity = rng.choice([1, 7, 64, 4096])
    with ExitStack() as owner:
        writer_links, reader_links = new_ring(rng.randint(1, 4), capacity, owner)
        writer, readers = RingWriter(writer_links), [(RingReader(link), []) for link in reader_links]
        sizes = [0, 1, 8, max(0, capacity - 8), capacity, 3 * capacity + 1]
        messages = [rng.randbytes(rng.choice(sizes)) for _ in range(30)]
        unsent = messages[::-1]
        while any(len(received) < len(messages) for _, received in readers):
            reader, received = rng.choice(readers)
            if rng.random() < 0.3:
                writer.post(unsent.pop()) if unsent else writer.flush()
            elif (message := reader.poll()) is not None:
                received.append(message)
        assert all(received == messages for _, received in readers)


def echo_digests(plans, results):
    reader, writer = RingReader(plans), RingWriter(results)
    while True:
        writer.send(hashlib.sha256(reader.receive()).digest())


@pytest.fixture
def echoes():
    with ExitStack() as owner:
        writer_links, reader_links = new_ring(2, 4096, owner)
        backs = [new_ring(1, 4096, owner) for _ in reader_links]
        children = [
            spawn.Process(target=echo_digests, args=(link, back))
            for link, (back, _) in zip(reader_links, backs, strict=True)
        ]
        for child, link, ((back,), _) in zip(children, reader_links, backs, strict=True):
            child.start()
            link.tether.close()
            back.tether.close()
        yield RingWriter(writer_links), [RingReader(link) for _, (link,) in backs], children
        for child in children:
            child.kill()
            child.join()


def test_messages_far_larger_than_the_ring_cross_between_processes(echoes):
    writer, readers, _ = echoes
    for size in (0, 100, 4096, 3_000_000, 5):
        writer.send(message := os.urandom(size))
        assert [reader.receive() for reader in readers] == [hashlib.sha256(message).digest()] * 2


def test_no_wait_outlives_its_peer(echoes):
    writer, readers, children = echoes
    children[1].kill()
    with pytest.raises(PeerGoneError):
        readers[1].receive()
    with pytest.raises(PeerGoneError):
        writer.send(bytes(100_000))
