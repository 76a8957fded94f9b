"""`greenroom serve`."""

import shlex
import sys

import msgspec

from greenroom.actors.supervisor import Supervisor
from greenroom.cli.doors import open_doors
from greenroom.cli.pool import run_pool
from greenroom.config import ServerConfig
from greenroom.errors import GreenroomError
from greenroom.logs import log
from greenroom.messages import ModelInfo


def serve(config: ServerConfig) -> None:
    def announce(model: ModelInfo) -> None:
        if not doors:
            log.info("Serving %s for %s:%d", config.model, config.data_parallel_address, config.data_parallel_rpc_port)
            return
        page = "" if config.uds else f"watch it at {urls[0]}/ui, and "
        log.info(
            "Serving %s at %s (%stry this)\n\n  %s\n",
            config.model_names[0],
            " ".join(urls),
            page,
            _first_request(config, model, urls[0]),
        )

    async def run(supervisor: Supervisor, directory: str) -> None:
        await supervisor.run(announce)

    def report(error: GreenroomError) -> None:
        print(f"greenroom: error: {error}", file=sys.stderr, flush=True)

    doors, urls = open_doors(config)
    run_pool(config, doors, run, report)


def _first_request(config: ServerConfig, model: ModelInfo, url: str) -> str:
    path, body = "/v1/completions", dict[str, object](prompt="Three rivers in Europe are", max_tokens=16)
    if model.pooling:
        path, body = "/classify" if model.pooling.labels else "/v1/embeddings", {"input": "Three rivers"}
    place = ["--unix-socket", config.uds, f"http://localhost{path}"] if config.uds else [url + path]
    words = ["curl", *place, "-H", "Content-Type: application/json", "-d", msgspec.json.encode(body).decode()]
    return shlex.join(words) + (' -H "Authorization: Bearer $GREENROOM_API_KEY"' if config.api_key else "")
