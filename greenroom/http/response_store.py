"""Stored responses: a file each in the run directory, so that every API server sees them and none need outlive them."""

import contextlib
import hashlib
import os
import time
from collections import Counter
from pathlib import Path

from greenroom.errors import RequestError
from greenroom.logs import log

MOST_SECONDS = 24 * 3600
FILE_BYTES = 4096  # what even the smallest takes
SWEEPS_PER_FILL = 16


class ResponseStore:
    def __init__(self, directory: str, most_bytes: int, writers: int) -> None:
        self._folder, self.is_on = Path(directory, "responses"), most_bytes > 0
        self._folder.mkdir(exist_ok=True)
        # Each writer may add its share of a margin before a sweep is due.
        self._swept_bytes, self._share = (
            most_bytes - most_bytes // SWEEPS_PER_FILL,
            most_bytes // SWEEPS_PER_FILL // writers,
        )
        self._unswept, self._swept_at = 0, time.monotonic()

    def read(self, tenant: bytes, key: str, param: str | None) -> bytes:
        try:
            return self._path(tenant, key).read_bytes()
        except FileNotFoundError:
            why = "it was not stored, or has expired" if self.is_on else "storing is off (--response-store-bytes)"
            raise RequestError(f"There is no response `{key[:100]}`: {why}", param, 404) from None

    def write(self, tenant: bytes, key: str, data: bytes) -> bool:
        """False if it could not be kept."""
        path = self._path(tenant, key)
        partial = path.with_suffix(".new")  # a stream's client knows the name already
        if len(data) + FILE_BYTES > self._swept_bytes:
            return False
        self._unswept += len(data) + FILE_BYTES
        try:
            partial.write_bytes(data)
            partial.replace(path)
        except OSError as error:
            log.warning("A response could not be stored: %s", error)
            partial.unlink(missing_ok=True)
            return False
        return True

    def delete(self, tenant: bytes, key: str) -> None:
        self._path(tenant, key).unlink(missing_ok=True)

    def claim_sweep(self) -> bool:
        """Whether `sweep` should now be called."""
        due = self._unswept > self._share or time.monotonic() - self._swept_at > 600
        if due:
            self._unswept, self._swept_at = 0, time.monotonic()
        return due

    def sweep(self) -> None:
        """Remove the oldest of the tenants that have the most. Other API servers may be doing the same."""
        files, room, held = [], self._swept_bytes, Counter[str]()
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime, entry.stat().st_size + FILE_BYTES, entry.name))
        ranked = []
        for written, size, name in sorted(files, reverse=True):
            held[tenant := name.partition("-")[0]] += size
            ranked.append((held[tenant], written, size, name))
        for _, written, size, name in sorted(ranked):
            room -= size
            if room < 0 or time.time() - written > MOST_SECONDS:
                (self._folder / name).unlink(missing_ok=True)

    def _path(self, tenant: bytes, key: str) -> Path:
        return self._folder / f"{tenant[:4].hex()}-{hashlib.sha256(tenant + key.encode(errors='replace')).hexdigest()}"
