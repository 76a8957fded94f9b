"""Working through many requests, some at a time, with a progress bar."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")


async def work_through(items: Iterable[T], work: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """The first error cancels the rest, and is raised as it is."""

    async def lane(first: T) -> None:
        for item in itertools.chain([first], queue):
            await work(item)

    queue = iter(items)
    try:
        async with asyncio.TaskGroup() as group:
            for item in itertools.islice(queue, at_once):
                group.create_task(lane(item))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


@contextlib.contextmanager
def progress_bar(label: str, total: int, done: int = 0, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Call the result with each further number that is done."""
    columns = *rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn()
    with rich.progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=4, disable=not show) as bar:
        yield partial(bar.advance, bar.add_task(label, total=total, completed=done))
