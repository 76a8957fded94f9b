"""Routes for probes and operators."""

import asyncio
import os
import time
from typing import Annotated, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from greenroom import __version__
from greenroom.config import MAX_RANKS, Text
from greenroom.errors import UnavailableError, checked
from greenroom.http.replies import JsonResponse, parse_fields, read_body
from greenroom.http.server import ApiServer

T = TypeVar("T")


class Scale(msgspec.Struct):
    data_parallel_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]


class Unload(msgspec.Struct):
    lora_name: str


class Load(Unload):
    lora_path: Text
    load_inplace: bool = False


async def health(http: Request) -> Response:
    server: ApiServer = http.app.state.server
    if server.roster.phase == "starting":
        raise UnavailableError("The server is starting")
    if not server.own_engines():
        raise UnavailableError("No rank is running")
    return Response()


async def ready(http: Request) -> Response:
    server: ApiServer = http.app.state.server
    server.check_open()
    return await health(http)


async def all_ready(http: Request) -> Response:
    server: ApiServer = http.app.state.server
    if missing := set(server.own_ranks or ()) - {engine.rank for engine in server.own_engines()}:
        raise UnavailableError(f"Rank {min(missing)} is not running")
    return await ready(http)


async def version(http: Request) -> Response:
    return JsonResponse({"version": __version__})


async def status(http: Request) -> Response:
    server: ApiServer = http.app.state.server
    actors, now = msgspec.to_builtins(server.roster.actors), time.monotonic()
    linked = {engine.rank for engine in server.own_engines()}
    for actor in actors:
        if actor["role"] == "engine" and (not server.own_ranks or actor["rank"] in server.own_ranks):
            actor["reachable"] = actor["rank"] in linked
        if view := server.router.views.get(actor["name"]):
            actor.update(running=view.running, waiting=view.waiting, kv_cache_usage=view.cache_usage)
            actor["report_age_seconds"] = round(now - view.heard_at, 3)
    return JsonResponse(
        {
            "phase": server.roster.phase,
            "answered_by": os.getpid(),
            "time": time.time(),
            "started_at": server.board.created_at,
            "actors": actors,
            "events": msgspec.to_builtins(server.board.events.read()),
        }
    )


async def scale(http: Request) -> Response:
    await http.app.state.server.command((await _read(http, Scale)).data_parallel_size)
    return await status(http)


async def restart(http: Request) -> Response:
    await http.app.state.server.command(None)
    return await status(http)


async def load_adapter(http: Request) -> Response:
    wish = await _read(http, Load)
    await asyncio.to_thread(http.app.state.server.adapters.load, wish.lora_name, wish.lora_path, wish.load_inplace)
    return JsonResponse({"loaded": wish.lora_name})


async def unload_adapter(http: Request) -> Response:
    http.app.state.server.adapters.unload(name := (await _read(http, Unload)).lora_name)
    return JsonResponse({"unloaded": name})


async def _read(http: Request, kind: type[T]) -> T:
    return checked(parse_fields(await read_body(http, http.app.state.server.settings.stalled_client_timeout)), kind)
