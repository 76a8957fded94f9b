"""GET /metrics: the board, summed over all API servers, in Prometheus's format."""

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING

import prometheus_client
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from starlette.requests import Request
from starlette.responses import Response

from greenroom.actors.board import METRICS
from greenroom.messages import ActorStatus

if TYPE_CHECKING:
    from greenroom.http.server import ApiServer


class BoardCollector(Collector):
    def __init__(self, server: "ApiServer") -> None:
        self._server = server

    def collect(self) -> Iterator[Family]:
        server, families = self._server, dict[str, Family]()
        totals = server.board.metrics[:, : server.roster.most_ranks].sum(axis=0)
        for metric in METRICS:
            name = metric.name.removesuffix("_total") if metric.kind == "counter" else metric.name
            family = families.setdefault(name, Family(name, metric.help, metric.kind))
            for rank, cells in enumerate(totals):
                labels = {"model_name": server.settings.model_names[0], "engine": str(rank), **metric.labels}
                if not metric.bounds:
                    family.add_sample(metric.name, labels, cells[metric.cell])
                    continue
                counts = cells[metric.cell + 1 : metric.end].cumsum()
                for bound, count in zip([*metric.bounds, float("inf")], counts, strict=True):
                    family.add_sample(f"{name}_bucket", labels | {"le": floatToGoString(bound)}, count)
                family.add_sample(f"{name}_count", labels, counts[-1])
                family.add_sample(f"{name}_sum", labels, cells[metric.cell])
        yield from families.values()

        cache = Family("vllm:cache_config_info", "The KV cache's settings", "gauge")
        settings = {
            "block_size": str(server.config.block_size),
            "num_gpu_blocks": str(max((group.blocks - 1 for group in server.model.cache_groups), default=0)),
            "enable_prefix_caching": str(server.config.enable_prefix_caching),
        }
        restarts = Family("greenroom:restarts", "Times that an actor was started again", "counter")
        for actor in (actor for actor in server.roster.actors if _is_counted(actor)):
            restarts.add_sample(f"{restarts.name}_total", {"role": actor.role, "rank": str(actor.rank)}, actor.restarts)
            if actor.role == "engine":
                cache.add_sample(cache.name, settings | {"engine": str(actor.rank)}, 1)
        yield from (cache, restarts)


def _is_counted(actor: ActorStatus) -> bool:
    """A rank restarts as a whole, and other nodes' API servers are theirs to count."""
    return not actor.place and (not actor.node or actor.role in ("engine", "worker"))


async def metrics(http: Request) -> Response:
    # With many ranks this takes long enough to hold up streams.
    text = await asyncio.to_thread(prometheus_client.generate_latest, BoardCollector(http.app.state.server))
    return Response(text, media_type="text/plain; version=0.0.4")
