"""Ends a request's handler when its client leaves, whatever the handler is waiting for."""

import asyncio
import contextlib
from collections.abc import Iterator

from starlette.types import Receive


@contextlib.contextmanager
def until_hang_up(receive: Receive) -> Iterator[None]:
    """The body must have been read, so that the client's leaving is all that is left to receive."""

    async def watch(handler: asyncio.Task) -> None:
        await receive()
        handler.cancel()

    handler = asyncio.current_task()
    assert handler
    watcher = asyncio.create_task(watch(handler))
    try:
        yield
    except asyncio.CancelledError:
        if not watcher.done() or handler.uncancel():  # someone else cancelled it
            raise
    finally:
        watcher.cancel()
