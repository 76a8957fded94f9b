"""A server keeps the model that it started with, whatever becomes of its folder, and holds its weights once."""

import shutil
import signal

import pytest
import torch

from greenroom.actors.units import hold_weight_files
from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.inspection import capacity
from greenroom.inspection.inspector import inspect_model
from greenroom.kernels.reference import ReferenceKernels
from greenroom.models import loading
from greenroom.models.team import Team
from greenroom.shm.segment import new_segment
from tests.models.test_folders import WEIGHTS, write
from tools.live_server import LiveServer


def inspected(folder, **settings):
    config = EngineConfig.of({"model": folder, "kernels": "reference", **settings})
    return config, inspect_model(config, str(folder.parent))


def loaded_embeddings(config, info, shared=None):
    """Without `shared`, a worker loads from the files, as it does on a GPU."""
    kernels = ReferenceKernels()
    models = loading.load_models(config, info, kernels, Team(config, kernels, None), shared)
    return [model.embed(torch.arange(5), torch.arange(5)) for _, model in models]


def test_a_worker_loads_the_weights_of_the_start_after_the_folder_was_replaced(tmp_path):
    expected = write(folder := tmp_path / "model").get_input_embeddings().weight[:5].clone()
    config, info = inspected(folder)
    hold_weight_files(info)
    shutil.rmtree(folder)
    write(folder, hidden_size=96)
    assert torch.equal(*loaded_embeddings(config, info), expected)


def test_a_worker_refuses_weights_that_were_overwritten_in_place(tmp_path):
    write(tmp_path / "model")
    config, info = inspected(tmp_path / "model")
    hold_weight_files(info)
    write(tmp_path / "newer", initializer_range=0.1)
    shutil.copyfile(tmp_path / "newer" / WEIGHTS, tmp_path / "model" / WEIGHTS)
    with pytest.raises(ConfigError, match="have changed since the start"):
        loaded_embeddings(config, info)


def test_a_drafts_weights_are_shared_with_the_models(tmp_path, monkeypatch):
    models = [write(tmp_path / "model"), write(tmp_path / "draft", hidden_size=24)]
    config, info = inspected(tmp_path / "model", speculative_config={"model": str(tmp_path / "draft")})
    loaded_embeddings(config, info, segment := new_segment("weights"))
    monkeypatch.delattr(loading, "open_checkpoint")  # the next worker has only the segment
    for rows, model in zip(loaded_embeddings(config, info, segment), models, strict=True):
        assert torch.equal(rows, model.get_input_embeddings().weight[:5])


def test_each_workers_adapter_slots_are_counted(tmp_path, monkeypatch):
    """The slots take about 0.5 GiB, so they fit once, but not four times."""
    write(tmp_path / "model")
    monkeypatch.setattr(capacity, "available_memory", lambda: 3 << 30)
    settings = {"numa_bind": False, "max_loras": 150, "max_lora_rank": 512}
    inspected(tmp_path / "model", enable_lora=True, **settings)
    inspected(tmp_path / "model", data_parallel_size=4, **settings)
    with pytest.raises(ConfigError, match="--max-loras"):
        inspected(tmp_path / "model", enable_lora=True, data_parallel_size=4, **settings)


def test_restarted_actors_do_not_read_the_folder_or_the_template_again(tmp_path):
    def answer():
        body = {"messages": [{"role": "user", "content": "w1 w2"}], "temperature": 0, "max_tokens": 6, "logprobs": True}
        status, reply = server.call("/v1/chat/completions", body)
        assert status == 200, reply
        return reply["choices"], reply["usage"]["prompt_tokens"]

    write(folder := tmp_path / "model")
    (template := tmp_path / "chat.jinja").write_text("{% for one in messages %}w7 {{ one.content }} {% endfor %}")
    with LiveServer(folder, "--chat-template", str(template), "--kv-cache-memory-bytes", "8M") as server:
        before = answer()
        shutil.rmtree(folder)
        template.write_text("w9")
        for role in ("worker", "api"):
            server.wait_until_back(role, 0, server.signal(role, 0, signal.SIGKILL))
        assert answer() == before
