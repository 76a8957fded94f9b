"""`greenroom run-batch`. It is a client of the HTTP routes, so a line gets the very reply that a request would."""

import asyncio
import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import msgspec
import rich.progress
import uvloop
from rich.console import Console

from greenroom.actors.embedding import EmbeddedPool
from greenroom.actors.machine import allow_most_files
from greenroom.cli.batch_files import Line, Record, Results, read_batch
from greenroom.cli.client import base_of
from greenroom.config import EngineConfig, ServerConfig
from greenroom.errors import ConfigError, GreenroomError
from greenroom.messages import LastWords

REMOTE_WINDOW = 512  # requests at once
TRIES = 8  # in about half a minute


def run_batch(
    input_file: str, output_file: str, url: str | None, config: EngineConfig | None = None, key: str | None = None
) -> None:
    source, target = Path(input_file), Path(output_file)
    if source.exists() and not source.is_file():
        raise ConfigError(f"{source} must be a plain file, since it is read twice")
    ids = [line.id for line in read_batch(source)]
    results = Results(target, ids)
    if results.places:
        print(f"{len(results.places)} of {len(ids)} lines have their results already", file=sys.stderr)
    try:
        if len(results.places) < len(ids):
            allow_most_files()
            window = 2 * config.max_num_seqs * config.data_parallel_size if config else REMOTE_WINDOW
            with _own_server(config, window) if config else contextlib.nullcontext() as socket:
                lines = (line for line in read_batch(source) if line.id not in results.places)
                client = Client(base_of(url or "localhost"), socket, key, results)
                uvloop.run(client.answer_all(lines, len(ids), window))
        if not results.places.keys() >= set(ids):
            raise GreenroomError(f"{source} changed while it was being read")
        results.finish()
    except OSError as error:
        raise GreenroomError(f"Cannot write {target}: {error.strerror}") from None
    if results.failures:
        raise GreenroomError(f"{results.failures} of {len(ids)} lines failed; each has its `error` in {target}")


@contextlib.contextmanager
def _own_server(config: EngineConfig, window: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="greenroom-batch-", dir="/tmp") as folder:  # a socket's path must be short
        own = {"uds": f"{folder}/http", "max_num_queued_reqs": window}
        pool = EmbeddedPool(ServerConfig(**msgspec.structs.asdict(config), **own))  # type: ignore[arg-type]
        try:
            if isinstance(words := pool.read(), LastWords):
                raise GreenroomError(words.reason)
            yield f"{folder}/http"
        finally:
            pool.stop()


class Client:
    def __init__(self, url: str, socket: str | None, key: str | None, results: Results) -> None:
        self._url, self._socket, self._results = url, socket, results
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    async def answer_all(self, lines: Iterator[Line], total: int, window: int) -> None:
        async def work() -> None:
            for line in lines:
                self._results.add(await self._answer(session, line))
                progress.advance(bar)

        connector = aiohttp.UnixConnector(self._socket, limit=0) if self._socket else aiohttp.TCPConnector(limit=0)
        columns = *rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn()
        with rich.progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
            bar = progress.add_task("Answering", total=total, completed=len(self._results.places))
            async with aiohttp.ClientSession(
                connector=connector, headers=self._headers, timeout=aiohttp.ClientTimeout()
            ) as session:
                try:
                    async with asyncio.TaskGroup() as group:
                        for _ in range(min(window, total)):
                            group.create_task(work())
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None

    async def _answer(self, session: aiohttp.ClientSession, line: Line) -> Record:
        if isinstance(line.wish, str):
            return Record(
                line.id, line.custom_id, None, {"code": "invalid_line", "message": f"Line {line.number}: {line.wish}"}
            )
        body = {name: value for name, value in line.wish.body.items() if name not in ("stream", "stream_options")}
        for attempt in range(TRIES):
            try:
                async with session.post(self._url + line.wish.url, data=msgspec.json.encode(body)) as reply:
                    answer = msgspec.json.decode(await reply.read())
            except (aiohttp.ClientError, ValueError) as error:
                problem = f"No answer from the server: {error}"
            else:
                response = {
                    "status_code": reply.status,
                    "request_id": reply.headers.get("x-request-id"),
                    "body": answer,
                }
                if reply.status == 200:
                    return Record(line.id, line.custom_id, response, None)
                problem = answer["error"]["message"] if "error" in answer else str(answer)
                if reply.status == 401:
                    raise GreenroomError(f"{problem}; set GREENROOM_API_KEY")
                if reply.status != 503:  # else the line is not at fault
                    return Record(
                        line.id,
                        line.custom_id,
                        response,
                        {"code": str(reply.status), "message": f"Line {line.number}: {problem}"},
                    )
            await asyncio.sleep(0.125 * 2**attempt)
        raise GreenroomError(f"{problem}. Run the same command to go on")
