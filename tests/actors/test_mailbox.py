import asyncio
import os
import stat
import tempfile

import msgspec
import zmq

from greenroom.actors.mailbox import Mailbox
from greenroom.actors.run_directory import PREFIX, run_directory
from greenroom.messages import Abort


def test_a_burst_arrives_whole_and_a_broken_frame_is_dropped():
    async def exchange(directory):
        inbox = asyncio.Queue()
        router = Mailbox.local(directory, "router", lambda message, sender: inbox.put_nowait((message, sender)))
        dealer = Mailbox.local(directory, "dealer", lambda *_: None, peer="router")
        for number in range(5000):
            dealer.send(Abort([number]))
        assert [await inbox.get() for _ in range(5000)] == [(Abort([number]), "dealer") for number in range(5000)]
        with zmq.Context.instance().socket(zmq.DEALER) as raw:
            raw.identity = b"raw"
            raw.connect(f"ipc://{directory}/router")
            raw.send((frame := msgspec.msgpack.encode(Abort([1, 2])))[:-1])
            raw.send(frame)
            assert await inbox.get() == (Abort([1, 2]), "raw")
        assert router.send(Abort([]), "dealer") and not router.send(Abort([]), "nobody")
        router.close()
        dealer.close()

    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        asyncio.run(exchange(directory))


def test_run_directories_are_private_and_only_dead_ones_are_swept(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        os.mkdir(f"{parent}/{PREFIX}dead")
        monkeypatch.setattr(tempfile, "tempdir", parent)
        with run_directory() as first:
            tempfile.tempdir = parent
            with run_directory() as second:
                assert {f"{parent}/{name}" for name in os.listdir(parent)} == {first, second}
                assert stat.S_IMODE(os.stat(first).st_mode) == 0o700
        assert os.listdir(parent) == []
