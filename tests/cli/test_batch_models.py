"""An output file holds one model's results. Those in batch_version_1/ were written by commit 4e69981."""

import json
import shutil
from pathlib import Path

import pytest

from greenroom.cli.batch import run_batch
from greenroom.cli.batch_model import BatchModel, ModelMark
from greenroom.config import ServerConfig
from greenroom.errors import ConfigError, GreenroomError
from tests.models_for_tests import SMOL

STORED = Path(__file__).with_name("batch_version_1")


@pytest.fixture
def files(tmp_path):
    return [Path(shutil.copy(STORED / name, tmp_path)) for name in ("input.jsonl", "results.jsonl")]


def mark_of(folder):
    return BatchModel.of_config(ServerConfig(model=str(folder))).mark


def test_stored_results_resume_and_keep_their_bytes(smol_server, files):
    source, target = files
    text, chat, _, response, message = target.read_bytes().splitlines()
    target.write_bytes(b"\n".join([message, chat, text, response[:80]]))
    with pytest.raises(GreenroomError, match="1 of 5 lines failed"):
        run_batch(source, target, smol_server.url)
    lines = target.read_bytes().splitlines()
    assert [lines[0], lines[1], lines[4]] == [text, chat, message]
    redone = json.loads(lines[3])
    assert (redone["id"], redone["model"]) == (json.loads(response)["id"], {"name": SMOL})
    target.write_bytes(target.read_bytes().replace(SMOL.encode(), b"org/other"))
    with pytest.raises(ConfigError, match=f"model org/other, and this run has {SMOL}"):
        run_batch(source, target, smol_server.url)


def test_stored_results_are_known_by_the_name_in_their_replies(files):
    source, target = files
    source.write_text("".join(line for line in source.read_text().splitlines(True) if "refused" not in line))
    with pytest.raises(ConfigError, match=f"line 1, is a result of the model {SMOL}, and this run has org/other"):
        run_batch(source, target, None, ServerConfig(model="org/other"))
    assert target.read_bytes() == (STORED / target.name).read_bytes()
    for settings in (
        {"model": SMOL},
        {"model": "./moved", "served_model_name": [SMOL]},
        {"model": "org/base", "lora_modules": [f"{SMOL}=adapter"]},
    ):
        run_batch(source, target, None, ServerConfig(**settings))
        assert len(target.read_bytes().splitlines()) == 4


def test_a_folder_is_known_by_its_weights_wherever_it_is(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(bytes(range(251)) * 10_000)
    first = mark_of(folder)
    assert first.weights == "326db1926d4ea191"  # as results have it stored
    assert first.matches(mark_of(shutil.copytree(folder, tmp_path / "moved")))
    (folder / "model.safetensors").write_bytes(bytes(range(251)) * 9_000 + bytes(251_000))
    assert not first.matches(mark_of(folder))


def test_a_served_name_does_not_hide_another_model_or_revision():
    def made(mark, **settings):
        return BatchModel.of_config(ServerConfig(served_model_name=["m"], **settings)).made(mark, "m")

    mark = ModelMark("org/one", revision="main")
    assert made(mark, model="org/one")
    assert not made(mark, model="org/two")
    assert not made(mark, model="org/one", revision="v2")
