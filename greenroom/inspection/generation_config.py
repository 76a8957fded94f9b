"""The defaults for sampling, and the tokens that end a reply, from a model's generation config."""

from pathlib import Path
from typing import Any

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError, RequestError, checked
from greenroom.logs import log
from greenroom.models.hub import fetch, read_json
from greenroom.sampling import SamplingParams

FILE = "generation_config.json"
SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
FIELD_NAMES = {key: key for key in SAME_NAMES} | {"max_new_tokens": "max_tokens"}
STRONGEST_BIAS = -100.0
# Keys that change which tokens transformers generates, each with the values at which it does nothing.
NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "guidance_scale": (1,),
    "min_length": (0, 1),
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "bad_words_ids": ([],),
    "force_words_ids": ([],),
    "constraints": ([],),
    "sequence_bias": ([], {}),
    "begin_suppress_tokens": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "token_healing": (False,),
    "watermarking_config": (),
}
# These act only with `do_sample`.
NOT_IMPLEMENTED_IN_SAMPLING: dict[str, tuple[Any, ...]] = {
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
}
# Early versions of transformers wrote all their defaults into config.json. These two are not neutral.
DUMPED_DEFAULTS = (("do_sample", False), ("top_k", 50))


def end_ids(folder: Path, of_config: int | list[int] | None, of_tokenizer: int | None, vocab_size: int) -> list[int]:
    own = (read_json(folder / FILE, dict[str, Any]) or {}).get("eos_token_id", of_config)
    ids = [*(own if isinstance(own, list) else [own]), of_tokenizer]
    if not all(isinstance(token, int | None) for token in ids):
        raise ConfigError(f"eos_token_id in {folder / FILE} must be a token id or a list of them, not {own!r}")
    return sorted({token for token in ids if token is not None and 0 <= token < vocab_size})


def sampling_defaults(config: EngineConfig, folder: Path) -> dict[str, Any]:
    """As fields of `SamplingParams`."""
    overrides = config.override_generation_config or {}
    if unknown := overrides.keys() - FIELD_NAMES.keys():
        raise ConfigError(f"--override-generation-config cannot set {', '.join(sorted(unknown))}")
    fields = {} if config.generation_config == "vllm" else _fields_of(*_read(config, folder))
    fields |= {FIELD_NAMES[key]: value for key, value in overrides.items()}
    defaults = {name: value for name, value in fields.items() if value is not None}
    try:
        checked(defaults, SamplingParams)
    except RequestError as error:
        raise ConfigError(f"The generation config is not valid. {error}") from None
    if defaults.get("temperature") == 0 and "temperature" not in overrides:
        log.warning(
            "By the model's generation config, requests that give no temperature are greedy. To have them sample, "
            """give --override-generation-config '{"temperature": 1}'"""
        )
    return defaults


def _read(config: EngineConfig, folder: Path) -> tuple[Path, dict[str, Any]]:
    if config.generation_config != "auto":
        folder = fetch(config.generation_config, None, [FILE])
        if not (folder / FILE).exists():
            raise ConfigError(f"--generation-config: {folder} has no {FILE}")
    if (settings := read_json(folder / FILE, dict[str, Any])) is not None:
        return folder / FILE, settings
    settings = read_json(folder / "config.json", dict[str, Any]) or {}  # as transformers does
    return folder / "config.json", dict(item for item in settings.items() if item not in DUMPED_DEFAULTS)


def _fields_of(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    samples, suppressed = settings.get("do_sample"), settings.get("suppress_tokens") or []
    if not isinstance(samples, bool | None):
        raise ConfigError(f"do_sample in {path} must be true or false, not {samples!r}")
    if not isinstance(suppressed, list):
        raise ConfigError(f"suppress_tokens in {path} must be a list of token ids, not {suppressed!r}")
    for key, neutral in (NOT_IMPLEMENTED | (NOT_IMPLEMENTED_IN_SAMPLING if samples else {})).items():
        if settings.get(key) not in (None, *neutral):
            raise ConfigError(
                f"{path} sets {key} to {settings[key]}, which is not implemented. Remove it, or do without the "
                "model's sampling defaults: --generation-config vllm"
            )
    fields = {name: settings.get(key) for key, name in FIELD_NAMES.items()}
    fields["stop"] = settings.get("stop_strings")
    fields["logit_bias"] = {str(token): STRONGEST_BIAS for token in suppressed} or None
    if samples is False:
        fields["temperature"] = 0
    return fields
