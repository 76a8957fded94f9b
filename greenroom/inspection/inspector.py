"""A short-lived actor that fetches and checks the model, and sizes the cache, before anything is loaded.

It is a process of its own so that the supervisor never imports torch or touches a device.
"""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from transformers import PreTrainedConfig

from greenroom.actors.base import Actor
from greenroom.actors.gpus import find_gpus
from greenroom.config import EngineConfig, Speculation
from greenroom.errors import ConfigError, RequestError
from greenroom.frontend.adapters import AdapterShelf
from greenroom.frontend.chats import Chat, ChatMessage
from greenroom.frontend.template import ChatTemplate
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.frontend.vectors import prompt_tokens
from greenroom.inspection.capacity import fit_cache
from greenroom.inspection.generation_config import end_ids, sampling_defaults
from greenroom.inspection.identity import identify
from greenroom.kernels.choice import choose_kernels
from greenroom.logs import log
from greenroom.messages import CacheGroup, Fetched, ModelInfo, Pooling
from greenroom.models.builder import Builder
from greenroom.models.decoder import Decoder
from greenroom.models.families import FAMILIES
from greenroom.models.folder import ModelFolder, copy_settings
from greenroom.models.loading import architecture_of, declare_model, open_checkpoint, read_config
from greenroom.models.model import Model
from greenroom.models.pooling import generates_text, pooling_of, usual_length
from greenroom.models.quantization.planner import Planner
from greenroom.models.sentence_files import read_pipeline
from greenroom.models.settings import check_nothing_lost, every_setting_read, length_limits, unknown_keys
from greenroom.models.team import Team
from greenroom.stores import mooncake

DTYPE_NAMES = {"half": "float16", "float": "float32"}
USUAL_MOST_POSITIONS = 1 << 20  # each slot has room for a whole sequence's tokens


class Inspector(Actor):
    async def start(self) -> None:
        def on_fetched() -> None:
            self.loop.call_soon_threadsafe(self.supervisor.send, Fetched())

        torch.set_num_threads(1)  # dry runs are many small operations, which a busy host stalls if they are shared
        self.supervisor.send(await asyncio.to_thread(inspect_model, self.config, self.context.directory, on_fetched))


def inspect_model(
    config: EngineConfig, directory: str = "", on_fetched: Callable[[], None] = lambda: None
) -> ModelInfo:
    """`on_fetched` is called after the downloads, and before any kernel runs.

    Adapters, and copies of the files that actors read as they start, are kept in `directory`.
    """
    if config.kv_transfer_config:
        mooncake.read_settings(config.kv_transfer_config)
        mooncake.import_libraries()
    info, build = _describe(config, directory)
    info.chat_template = _copy_template(config.chat_template, directory)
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
            info.draft, draft_build = _describe_draft(config, info, directory)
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


def _describe_draft(config: EngineConfig, target: ModelInfo, directory: str) -> tuple[ModelInfo, Builder]:
    if config.pipeline_parallel_size > 1 or config.ranks_in_step > 1:
        raise ConfigError("A draft model works with neither a pipeline nor ranks that share experts; ngram does")
    own = msgspec.structs.replace(config.of_draft, tokenizer=target.tokenizer_folder, generation_config="vllm")
    draft, build = _describe(own, directory)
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


def _copy_template(template: str | None, directory: str) -> str | None:
    if not (template and directory and os.path.isfile(template)):
        return template
    return shutil.copy(template, tempfile.mkdtemp(prefix="template-", dir=directory))


def _describe(config: EngineConfig, directory: str) -> tuple[ModelInfo, Builder]:
    """It checks the copies that the actors will read, but an error names the user's own file."""
    source = ModelFolder(config.model, config.revision)
    source.check_is_model()
    tokenizer_path = ModelFolder(config.tokenizer, None).path if config.tokenizer else source.path
    copies = {path: copy_settings(path, directory) if directory else path for path in {source.path, tokenizer_path}}
    try:
        return _describe_copy(config, source, copies[source.path], copies[tokenizer_path])
    except ConfigError as error:
        message = str(error)
        for path, copy in copies.items():
            message = message.replace(str(copy), str(path))
        raise ConfigError(message) from error.__cause__


def _describe_copy(
    config: EngineConfig, source: ModelFolder, folder: Path, tokenizer_folder: Path
) -> tuple[ModelInfo, Builder]:
    gpus = find_gpus(config)
    settings = read_config(folder)
    planner = Planner(config, folder, settings)
    tokenizer = Tokenizer(str(tokenizer_folder))
    template = _checked_template(config, tokenizer, tokenizer_folder)
    architecture = architecture_of(settings)
    check_nothing_lost(folder, settings)
    pooling, usual = None, None
    if not generates_text(config, source.root, settings, architecture.causal):
        pipeline = read_pipeline(source.root)
        pooling, usual = pooling_of(config, pipeline, settings, architecture.causal), usual_length(pipeline, folder)
        pooling.skipped_tokens = 0 if pipeline.include_prompt else prompt_tokens(pooling, tokenizer)
    elif template.warning:
        log.warning("%s", template.warning)
    defaults = {} if pooling else sampling_defaults(config, folder)
    max_len = _requested_length(config, _most_positions(config, settings), usual, pooling)
    weight_files = [] if config.load_format == "dummy" else source.fetch_weights()
    checkpoint = open_checkpoint(weight_files, settings) if weight_files else None
    if checkpoint:
        planner.open(checkpoint)
    dtype = DTYPE_NAMES.get(config.dtype, config.dtype)
    if dtype == "auto":
        declared = settings.dtype and str(settings.dtype).removeprefix("torch.")
        dtype = (checkpoint and checkpoint.dtype(declared)) or declared or "bfloat16"
    kernels = choose_kernels(config, dtype, "meta" if gpus else "cpu")
    build = Builder(config, kernels, Team(config, kernels, None), planner, dtype, 1, pooling)
    built_in = settings.model_type in FAMILIES
    with every_setting_read(settings) as read:
        model = declare_model(build, settings, checkpoint)
    if unknown := unknown_keys(folder, settings, read):
        log.warning("%s: Greenroom and transformers ignore config.json's %s", config.model, ", ".join(unknown))
    _check_adapters(config, build, model)
    if config.workers_per_rank > 1 and not architecture.divisible:
        raise ConfigError(f"A {settings.model_type} model cannot be split among workers; use --data-parallel-size")
    if config.enable_expert_parallel and not build.has_experts:
        raise ConfigError("--enable-expert-parallel needs a mixture of experts of a family that Greenroom has built in")
    eos = getattr(settings, "eos_token_id", None), tokenizer.pretrained.eos_token_id
    capped = "max_new_tokens" in (config.override_generation_config or {})
    info = ModelInfo(
        folder=str(folder),
        tokenizer_folder=str(tokenizer_folder),
        dtype=dtype,
        vocab_size=settings.vocab_size,
        max_len=max_len,
        longest_token=max(map(len, tokenizer.backend.get_vocab())),
        eos_ids=end_ids(folder, *eos, settings.vocab_size),
        sampling_defaults=defaults,
        max_output=defaults.get("max_tokens", max_len) if capped else max_len,
        cache_groups=[],
        max_ranks=0,
        gpus=gpus,
        pooling=pooling,
        tied_head=bool(getattr(settings, "tie_word_embeddings", False)),
        built_in=built_in,
        weight_files=weight_files,
        adaptable=build.adapters.shapes,
    )
    if not built_in:
        log.info("%s is not built in, so transformers' code runs it, on Greenroom's paged cache", settings.model_type)
    return info, build


def _checked_template(config: EngineConfig, tokenizer: Tokenizer, folder: Path) -> ChatTemplate:
    template = ChatTemplate(config, tokenizer)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ConfigError(f"{folder} has no tokenizer files; --tokenizer can name another place")
    if config.chat_template:
        try:
            template.render(Chat([ChatMessage("user", "Hello")]))
        except RequestError as error:
            raise ConfigError(f"--chat-template does not work: {error.__cause__ or error}") from None
    return template


def _most_positions(config: EngineConfig, settings: PreTrainedConfig) -> int:
    most = architecture_of(settings).most_positions(settings)
    for key, limit in length_limits(settings).items():
        if limit >= most:
            continue
        most, reason = limit, f"longer requests would need config.json's {key}, which is not implemented"
        if (config.max_model_len or 0) > limit:
            raise ConfigError(f"--max-model-len can be {limit} at most: {reason}")
        if config.max_model_len in (None, -1):
            log.warning("Requests are limited to %d tokens: %s", limit, reason)
    return most


def _requested_length(config: EngineConfig, most: int, usual: int | None, pooling: Pooling | None) -> int:
    if (config.max_model_len or 0) > most:
        raise ConfigError(f"--max-model-len {config.max_model_len} is more than the model's {most} positions")
    if pooling:
        most = min(most, usual or most)
        step = config.max_num_batched_tokens
        if not pooling.cached and step < most and config.max_model_len in (None, -1):
            log.warning("Texts are limited to %d tokens, not %d: each must fit in --max-num-batched-tokens", step, most)
            most = step
    return min(most, USUAL_MOST_POSITIONS) if config.max_model_len in (None, -1) else config.max_model_len or most
