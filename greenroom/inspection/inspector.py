"""A short-lived actor that fetches and checks the model, and sizes the cache, before anything is loaded.

It is a process of its own so that the supervisor never imports torch or touches a device.
"""

import asyncio
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec
import torch

from greenroom.actors.base import Actor
from greenroom.actors.gpus import find_gpus
from greenroom.config import EngineConfig, Speculation
from greenroom.errors import ConfigError, RequestError, checked
from greenroom.frontend.adapters import AdapterShelf
from greenroom.frontend.chats import Chat, ChatMessage
from greenroom.frontend.template import ChatTemplate
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.inspection.capacity import fit_cache
from greenroom.inspection.identity import identify
from greenroom.kernels.choice import choose_kernels
from greenroom.logs import log
from greenroom.messages import CacheGroup, Fetched, ModelInfo, Pooling
from greenroom.models.builder import Builder
from greenroom.models.checkpoint import Checkpoint, file_stamps, weight_files
from greenroom.models.decoder import Decoder
from greenroom.models.families import FAMILIES
from greenroom.models.hub import SETTINGS_FILES, fetch, read_json
from greenroom.models.loading import architecture_of, declare_model, read_config
from greenroom.models.model import Model
from greenroom.models.pooling import read_pooling, usual_length
from greenroom.models.quantization.planner import Planner
from greenroom.models.settings import every_setting_read
from greenroom.models.team import Team
from greenroom.sampling import SamplingParams
from greenroom.stores import mooncake

DTYPE_NAMES = {"half": "float16", "float": "float32"}
USUAL_MOST_POSITIONS = 1 << 20  # each slot has room for a whole sequence's tokens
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
        def on_fetched() -> None:
            self.loop.call_soon_threadsafe(self.supervisor.send, Fetched())

        torch.set_num_threads(1)  # dry runs are many small operations, which a busy host stalls if they are shared
        self.supervisor.send(await asyncio.to_thread(inspect_model, self.config, self.context.directory, on_fetched))


def inspect_model(
    config: EngineConfig, directory: str = "", on_fetched: Callable[[], None] = lambda: None
) -> ModelInfo:
    """Adapters are kept in `directory`. `on_fetched` is called after the downloads, and before any kernel runs."""
    if config.kv_transfer_config:
        mooncake.read_settings(config.kv_transfer_config)
        mooncake.import_libraries()
    info, build = _describe(config)
    info.adapter_folder = tempfile.mkdtemp(prefix="adapters-", dir=directory) if directory else ""
    AdapterShelf(config, info).load_modules()
    if config.spans_nodes or config.kv_transfer_config:
        info.identity = identify(config, info)
    builds, wish = [build], config.speculative_config
    if wish is None:
        # Ranks in step cannot wait for one another's drafts.
        exact = build.kernels.batch_invariant and info.built_in and config.ranks_in_step == 1
        info.speculation = Speculation() if exact and not info.pooling else None
    elif wish.method != "none":
        if info.pooling:
            raise ConfigError("--speculative-config is for models that generate text")
        info.speculation = wish
        if wish.method == "draft_model":
            info.draft, draft_build = _describe_draft(config, info)
            builds.append(draft_build)
            if config.kv_transfer_config:  # its layers are in the same blocks
                info.draft.identity = identify(
                    config.of_draft, msgspec.structs.replace(info.draft, adapter_folder=info.adapter_folder)
                )
    if not config.local_ranks:  # a head's front ends need to know only that there is a cache
        info.cache_groups = [CacheGroup(window, 1) for window in build.windows]
        return info
    on_fetched()
    fit_cache(config, info, builds)
    if not (config.enable_chunked_prefill and info.cache_groups) and config.max_num_batched_tokens < info.max_len:
        raise ConfigError(
            f"Without chunked prefill, --max-num-batched-tokens must be at least the model length, {info.max_len}"
        )
    return info


def _describe_draft(config: EngineConfig, target: ModelInfo) -> tuple[ModelInfo, Builder]:
    if config.pipeline_parallel_size > 1 or config.ranks_in_step > 1:
        raise ConfigError("A draft model works with neither a pipeline nor ranks that share experts; ngram does")
    draft, build = _describe(msgspec.structs.replace(config.of_draft, tokenizer=target.tokenizer_folder))
    if draft.pooling or draft.vocab_size != target.vocab_size:
        raise ConfigError(f"The draft model must generate text from the same {target.vocab_size} tokens as the model")
    if draft.max_len < target.max_len:
        raise ConfigError(f"The draft model has only {draft.max_len} positions; set --max-model-len to that or less")
    return draft, build


def _check_adapters(config: EngineConfig, build: Builder, model: Model) -> None:
    if config.adapter_slots and (build.pooling or not isinstance(model, Decoder)):
        raise ConfigError("LoRA adapters need a model that generates text, of a family that Greenroom has built in")
    for target in config.lora_target_modules or ():
        if not any(module.endswith(f".{target}") for module in build.adapters.shapes):
            problem = (
                f"has {target}, which is no module that an adapter can change"
                if config.adapter_slots
                else "needs --enable-lora"
            )
            raise ConfigError(f"--lora-target-modules {problem}")


def _describe(config: EngineConfig) -> tuple[ModelInfo, Builder]:
    gpus = find_gpus(config)
    folder = fetch(config.model, config.revision, SETTINGS_FILES)
    settings = read_config(folder)
    planner = Planner(config, folder, settings)
    tokenizer_folder = fetch(config.tokenizer, None, SETTINGS_FILES) if config.tokenizer else folder
    tokenizer = _check_tokenizer(config, tokenizer_folder)
    defaults = _sampling_defaults(config, folder)
    architecture = architecture_of(settings)
    pooling = read_pooling(config, folder, settings, architecture.causal)
    max_len = _requested_length(config, architecture.most_positions(settings), folder, pooling)
    checkpoint = None
    if config.load_format != "dummy":
        folder = fetch(config.model, config.revision, [*SETTINGS_FILES, *weight_files(folder)])
        checkpoint = Checkpoint(folder)
        planner.open(checkpoint)
    dtype = DTYPE_NAMES.get(config.dtype, config.dtype)
    if dtype == "auto":
        dtype = (checkpoint and checkpoint.dtype) or str(settings.dtype or "bfloat16").removeprefix("torch.")
    kernels = choose_kernels(config, dtype, "meta" if gpus else "cpu")
    build = Builder(config, kernels, Team(config, kernels, None), planner, dtype, 1, pooling)
    built_in = settings.model_type in FAMILIES
    with every_setting_read(settings) if built_in else nullcontext():
        model = declare_model(build, settings, checkpoint)
    _check_adapters(config, build, model)
    if config.workers_per_rank > 1 and not architecture.divisible:
        raise ConfigError(f"A {settings.model_type} model cannot be split among workers; use --data-parallel-size")
    if config.enable_expert_parallel and not build.has_experts:
        raise ConfigError("--enable-expert-parallel needs a mixture of experts of a family that Greenroom has built in")
    eos = [
        _generation_config(folder).get("eos_token_id", getattr(settings, "eos_token_id", None)),
        tokenizer.pretrained.eos_token_id,
    ]
    eos_ids = {token for ids in eos for token in (ids if isinstance(ids, list) else [ids])}
    capped = "max_new_tokens" in (config.override_generation_config or {})
    info = ModelInfo(
        folder=str(folder),
        tokenizer_folder=str(tokenizer_folder),
        dtype=dtype,
        vocab_size=settings.vocab_size,
        max_len=max_len,
        longest_token=max(map(len, tokenizer.backend.get_vocab())),
        eos_ids=sorted(token for token in eos_ids if isinstance(token, int) and 0 <= token < settings.vocab_size),
        sampling_defaults=defaults,
        max_output=defaults.get("max_tokens", max_len) if capped else max_len,
        cache_groups=[],
        max_ranks=0,
        gpus=gpus,
        pooling=pooling,
        tied_head=bool(getattr(settings, "tie_word_embeddings", False)),
        built_in=built_in,
        files=file_stamps(folder) if checkpoint and config.has_store else [],
        adaptable=build.adapters.shapes,
    )
    if not built_in:
        log.info("%s is not built in, so transformers' code runs it, on Greenroom's paged cache", settings.model_type)
    return info, build


def _check_tokenizer(config: EngineConfig, folder: Path) -> Tokenizer:
    tokenizer = Tokenizer(str(folder))
    template = ChatTemplate(config, tokenizer)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ConfigError(f"{folder} has no tokenizer files; --tokenizer can name another place")
    if config.chat_template:
        try:
            template.render(Chat([ChatMessage("user", "Hello")]))
        except RequestError as error:
            raise ConfigError(f"--chat-template does not work: {error.__cause__ or error}") from None
    return tokenizer


def _requested_length(config: EngineConfig, most: int, folder: Path, pooling: Pooling | None) -> int:
    if (config.max_model_len or 0) > most:
        raise ConfigError(f"--max-model-len {config.max_model_len} is more than the model's {most} positions")
    if pooling:
        most = min(
            most, usual_length(folder) or most, most if pooling.kind == "last" else config.max_num_batched_tokens
        )
    return min(most, USUAL_MOST_POSITIONS) if config.max_model_len in (None, -1) else config.max_model_len or most


def _generation_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "generation_config.json", dict[str, Any]) or {}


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
