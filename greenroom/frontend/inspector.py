"""A short-lived actor that fetches and checks the model, and sizes the cache, before anything is loaded.

It is a process of its own so that the supervisor never imports torch or touches a device.
"""

import asyncio
from pathlib import Path
from typing import Any

import msgspec
import torch
from transformers import PreTrainedConfig

from greenroom.actors.base import Actor
from greenroom.actors.machine import available_memory, read_topology
from greenroom.actors.placement import plan_placement
from greenroom.config import MAX_RANKS, EngineConfig
from greenroom.engine.sizing import size_groups
from greenroom.errors import ConfigError, RequestError, checked
from greenroom.frontend.tokenizer import Chat, ChatMessage, Tokenizer
from greenroom.kernels.choice import choose_kernels
from greenroom.logs import log
from greenroom.messages import ModelInfo
from greenroom.models.builder import Builder
from greenroom.models.checkpoint import Checkpoint, weight_files
from greenroom.models.hub import SETTINGS_FILES, fetch
from greenroom.models.loading import declare_model, read_config
from greenroom.sampling import SamplingParams

GIB = 1 << 30
RANK_BYTES, OTHER_BYTES = GIB // 4, GIB // 4  # what a rank's processes, and all the others, take as they run
CACHE_SHARE = 0.5
DTYPE_NAMES = {"half": "float16", "float": "float32"}
SAMPLING_KEYS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


class Inspector(Actor):
    async def start(self) -> None:
        self.supervisor.send(await asyncio.to_thread(inspect_model, self.config))


def inspect_model(config: EngineConfig) -> ModelInfo:
    folder = fetch(config.model, config.revision, SETTINGS_FILES)
    settings = read_config(folder)
    tokenizer_folder = fetch(config.tokenizer, None, SETTINGS_FILES) if config.tokenizer else folder
    tokenizer = _check_tokenizer(config, tokenizer_folder)
    defaults = _sampling_defaults(config, folder)
    max_len = _requested_length(config, settings)
    checkpoint = None
    if config.load_format != "dummy":
        folder = fetch(config.model, config.revision, [*SETTINGS_FILES, *weight_files(folder)])
        checkpoint = Checkpoint(folder)
    dtype = DTYPE_NAMES.get(config.dtype, config.dtype)
    if dtype == "auto":
        dtype = (checkpoint and checkpoint.dtype) or str(settings.dtype or "bfloat16").removeprefix("torch.")
    build = Builder(choose_kernels(config, 1), getattr(torch, dtype), max_len=1)
    declare_model(build, settings, checkpoint)

    room = _room_for_ranks(config, build.weight_bytes)
    memory = _cache_memory(config, room)
    most_tokens = 1 << 26 if config.kv_cache_memory_bytes else max(128, config.max_num_seqs) * max_len
    block_bytes = build.block_bytes(config.block_size)
    groups, tokens = size_groups(config, build.windows, block_bytes, memory, most_tokens)
    if tokens < max_len:
        if tokens == 0 or (config.max_model_len or 0) > 0:
            raise ConfigError(
                f"A rank's KV cache of {memory / GIB:.3g} GiB holds {tokens} tokens, but a request may have {max_len}. "
                "Lower --max-model-len, or raise --kv-cache-memory-bytes"
            )
        log.warning("Requests are limited to %d tokens, not %d, because the KV cache holds no more", tokens, max_len)
        max_len = tokens
    if not config.enable_chunked_prefill and config.max_num_batched_tokens < max_len:
        raise ConfigError(
            f"Without chunked prefill, --max-num-batched-tokens must be at least the model length, {max_len}"
        )
    cache_bytes = sum(group.blocks * size for group, size in zip(groups, block_bytes, strict=True))
    log.info(
        "%s: %.2f GiB of %s weights; per rank, a KV cache of %.2f GiB for %d tokens",
        config.model, build.weight_bytes / GIB, dtype, cache_bytes / GIB, tokens,
    )  # fmt: skip
    eos = [_generation_config(folder).get("eos_token_id", settings.eos_token_id), tokenizer.pretrained.eos_token_id]
    eos_ids = {token for ids in eos for token in (ids if isinstance(ids, list) else [ids])}
    capped = "max_new_tokens" in (config.override_generation_config or {})
    return ModelInfo(
        folder=str(folder),
        tokenizer_folder=str(tokenizer_folder),
        dtype=dtype,
        vocab_size=settings.vocab_size,
        max_len=max_len,
        longest_token=max(map(len, tokenizer.backend.get_vocab())),
        eos_ids=sorted(token for token in eos_ids if isinstance(token, int) and 0 <= token < settings.vocab_size),
        sampling_defaults=defaults,
        max_output=defaults.get("max_tokens", max_len) if capped else max_len,
        cache_groups=groups,
        max_ranks=min(MAX_RANKS, max(config.data_parallel_size, room // (RANK_BYTES + cache_bytes))),
    )


def _check_tokenizer(config: EngineConfig, folder: Path) -> Tokenizer:
    tokenizer = Tokenizer(str(folder), config.chat_template)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ConfigError(f"{folder} has no tokenizer files; --tokenizer can name another place")
    if config.chat_template:
        try:
            tokenizer.render(Chat([ChatMessage("user", "Hello")]))
        except RequestError as error:
            raise ConfigError(f"--chat-template does not work: {error.__cause__ or error}") from None
    return tokenizer


def _requested_length(config: EngineConfig, settings: PreTrainedConfig) -> int:
    most, rope = settings.max_position_embeddings, settings.rope_parameters
    if rope["rope_type"] == "yarn":
        most = max(most, int(rope.get("original_max_position_embeddings", most) * (rope.get("factor") or 1)))
    if (config.max_model_len or 0) > most:
        raise ConfigError(f"--max-model-len {config.max_model_len} is more than the model's {most} positions")
    return most if config.max_model_len in (None, -1) else config.max_model_len


def _generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any]) if path.exists() else {}
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"{path} is not valid: {error}") from None


def _sampling_defaults(config: EngineConfig, folder: Path) -> dict[str, Any]:
    if config.generation_config not in ("auto", "vllm"):
        folder = fetch(config.generation_config, None, ["generation_config.json"])
        if not (folder / "generation_config.json").exists():
            raise ConfigError(f"--generation-config: {folder} has no generation_config.json")
    names = {key: key for key in SAMPLING_KEYS} | {"max_new_tokens": "max_tokens"}
    overrides = config.override_generation_config or {}
    if unknown := overrides.keys() - names.keys():
        raise ConfigError(f"--override-generation-config cannot set {', '.join(sorted(unknown))}")
    given = ({} if config.generation_config == "vllm" else _generation_config(folder)) | overrides
    defaults = {names[key]: value for key, value in given.items() if key in names and value is not None}
    try:
        checked(defaults, SamplingParams)
    except RequestError as error:
        raise ConfigError(f"The generation config is not valid. {error}") from None
    return defaults


def _room_for_ranks(config: EngineConfig, weight_bytes: int) -> int:
    """The memory that is left beside the weights, which have one copy on each NUMA node in use."""
    topology = read_topology()
    nodes = len({placement.node for placement in plan_placement(topology, config.data_parallel_size)})
    available = available_memory() * (nodes if config.numa_bind else len(topology.nodes)) // len(topology.nodes)
    if available < nodes * weight_bytes:
        raise ConfigError(
            f"The weights need {nodes * weight_bytes / GIB:.2f} GiB, and {available / GIB:.2f} GiB is available"
        )
    return available - nodes * weight_bytes - OTHER_BYTES


def _cache_memory(config: EngineConfig, room: int) -> int:
    most = max(0, room // config.data_parallel_size - RANK_BYTES)
    if not most or (config.kv_cache_memory_bytes or 0) > most:
        raise ConfigError(
            f"The memory leaves each of {config.data_parallel_size} ranks {most / GIB:.2f} GiB for its KV cache. "
            "Lower --kv-cache-memory-bytes or --data-parallel-size"
        )
    return config.kv_cache_memory_bytes or int(most * CACHE_SHARE)
