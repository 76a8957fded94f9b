"""Fixtures import what they need themselves, since the process that only hands out tests reads this file too."""

import gc

import pytest

from tools.live_server import LiveServer

# The order in which the processes take files. The first of these fills the kernel cache while the next need none of
# it, or each would compile the same kernels. The long ones follow, so that no process is left working alone.
EARLY = [
    "runner/test_speculation", "kernels/test_triton_compile", "stores/test_host", "kernels/test_triton.py",
    "models/test_families", "actors/", "stores/", "tools/", "runner/", "http/", "cli/", "kernels/", "models/",
]  # fmt: skip


def pytest_collection():
    gc.disable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*(item.nodeid.startswith(f"tests/{name}") for name in EARLY), True].index(True))


def pytest_collection_finish():
    gc.freeze()  # the imported libraries' million objects
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.models_for_tests import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=32768)


@pytest.fixture(scope="session")
def smol_server():
    """A real model on two ranks and two API servers. Tests that use it must leave it as they found it."""
    from tests.models_for_tests import SMOL

    flags = "-dp", "2", "-asc", "2", "--max-model-len", "2048", "--kv-cache-memory-bytes", "256M"
    with LiveServer(SMOL, *flags) as server:
        yield server
        assert not any(actor["restarts"] for actor in server.actors().values())
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def client(smol_server):
    import openai

    return openai.OpenAI(base_url=f"{smol_server.url}/v1", api_key="unused", max_retries=0)
