"""The files in docker/ against the flags and routes that they rely on."""

import json
import re
from pathlib import Path

import pytest
import yaml

from greenroom.cli.main import read_command
from greenroom.http.app import make_app
from greenroom.http.gate import OPEN_PATHS

DOCKER = Path(__file__).parents[2] / "docker"
EXIT_SECONDS = 15  # that the supervisor may take after --shutdown-timeout


def documents(name):
    return list(yaml.safe_load_all((DOCKER / name).read_text()))


def config_of(words):
    command, keywords = read_command(words)
    assert command == "serve"
    return keywords["config"]


def assert_reachable(config, port, *paths):
    assert (config.host, config.port, config.headless) == ("0.0.0.0", int(port), False)
    assert set(paths) <= OPEN_PATHS & {route.path for route in make_app(config).routes}


def pods(name):
    """Each replica's spec and config, with the environment that Kubernetes would give it."""
    for spec in (one["spec"] for one in documents(name) if one["kind"] == "StatefulSet"):
        pod, first = spec["template"]["spec"], spec.get("ordinals", {"start": 0})["start"]
        (container,) = pod["containers"]
        for index in range(first, first + spec["replicas"]):
            values = {one["name"]: str(index) if "pod-index" in str(one) else "s" * 32 for one in container["env"]}
            with pytest.MonkeyPatch.context() as patch:
                words = container["args"]
                for variable, value in values.items():
                    patch.setenv(variable, value)
                    words = [word.replace(f"$({variable})", value) for word in words]
                config = config_of(words)
            yield pod, container, config


def test_the_image_serves_on_its_port():
    last = dict(re.findall(r"^([A-Z]+) (.*)", (DOCKER / "Dockerfile").read_text(), re.MULTILINE))
    assert json.loads(last["ENTRYPOINT"])[-1] == "greenroom"
    assert_reachable(config_of(json.loads(last["CMD"])), last["EXPOSE"])
    assert int(last["USER"].partition(":")[0]) > 0  # runAsNonRoot needs a number


def test_compose_probes_scrapes_and_drains():
    service = documents("compose.yaml")[0]["services"]["greenroom"]
    config = config_of([re.sub(r"\$\{\w+:-(.*)\}", r"\1", word) for word in service["command"]])
    assert_reachable(config, *re.search(r":(\d+)(/\w+)", service["healthcheck"]["test"][-1]).groups())
    (job,) = documents("prometheus.yaml")[0]["scrape_configs"]
    assert_reachable(config, job["static_configs"][0]["targets"][0].removeprefix("greenroom:"), job["metrics_path"])
    assert config.allowed_hosts == ["greenroom"]
    assert all("=" not in name for name in service["environment"])  # `KEY=${KEY}` would pass an unset key as blank
    assert int(service["stop_grace_period"].removesuffix("s")) >= config.shutdown_timeout + EXIT_SECONDS


@pytest.mark.parametrize("name", ["kubernetes.yaml", "kubernetes-nodes.yaml"])
def test_pods_are_probed_and_have_time_to_drain(name):
    serving = [(pod, container, config) for pod, container, config in pods(name) if not config.headless]
    assert serving
    for pod, container, config in serving:
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        for probe in (container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")):
            assert_reachable(config, ports[probe["port"]], probe["path"])
        pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
        assert pod["terminationGracePeriodSeconds"] >= pause + config.shutdown_timeout + EXIT_SECONDS
        assert config.api_key


def test_the_nodes_make_one_pool():
    configs = [config for _, _, config in pods("kubernetes-nodes.yaml")]
    head = configs[0]
    assert [rank for config in configs for rank in config.local_ranks] == list(range(head.data_parallel_size))
    assert len({(one.model, one.data_parallel_size, one.data_parallel_address) for one in configs}) == 1
    services = {one["metadata"]["name"]: one for one in documents("kubernetes-nodes.yaml") if one["kind"] == "Service"}
    service = services[head.data_parallel_address]["spec"]
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
