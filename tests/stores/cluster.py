"""Mooncake's own programs. They listen on all addresses, so run this inside a host of `tests.hosts`."""

import contextlib
import json
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from tools.live_server import wait_for

MASTER = "127.0.0.1:50051"


def mooncake_flags(role="kv_both", **extra):
    extra = {"master_server_address": MASTER, "enable_offload": False, "cache_prefix": "tests"} | extra
    settings = {"kv_connector": "MooncakeStoreConnector", "kv_role": role, "kv_connector_extra_config": extra}
    return "--kv-transfer-config", json.dumps(settings)


class Cluster:
    """A master, and a process that lends it memory. They end with the host."""

    def __init__(self, size):
        self.start_master()
        flags = f"--master_server_address={MASTER}", "--metadata_server=P2PHANDSHAKE", "--host=127.0.0.1"
        self.lender = self._run("mooncake_client", f"--global_segment_size={size}", *flags)
        wait_for(self.has_memory, 60)

    def start_master(self):
        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", 50051)) == 0

        self.master = self._run("mooncake_master")
        wait_for(is_listening, 60)

    def has_memory(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), opener.open("http://127.0.0.1:9003/get_all_segments") as reply:
            return b"127.0.0.1" in reply.read()

    def _run(self, name, *flags):
        return subprocess.Popen(
            [Path(sys.executable).with_name(name), *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
