"""An API server's process: uvicorn and the routes. All of them accept from one socket, which the supervisor holds."""

import asyncio
import socket

import uvicorn

from greenroom.actors.base import Context
from greenroom.actors.board import Board
from greenroom.actors.units import Door
from greenroom.config import LISTEN_BACKLOG
from greenroom.http.app import make_app, make_probe_app
from greenroom.http.connections import SignalFreeServer, protocol_with_deadline
from greenroom.http.server import ApiServer
from greenroom.messages import ModelInfo, Roster

ACCEPTS_PER_TURN = 8  # the loop takes one connection from each descriptor in a turn, and a busy turn is long
IDLE_CONNECTION_SECONDS = 75  # longer than clients and proxies keep theirs, so that they are the ones to close


class Listener(ApiServer):
    def __init__(self, context: Context, model: ModelInfo, board: Board, door: Door) -> None:
        super().__init__(context, model, board, door.ranks)
        self._socket = socket.socket(fileno=door.listener.fileno())
        # `dup` sets this mode on the socket that all share. If that blocked for a moment, another would hang in accept.
        self._socket.setblocking(False)
        self._knows_pool = asyncio.Event()
        app = make_probe_app() if door.probes_only else make_app(self.settings)
        app.state.server = self
        self._uvicorn = SignalFreeServer(
            uvicorn.Config(
                app, http=protocol_with_deadline(self.settings.stalled_client_timeout),
                ws="none", lifespan="off", log_config=None, access_log=False,
                proxy_headers=False, server_header=False, backlog=LISTEN_BACKLOG,
                timeout_keep_alive=IDLE_CONNECTION_SECONDS, **self.settings.tls,
            )
        )  # fmt: skip

    async def start(self) -> None:
        await self._knows_pool.wait()
        self.spawn(self._serve())
        self.spawn(self._exit_when_drained())

    def roster_changed(self, previous: Roster) -> None:
        super().roster_changed(previous)
        self._knows_pool.set()

    async def _serve(self) -> None:
        await self._uvicorn.serve([self._socket, *(self._socket.dup() for _ in range(ACCEPTS_PER_TURN - 1))])
        self.end()

    async def _exit_when_drained(self) -> None:
        await self.drained.wait()
        self._uvicorn.should_exit = True
