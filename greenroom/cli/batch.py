"""`greenroom run-batch`. It is a client of the HTTP routes, so a line gets the very reply that a request would."""

import asyncio
import contextlib
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
import uvloop

from greenroom.actors.embedded_pool import EmbeddedPool
from greenroom.actors.machine import allow_most_files
from greenroom.actors.run_directory import run_directory
from greenroom.cli.batch_files import Line, Record, Results, read_batch
from greenroom.cli.batch_model import BatchModel, ModelMark
from greenroom.cli.batch_seeds import server_seed, with_line_seed
from greenroom.cli.client import headers_for, reason_in
from greenroom.config import EngineConfig, ServerConfig
from greenroom.errors import ConfigError, GreenroomError, decode_json
from greenroom.jobs import progress_bar, work_through
from greenroom.urls import base_of

REMOTE_WINDOW = 512  # requests at once
PASSING = 429, 502, 503, 504  # statuses that are not the line's fault
PAUSES = [0.125 * 2**doubling for doubling in range(8)]  # seconds after each try, about half a minute in all


def run_batch(
    input_file: str, output_file: str, url: str | None, config: ServerConfig | None = None, key: str | None = None
) -> None:
    source, target = Path(input_file), Path(output_file)
    if source.exists() and not source.is_file():
        raise ConfigError(f"{source} must be a plain file, since it is read twice")
    ids = [line.id for line in read_batch(source)]
    results = Results(target, ids)
    model = BatchModel.of_config(config) if config else uvloop.run(Client(url, None, key).ask_for_model())
    results.check_model(model)
    done = len(results.places)
    if done:
        print(f"{done} of {len(ids)} lines have their results already", file=sys.stderr)
    try:
        if done < len(ids):
            allow_most_files()
            window = config.offline_window if config else REMOTE_WINDOW
            with _own_server(config, window, done) if config else contextlib.nullcontext() as socket:
                lines = (line for line in read_batch(source) if line.id not in results.places)
                client = Client(url, socket, key, model.mark, config.seed if config else None)
                uvloop.run(client.answer_all(lines, results, len(ids), window))
        if not results.places.keys() >= set(ids):
            raise GreenroomError(f"{source} changed while it was being read")
        results.finish()
    except OSError as error:
        raise GreenroomError(f"Cannot write {target}: {error.strerror}") from None
    if results.failures:
        raise GreenroomError(f"{results.failures} of {len(ids)} lines failed; each has its `error` in {target}")


@contextlib.contextmanager
def _own_server(config: ServerConfig, window: int, lines_done: int) -> Iterator[str]:
    with run_directory() as folder:
        kept = {name: getattr(config, name) for name in (*EngineConfig.__struct_fields__, "served_model_name")}
        kept["seed"] = server_seed(config, lines_done)
        pool = EmbeddedPool(ServerConfig(**kept, uds=f"{folder}/http", max_num_queued_reqs=window))
        try:
            pool.started()
            yield f"{folder}/http"
        finally:
            pool.stop()


class Answer(NamedTuple):
    status: int
    request_id: str | None
    body: Any
    problem: str  # empty if all went well


class Client:
    def __init__(
        self,
        url: str | None,
        socket: str | None,
        key: str | None,
        mark: ModelMark | None = None,
        seed: int | None = None,
    ) -> None:
        self._url, self._socket = base_of(url or "localhost"), socket
        self._headers = headers_for(key)
        self._mark, self._seed = mark, seed
        self._open_requests = 0

    async def ask_for_model(self) -> BatchModel:
        async with self._session() as session:
            answer = await self._send(session, "/v1/models", None)
        try:
            models = msgspec.convert(answer.body["data"], list[dict[str, Any]])
        except (LookupError, TypeError, msgspec.ValidationError):  # a gateway that lists no models
            models = []
        return BatchModel.of_listing(models)

    async def answer_all(self, lines: Iterator[Line], results: Results, total: int, window: int) -> None:
        async def work(line: Line) -> None:
            results.add(await self._answer(session, line))
            advance(1)

        async with self._session() as session:
            with progress_bar("Answering", total, len(results.places)) as advance:
                await work_through(lines, work, window)

    def _session(self) -> aiohttp.ClientSession:
        connector = aiohttp.UnixConnector(self._socket, limit=0) if self._socket else aiohttp.TCPConnector(limit=0)
        return aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=aiohttp.ClientTimeout())

    async def _answer(self, session: aiohttp.ClientSession, line: Line) -> Record:
        def failure(code: str, problem: str, response: dict[str, Any] | None) -> Record:
            error = {"code": code, "message": f"Line {line.number}: {problem}"}
            return Record(line.id, line.custom_id, response, error)

        if isinstance(line.wish, str):
            return failure("invalid_line", line.wish, None)
        body = {name: value for name, value in line.wish.body.items() if name not in ("stream", "stream_options")}
        body = with_line_seed(body, line.wish.url, line.id, self._seed)
        answer = await self._send(session, line.wish.url, msgspec.json.encode(body))
        response = {"status_code": answer.status, "request_id": answer.request_id, "body": answer.body}
        if answer.problem:
            return failure(str(answer.status), answer.problem, response)
        return Record(line.id, line.custom_id, response, None, self._mark)

    async def _send(self, session: aiohttp.ClientSession, path: str, body: bytes | None) -> Answer:
        """A POST, or without a body a GET. It is tried again while the server is away or busy."""
        for pause in PAUSES:
            try:
                reply, data = await self._exchange(session, path, body)
                # Our own server is full of our other lines' prompts, which may take any time.
                while reply.status == 503 and self._socket and self._open_requests:
                    await asyncio.sleep(PAUSES[-1] * random.random())
                    reply, data = await self._exchange(session, path, body)
                status = reply.status
                problem = "" if status == 200 else reason_in(data)
                if status == 401:
                    raise GreenroomError(f"{problem}; set GREENROOM_API_KEY")
                if status not in PASSING:
                    # A gateway may refuse the GET with a page of its own.
                    content = None if problem and not body else decode_json(data)
                    return Answer(status, reply.headers.get("x-request-id"), content, problem)
            except (aiohttp.ClientError, ValueError) as error:
                problem = f"No answer from the server: {error}"
            await asyncio.sleep(pause)
        raise GreenroomError(f"{problem}. Run the same command to go on")

    async def _exchange(
        self, session: aiohttp.ClientSession, path: str, body: bytes | None
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        self._open_requests += 1
        try:
            async with session.request("POST" if body else "GET", self._url + path, data=body) as reply:
                return reply, await reply.read()
        finally:
            self._open_requests -= 1
