"""The parts, with the most valuable first, since a time limit drops the last ones."""

from typing import Any, NamedTuple

# Deadlines are there to end a hang, and are generous for a machine with empty caches. A first start for a model's
# shapes and step limits compiles the kernels, checks them, and tunes them for up to a minute.
START = 300
UNTUNED_START = 180  # under --batch-invariant
WORK = 60


class Part(NamedTuple):
    about: str
    function: str  # as module:name, so that the process that runs the parts imports neither torch nor a part
    seconds: float
    arguments: tuple[Any, ...] = ()  # those after the `Check`


MACHINE = Part(about="The device and the versions", function="tools.gpu_check.check:describe_machine", seconds=WORK)
PARTS = {
    "serve": Part(
        about="1B: a chat has transformers' tokens, across a killed worker too; one stream's speed",
        function="tools.gpu_check.serving:serve",
        seconds=START + 2 * WORK,
    ),
    "logits": Part(
        about="1B: logprobs against transformers",
        function="tools.gpu_check.accuracy:logits",
        seconds=START + UNTUNED_START,
    ),
    "speed": Part(
        about="8B: one stream, prefill, and decoding in a crowd",
        function="tools.gpu_check.speed:speed",
        seconds=START + WORK,
        arguments=("8B",),
    ),
    "ceilings": Part(
        about="The card's copy and matrix speeds, and the limits that follow",
        function="tools.gpu_check.baselines:ceilings",
        seconds=WORK,
    ),
    "kernel_times": Part(
        about="8B: each kernel's time in a step",
        function="tools.gpu_check.kernel_times:kernel_times",
        seconds=START + WORK,
        arguments=("8B", "36G"),
    ),
    "graphs": Part(
        about="1B: graphs against eager steps, and alone against a crowd",
        function="tools.gpu_check.accuracy:graphs",
        seconds=2 * UNTUNED_START,
    ),
    "failover": Part(
        about="8B: a worker is killed under load",
        function="tools.gpu_check.serving:failover",
        seconds=UNTUNED_START + 3 * WORK,
    ),
    "mixed": Part(
        about="8B: prompts arrive among decoding streams",
        function="tools.gpu_check.speed:mixed",
        seconds=START + WORK,
    ),
    "long_prefill": Part(
        about="8B: prompts of 32,768 tokens",
        function="tools.gpu_check.speed:long_prefill",
        seconds=START + WORK,
    ),
    "invariant": Part(
        about="8B: the cost of --batch-invariant",
        function="tools.gpu_check.speed:invariant",
        seconds=UNTUNED_START + WORK,
    ),
    "families": Part(
        about="Latent attention, sinks and experts against transformers",
        function="tools.gpu_check.accuracy:families",
        seconds=2 * START,
    ),
    "experts": Part(
        about="A mixture of experts' speed",
        function="tools.gpu_check.speed:speed",
        seconds=START + WORK,
        arguments=("experts",),
    ),
    "latent": Part(
        about="Latent attention's speed",
        function="tools.gpu_check.speed:speed",
        seconds=START + WORK,
        arguments=("latent",),
    ),
    "kernels": Part(
        about="The Triton kernels' tests",
        function="tools.gpu_check.kernel_tests:kernel_tests",
        seconds=8 * WORK,
    ),
    "features": Part(
        about="1B: drafts, an adapter and the host's KV store",
        function="tools.gpu_check.serving:features",
        seconds=2 * UNTUNED_START + WORK,
    ),
    "quantized": Part(
        about="8B: one stream in fp8, int8 and int4",
        function="tools.gpu_check.speed:quantized",
        seconds=2 * START,
    ),
    "experts_times": Part(
        about="Each kernel's time with experts",
        function="tools.gpu_check.kernel_times:kernel_times",
        seconds=START + WORK,
        arguments=("experts", "20G"),
    ),
    "latent_times": Part(
        about="Each kernel's time with latent attention",
        function="tools.gpu_check.kernel_times:kernel_times",
        seconds=START + WORK,
        arguments=("latent", "20G"),
    ),
    "transformers": Part(
        about="transformers' own speed",
        function="tools.gpu_check.baselines:transformers",
        seconds=3 * WORK,
    ),
    "split": Part(
        about="1B: tensor and pipeline parallelism, on two GPUs",
        function="tools.gpu_check.serving:split",
        seconds=2 * START,
    ),
}
