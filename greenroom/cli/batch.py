"""`greenroom run-batch`. It is a client of the HTTP routes, so a line gets the very reply that a request would."""

import asyncio
import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import uvloop

from greenroom.actors.embedded_pool import EmbeddedPool
from greenroom.actors.machine import allow_most_files
from greenroom.cli.batch_files import Line, Record, Results, read_batch
from greenroom.cli.client import headers_for, reason_in
from greenroom.config import EngineConfig, ServerConfig
from greenroom.errors import ConfigError, GreenroomError
from greenroom.jobs import progress_bar, work_through
from greenroom.urls import base_of

REMOTE_WINDOW = 512  # requests at once
PASSING = 429, 502, 503, 504  # statuses that are not the line's fault
TRIES = 8  # in about half a minute


def run_batch(
    input_file: str, output_file: str, url: str | None, config: ServerConfig | None = None, key: str | None = None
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
            window = config.offline_window if config else REMOTE_WINDOW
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
def _own_server(config: ServerConfig, window: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="greenroom-batch-", dir="/tmp") as folder:  # a socket's path must be short
        kept = {name: getattr(config, name) for name in (*EngineConfig.__struct_fields__, "served_model_name")}
        pool = EmbeddedPool(ServerConfig(**kept, uds=f"{folder}/http", max_num_queued_reqs=window))
        try:
            pool.started()
            yield f"{folder}/http"
        finally:
            pool.stop()


class Client:
    def __init__(self, url: str, socket: str | None, key: str | None, results: Results) -> None:
        self._url, self._socket, self._results = url, socket, results
        self._headers = headers_for(key)

    async def answer_all(self, lines: Iterator[Line], total: int, window: int) -> None:
        async def work(line: Line) -> None:
            self._results.add(await self._answer(session, line))
            advance(1)

        connector = aiohttp.UnixConnector(self._socket, limit=0) if self._socket else aiohttp.TCPConnector(limit=0)
        session = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=aiohttp.ClientTimeout())
        async with session:
            with progress_bar("Answering", total, len(self._results.places)) as advance:
                await work_through(lines, work, window)

    async def _answer(self, session: aiohttp.ClientSession, line: Line) -> Record:
        def failure(code: str, problem: str, response: dict[str, Any] | None) -> Record:
            return Record(
                line.id, line.custom_id, response, {"code": code, "message": f"Line {line.number}: {problem}"}
            )

        if isinstance(line.wish, str):
            return failure("invalid_line", line.wish, None)
        body = {name: value for name, value in line.wish.body.items() if name not in ("stream", "stream_options")}
        for attempt in range(TRIES):
            try:
                async with session.post(self._url + line.wish.url, data=msgspec.json.encode(body)) as reply:
                    data, status = await reply.read(), reply.status
                problem = "" if status == 200 else reason_in(data)
                if status == 401:
                    raise GreenroomError(f"{problem}; set GREENROOM_API_KEY")
                if status not in PASSING:
                    key = reply.headers.get("x-request-id")
                    response = {"status_code": status, "request_id": key, "body": msgspec.json.decode(data)}
                    return (
                        failure(str(status), problem, response)
                        if problem
                        else Record(line.id, line.custom_id, response, None)
                    )
            except (aiohttp.ClientError, ValueError) as error:
                problem = f"No answer from the server: {error}"
            await asyncio.sleep(0.125 * 2**attempt)
        raise GreenroomError(f"{problem}. Run the same command to go on")
