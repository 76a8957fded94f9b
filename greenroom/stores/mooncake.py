"""Mooncake Store, across machines.

Its transfers cannot be cancelled, so one that has failed may still write to a buffer, here or in the store. So it
gets a buffer of its own, and each block carries a checksum of its key and bytes.
"""

import importlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from greenroom.config import KVTransfer
from greenroom.errors import ConfigError, decode_json
from greenroom.stores.interface import Store

CHECKSUM_BYTES = 8
CONNECT_SECONDS = 5
ENVIRONMENT = {"MC_STORE_CLIENT_SETUP_RETRIES": "1", "MC_RPC_TIMEOUT_MS": "5000", "MC_LOG_LEVEL": "ERROR"}
TRIAL = """
import json, os, sys
from mooncake.store import MooncakeDistributedStore
os._exit(MooncakeDistributedStore().setup(*json.loads(sys.argv[1])) != 0)
"""

Size = Annotated[int, msgspec.Meta(ge=0)] | Annotated[str, msgspec.Meta(pattern=r"(?i)^\d+(\.\d+)? ?([KMGT]?B)?$")]
# Keys of vLLM's and Mooncake's own files, for features that are missing here, with the values that leave them off.
OFF_VALUES: dict[str, list[Any]] = {
    "enable_offload": [False],
    "enable_ssd_offload": [False],
    "enable_client_http_server": [False],
    "preferred_segment": [False, ""],
    "prefer_alloc_in_same_node": [False],
    "standalone_storage": [False],
    "tenant_id": ["default", ""],
}


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    master_server_address: Annotated[str, msgspec.Meta(pattern=r"^[^/]+:\d{1,5}$")]
    metadata_server: str = "P2PHANDSHAKE"
    protocol: Literal["tcp", "rdma"] = "tcp"
    device_name: str = ""
    local_hostname: str = ""  # unset, the address from which the master is reached
    global_segment_size: Size = 0  # what each worker lends, and takes with it when it dies
    cache_prefix: str = ""  # servers share blocks only if this is the same
    save_decode_cache: bool = False  # a server that saves blocks always saves those of outputs too
    # The rest are in vLLM's or Mooncake's files, and change nothing here.
    mode: Literal["embedded", "standalone-store"] = "embedded"
    local_buffer_size: Size = 0
    load_async: bool = True
    lookup_async: bool = True
    lookup_rpc_port: int | str = 0
    ssd_offload_path: str = ""
    client_http_port: int = 0

    @property
    def lent_bytes(self) -> int:
        if isinstance(size := self.global_segment_size, int):
            return size
        number = size.upper().rstrip("KMGTB")
        unit = size.upper().removeprefix(number) or "B"
        return int(float(number) * 1024 ** "BKMGT".index(unit[0]))


def read_settings(transfer: KVTransfer) -> Settings:
    path = os.environ.get("MOONCAKE_CONFIG_PATH")
    try:
        filed = decode_json(Path(path).read_text("utf-8-sig"), dict[str, Any]) if path else {}
        given = filed | transfer.kv_connector_extra_config
        given = {name: value for name, value in given.items() if value is not None}
        for name, values in OFF_VALUES.items():
            if given.pop(name, values[0]) not in values:
                raise ValueError(f"`{name}` is not supported; leave it out, or set it to {json.dumps(values[0])}")
        settings = msgspec.convert(given, Settings)
        if settings.save_decode_cache and transfer.kv_role == "kv_consumer":
            raise ValueError("`save_decode_cache` needs the kv_role kv_both, since a kv_consumer saves nothing")
        return settings
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise ConfigError(f"kv_connector_extra_config{f' or {path}' if path else ''}: {error}") from None


def import_libraries() -> tuple[Any, Any]:
    os.environ.update(ENVIRONMENT | dict(os.environ))
    try:
        return importlib.import_module("mooncake.store"), importlib.import_module("xxhash")
    except ImportError as error:
        raise ConfigError(f"--kv-transfer-config needs greenroom[mooncake] and libibverbs: {error}") from None


class MooncakeStore(Store):
    name = "Mooncake"

    def __init__(self, transfer: KVTransfer, namespace: str, buffer_bytes: int) -> None:
        """`buffer_bytes` is the most that one call moves."""
        self._settings, self._namespace = read_settings(transfer), namespace
        self.loads, self.saves = transfer.kv_role != "kv_producer", transfer.kv_role != "kv_consumer"
        self._mooncake, self._xxhash = import_libraries()
        self._buffer = np.empty(2 * buffer_bytes, np.uint8)  # a checksum is smaller than any block
        self._client: Any = None

    def connect(self) -> None:
        """A client finds its master again by itself."""
        if not self._client:
            self._client = self._new_client()
        self.find(0, [b""])

    def find(self, group: int, hashes: list[bytes]) -> list[bool]:
        codes = self._client.batch_is_exist(self._keys(group, hashes))
        if min(codes) < 0:
            raise ConnectionError(f"error {min(codes)} from its master")
        return [code == 1 for code in codes]

    def load(self, group: int, hashes: list[bytes], rows: np.ndarray) -> list[bool]:
        keys, records = self._keys(group, hashes), self._records(rows)
        sizes = self._client.batch_get_into(keys, *_spans(records))
        rows[:] = records[:, CHECKSUM_BYTES:]
        return [
            size == len(record) and record[:CHECKSUM_BYTES].tobytes() == self._checksum(key, row)
            for key, size, record, row in zip(keys, sizes, records, rows, strict=True)
        ]

    def save(self, group: int, hashes: list[bytes], rows: np.ndarray) -> list[bool]:
        keys, records = self._keys(group, hashes), self._records(rows)
        records[:, CHECKSUM_BYTES:] = rows
        for key, record, row in zip(keys, records, rows, strict=True):
            record[:CHECKSUM_BYTES] = np.frombuffer(self._checksum(key, row), np.uint8)
        return [code == 0 for code in self._client.batch_put_from(keys, *_spans(records))]

    def _new_client(self) -> Any:
        def arguments(lent: int) -> list[str | int]:
            return [address, own.metadata_server, lent, 0, own.protocol, own.device_name, own.master_server_address]

        own = self._settings
        host, _, port = own.master_server_address.rpartition(":")
        with socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS) as link:
            address = own.local_hostname or link.getsockname()[0]
        # `setup` holds the GIL while it waits, which would stop the steps. So another process tries it first.
        command = [sys.executable, "-c", TRIAL, msgspec.json.encode(arguments(0)).decode()]
        trial = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=6 * CONNECT_SECONDS)
        if trial.returncode:
            raise ConnectionError(trial.stderr.strip().rpartition("\n")[2])
        client = self._mooncake.MooncakeDistributedStore()
        code = client.setup(*arguments(own.lent_bytes))
        if code := code or client.register_buffer(self._buffer.ctypes.data, self._buffer.nbytes):
            raise ConnectionError(f"error {code} in setting up")
        return client

    def _keys(self, group: int, hashes: list[bytes]) -> list[str]:
        prefix = f"{self._settings.cache_prefix}greenroom-{self._namespace}-{group}"
        return [f"{prefix}-{block_hash.hex()}" for block_hash in hashes]

    def _records(self, rows: np.ndarray) -> np.ndarray:
        return self._buffer[: rows.size + len(rows) * CHECKSUM_BYTES].reshape(len(rows), -1)

    def _checksum(self, key: str, row: np.ndarray) -> bytes:
        return self._xxhash.xxh3_64_digest(row, self._xxhash.xxh3_64_intdigest(key.encode()))


def _spans(records: np.ndarray) -> tuple[list[int], list[int]]:
    start, size = records.ctypes.data, records.shape[1]
    return list(range(start, start + records.size, size)), [size] * len(records)
