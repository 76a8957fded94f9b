"""What a worker reads and holds of a model that is split."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.inspection.inspector import inspect_model
from tests.models_for_tests import SMOL

LOAD = r"""
import json, re, sys
from pathlib import Path
from greenroom.config import EngineConfig
from greenroom.inspection.inspector import inspect_model
from greenroom.kernels.choice import choose_kernels
from greenroom.messages import Seat
from greenroom.models.checkpoint import Checkpoint
from greenroom.models.loading import declare_share
from greenroom.models.team import Team

def memory(name):
    return 1024 * int(re.search(name + r":\s*(\d+)", Path("/proc/self/status").read_text())[1])

class Counted(Checkpoint):
    touched = 0

    def read(self, stored):
        tensor = super().read(stored)
        self.touched += tensor.nbytes
        return tensor

config = EngineConfig(model=sys.argv[1], tensor_parallel_size=2, max_model_len=64, kernels="cpu")
info = inspect_model(config)
kernels, checkpoint = choose_kernels(config, info.dtype), Counted(Path(info.folder))
build, _ = declare_share(config, info, kernels, Team(config, kernels, Seat(0, 0, 1)))
Path("/proc/self/clear_refs").write_text("5")
before = memory("VmRSS")
shard = sum(tensor.nbytes for tensor in dict(build.pack_weights(checkpoint)).values())
whole = Path(info.folder, "model.safetensors").stat().st_size
print(json.dumps([checkpoint.touched / whole, (memory("VmHWM") - before) / shard]))
"""


def test_one_of_two_workers_reads_half_and_holds_little_more_than_it_keeps():
    done = subprocess.run([sys.executable, "-c", LOAD, SMOL], cwd=Path(__file__).parents[2], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    read, peak = json.loads(done.stdout)
    print(read, peak)
    assert 0.5 < read < 0.56  # it has two of the three KV heads
    assert 0.9 < peak < 1.3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 7}, "--tensor-parallel-size 7 is too many for the model's 6 attention heads"),
        ({"pipeline_parallel_size": 3}, "--pipeline-parallel-size 3 is too many for the model's 2 layers"),
        ({"enable_expert_parallel": True}, "needs a mixture of experts"),
        ({"enable_expert_parallel": True, "data_parallel_size": 2, "pipeline_parallel_size": 2}, "rules out"),
        ({"model": "sentence-transformers/all-MiniLM-L6-v2", "tensor_parallel_size": 2}, "cannot be split"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_the_reason(tiny_model, settings, message):
    with pytest.raises(ConfigError, match=message):
        inspect_model(EngineConfig.of({"model": tiny_model} | settings))
