"""Keeps a store's delays and errors from its caller."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from greenroom.logs import log
from greenroom.stores.interface import Store

CALL_SECONDS = 2.0
RETRY_SECONDS = 1.0


class Guard:
    """After a call has failed or been late, the store is not `working` until that call is over and it has reconnected.

    A late call still has its arguments, so they must be left alone until then.
    """

    def __init__(self, store: Store) -> None:
        self.store, self._thread = store, ThreadPoolExecutor(1)
        self._connecting = self._thread.submit(self._connect, complained=False)

    @property
    def working(self) -> bool:
        return self._connecting.done()

    def wait(self, seconds: float) -> None:
        wait([self._connecting], seconds)

    def call(self, method: Callable[..., list[bool]], group: int, hashes: list[bytes], *rest: Any) -> list[bool]:
        if self.working:
            try:
                return self._thread.submit(method, group, hashes, *rest).result(CALL_SECONDS)
            except Exception as error:
                self._complain(error)
                self._connecting = self._thread.submit(self._connect, complained=True)
        return [False] * len(hashes)

    def _connect(self, complained: bool) -> None:
        while True:
            time.sleep(RETRY_SECONDS * complained)
            try:
                self.store.connect()
                break
            except Exception as error:
                if not complained:
                    self._complain(error)
                complained = True
        if complained:
            log.info("%s is in use again", self.store.name)

    def _complain(self, error: Exception) -> None:
        log.warning("%s failed (%s); going on without it", self.store.name, str(error) or "no answer in time")
