"""GET /metrics: the board, summed over all API servers, in Prometheus's format."""

import asyncio
import math
from collections.abc import Iterator
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from starlette.requests import Request
from starlette.responses import Response

from greenroom.actors.board import METRICS
from greenroom.http.server import ApiServer
from greenroom.messages import ActorStatus

KINDS = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily, "histogram": HistogramMetricFamily}
ACTOR = "role", "rank"


class BoardCollector(Collector):
    def __init__(self, server: ApiServer) -> None:
        self._server = server

    def collect(self) -> Iterator[Family]:
        server, families = self._server, dict[str, Any]()
        totals = server.board.metrics[:, : server.roster.most_ranks].sum(axis=0)
        for metric in METRICS:
            names = "model_name", "engine", *metric.labels
            family = families.setdefault(metric.name, KINDS[metric.kind](metric.name, metric.help, labels=names))
            bounds = [floatToGoString(bound) for bound in (*metric.bounds, math.inf)]
            for rank, cells in enumerate(totals):
                labels = server.settings.model_names[0], str(rank), *metric.labels.values()
                if metric.bounds:
                    buckets = zip(bounds, cells[metric.cell + 1 : metric.end].cumsum().tolist(), strict=True)
                    family.add_metric(labels, list(buckets), cells[metric.cell])
                else:
                    family.add_metric(labels, cells[metric.cell])
        yield from families.values()

        settings = {
            "block_size": server.config.block_size,
            "num_gpu_blocks": max((group.blocks - 1 for group in server.model.cache_groups), default=0),
            "enable_prefix_caching": server.config.enable_prefix_caching,
        }
        cache = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's settings", labels=["engine", *settings])
        restarts = CounterMetricFamily("greenroom:restarts", "Times that an actor was started again", labels=ACTOR)
        for actor in filter(_is_counted, server.roster.actors):
            restarts.add_metric([actor.role, str(actor.rank)], actor.restarts)
            if actor.role == "engine":
                cache.add_metric([str(actor.rank), *map(str, settings.values())], 1)
        yield from (cache, restarts)


def _is_counted(actor: ActorStatus) -> bool:
    """A rank restarts as a whole, and other nodes' API servers are theirs to count."""
    return not actor.place and (not actor.node or actor.role in ("engine", "worker"))


async def metrics(http: Request) -> Response:
    # With many ranks this takes long enough to hold up streams.
    text = await asyncio.to_thread(prometheus_client.generate_latest, BoardCollector(http.app.state.server))
    return Response(text, media_type="text/plain; version=0.0.4")
