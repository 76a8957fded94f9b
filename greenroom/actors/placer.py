"""Has Ray find a place for each rank. There it runs as a headless node, which joins the head like any other."""

import asyncio
import importlib.util
import ipaddress
import os
from typing import Any

import msgspec

from greenroom.actors.base import Actor
from greenroom.actors.embedded_pool import EmbeddedPool
from greenroom.actors.restarts import RestartPolicy
from greenroom.config import EngineConfig
from greenroom.errors import ConfigError, GreenroomError
from greenroom.logs import log
from greenroom.messages import LastWords

# The beginnings of the variables that say where models and KV blocks come from. Ray's nodes get the head's.
SHARED_VARIABLES = "HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_OFFLINE", "MOONCAKE_CONFIG_PATH"


def run_node(settings: dict[str, Any], head_variables: dict[str, str]) -> tuple[str, str]:
    """Ray's task. Returns why the node ended, and the kind of that.

    The variables are an argument because Ray logs a `runtime_env`, and they may hold a token. The node's own win.
    """
    pool = EmbeddedPool(EngineConfig.of(settings), head_variables | dict(os.environ))
    while not isinstance(words := pool.read(), LastWords):
        pass
    pool.stop()
    return words.reason, words.kind


class Placer(Actor):
    """Ray ends a driver's tasks with it, so no rank outlives the server."""

    async def start(self) -> None:
        task, settings = await asyncio.to_thread(self._connect)
        ranks = [
            self._keep(task, settings | {"data_parallel_start_rank": rank})
            for rank in range(self.config.data_parallel_size)
        ]

        async def keep_all() -> None:
            raise GreenroomError((await asyncio.gather(*ranks))[-1])

        self.spawn(keep_all())

    def _connect(self) -> tuple[Any, dict[str, Any]]:
        if not importlib.util.find_spec("ray"):
            raise ConfigError("--data-parallel-backend ray needs Greenroom's `ray` extra")
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        config, network = self.config, self.context.network
        try:
            ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level="error")
        except ConnectionError as error:
            raise ConfigError(f"There is no Ray cluster; run `ray start`, or set RAY_ADDRESS ({error})") from None
        assert network
        nodes = [node for node in ray.nodes() if node["Alive"]]
        if ipaddress.ip_address(network.host).is_loopback and len({node["NodeManagerAddress"] for node in nodes}) > 1:
            raise ConfigError("Ray's other nodes need this one's address; give it with --data-parallel-address")
        on_gpus = config.kernels in ("auto", "triton") and any("GPU" in node["Resources"] for node in nodes)
        offers = [node["Resources"].get("GPU" if on_gpus else "CPU", 0) for node in nodes]
        if on_gpus and max(offers) < config.workers_per_rank:
            raise ConfigError(
                f"A rank needs {config.workers_per_rank} GPUs on one node, and Ray's have {max(offers):g}"
            )
        cpus = config.num_cpus or (None if on_gpus else _largest_share(offers, config.data_parallel_size))
        settings = {name: getattr(config, name) for name in EngineConfig.__struct_fields__} | {
            "data_parallel_backend": "mp",
            "headless": True,
            "data_parallel_size_local": 1,
            "data_parallel_address": network.host,
            "num_cpus": cpus,
            "numa_bind": config.numa_bind and on_gpus,  # Ray counts CPUs, and does not say which
        }
        options = {
            "num_cpus": cpus or 1,
            "num_gpus": on_gpus * config.workers_per_rank,
            "scheduling_strategy": "SPREAD",
        }
        if os.path.isdir(config.model):  # a task has another working directory
            settings["model"] = os.path.abspath(config.model)
        log.info(
            "Asking Ray for %d ranks, each with %s; `ray status` shows any that wait",
            config.data_parallel_size,
            options,
        )
        # With unlimited retries, Ray itself runs the task elsewhere when its node is lost.
        return ray.remote(run_node).options(max_retries=-1, **options), msgspec.to_builtins(settings)

    async def _keep(self, task: Any, settings: dict[str, Any]) -> str:
        """Returns why the rank was given up."""
        policy, title = RestartPolicy(self.config.max_restarts), f"rank {settings['data_parallel_start_rank']}"
        variables = {name: value for name, value in os.environ.items() if name.startswith(SHARED_VARIABLES)}
        while True:
            started = self.loop.time()
            try:
                reason, kind = await task.remote(settings, variables)
            except Exception as error:  # as from a node without Greenroom, which must not end the other ranks
                reason, kind = str(error).strip().splitlines()[-1], "crash"
            if kind == "config" and self.roster.phase == "starting":
                raise ConfigError(f"{title}: {reason}")
            if (delay := policy.delay_after(self.loop.time() - started, True, frozenset())) is None:
                log.error("%s is left down: %s", title, reason)
                return reason
            log.warning("%s ended (%s); asking Ray for a new place", title, reason)
            await asyncio.sleep(delay)


def _largest_share(cpus: list[float], ranks: int) -> int:
    """The most CPUs that each rank can have, with all of them placed."""
    return max(
        (share for share in range(1, int(max(cpus)) + 1) if sum(own // share for own in cpus) >= ranks), default=1
    )
