"""Hosts that are network namespaces on one bridge, with no way out of it."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tools.live_server import COMMAND, LiveServer

PATH = f"{os.environ['PATH']}:/usr/sbin"
IP, NFT = (shutil.which(name, path=PATH) for name in ("ip", "nft"))
CLONE_NEWNET = 0x40000000
WAYS = ("input", "iifname"), ("output", "oifname")


def ip(*words):
    subprocess.run([IP, *words], check=True, capture_output=True)


class Host:
    def __init__(self, name, address):
        self.name, self.address, self.prefix = name, address, [IP, "netns", "exec", name]

    def serve(self, model, *flags, **options):
        return LiveServer(model, *flags, command=[*self.prefix, *COMMAND], **options)

    def inside(self, work):
        """Call `work` on a thread that lives on this host, as do the threads and processes that it starts."""

        def entered():
            with open(f"/run/netns/{self.name}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
            return work()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(entered).result()

    @contextlib.contextmanager
    def cut_off(self):
        hooks = (f"chain {way} {{ type filter hook {way} priority 0; {end} != lo drop; }}" for way, end in WAYS)
        subprocess.run(
            [*self.prefix, NFT, "-f", "-"],
            input="table inet cut {\n" + "\n".join(hooks) + "\n}\n",
            text=True,
            check=True,
        )
        try:
            yield
        finally:
            subprocess.run([*self.prefix, NFT, "delete table inet cut"], check=True)

    def kill_all(self):
        """Only this test has started processes here."""
        for pid in subprocess.run([IP, "netns", "pids", self.name], capture_output=True).stdout.split():
            with contextlib.suppress(psutil.Error):
                psutil.Process(int(pid)).kill()


@contextlib.contextmanager
def hosts(count):
    """The first has the bridge."""
    if not (IP and NFT):
        pytest.skip("needs iproute2 and nftables")
    made, stem = [], f"greenroom-{secrets.token_hex(4)}"
    try:
        for number in range(count):
            try:
                ip("netns", "add", f"{stem}-{number}")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"cannot make a network namespace: {error.stderr.decode().strip()}")
            made.append(host := Host(f"{stem}-{number}", f"10.9.0.{number + 1}"))
            if number:
                ip(
                    "-n",
                    made[0].name,
                    "link",
                    "add",
                    "name",
                    f"to{number}",
                    "type",
                    "veth",
                    "peer",
                    "name",
                    "lan",
                    "netns",
                    host.name,
                )
                ip("-n", made[0].name, "link", "set", f"to{number}", "master", "lan", "up")
            else:
                ip("-n", host.name, "link", "add", "name", "lan", "type", "bridge")
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "lan")
            for device in ("lo", "lan"):
                ip("-n", host.name, "link", "set", device, "up")
        yield made
    finally:
        for host in made:
            host.kill_all()
            ip("netns", "delete", host.name)
