import openai
import pytest

from tests.models_for_tests import SMOL, write_tiny_model
from tools.live_server import LiveServer


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=32768)


@pytest.fixture(scope="session")
def smol_server():
    """A real model on two ranks and two API servers. Tests that use it must leave it as they found it."""
    flags = "-dp", "2", "-asc", "2", "--max-model-len", "2048", "--kv-cache-memory-bytes", "256M"
    with LiveServer(SMOL, *flags) as server:
        yield server
        assert not any(actor["restarts"] for actor in server.actors().values())
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def client(smol_server):
    return openai.OpenAI(base_url=f"{smol_server.url}/v1", api_key="unused", max_retries=0)
