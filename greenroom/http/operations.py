"""Routes for probes and operators."""

import os
import time
from typing import TYPE_CHECKING, Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from greenroom import __version__
from greenroom.config import MAX_RANKS
from greenroom.errors import UnavailableError, checked
from greenroom.http.replies import JsonResponse, parse_fields, read_body

if TYPE_CHECKING:
    from greenroom.http.server import ApiServer


class Scale(msgspec.Struct):
    data_parallel_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]


async def health(http: Request) -> Response:
    server: ApiServer = http.app.state.server
    if server.roster.phase == "starting":
        raise UnavailableError("The server is starting")
    if not server.living("engine"):
        raise UnavailableError("No rank is running")
    return Response()


async def ready(http: Request) -> Response:
    server: ApiServer = http.app.state.server
    server.check_open()
    return await health(http)


async def version(http: Request) -> Response:
    return JsonResponse({"version": __version__})


async def status(http: Request) -> Response:
    server: ApiServer = http.app.state.server
    actors, now = msgspec.to_builtins(server.roster.actors), time.monotonic()
    for actor in actors:
        if view := server.views.get(actor["name"]):
            actor.update(running=view.running, waiting=view.waiting, kv_cache_usage=view.cache_usage)
            actor["report_age_seconds"] = round(now - view.heard_at, 3)
    return JsonResponse({"phase": server.roster.phase, "answered_by": os.getpid(), "actors": actors})


async def scale(http: Request) -> Response:
    server: ApiServer = http.app.state.server
    fields = parse_fields(await read_body(http, server.settings.stalled_client_timeout))
    await server.command(checked(fields, Scale).data_parallel_size)
    return await status(http)


async def restart(http: Request) -> Response:
    await http.app.state.server.command(None)
    return await status(http)
