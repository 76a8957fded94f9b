"""What sentence-transformers' files, of any version, say of a model."""

from pathlib import Path
from typing import Annotated, Any, get_args

from msgspec import Meta, Struct

from greenroom.errors import ConfigError
from greenroom.messages import PoolingMode, Similarity
from greenroom.models.hub import read_json

Size = Annotated[int, Meta(ge=1)]
MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILES = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "xlm-roberta")]
IMPLEMENTED = ["Transformer", "Pooling", "Normalize"]  # in this order
# Earlier versions have a flag for each mode. The vectors are joined in this order, whatever the file's is.
MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The library passes these groups of arguments on to transformers. The listed ones leave the result as it is.
PASSED_ON = ("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")
HARMLESS_ARGUMENTS = {"trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "padding_side", "use_fast"}
OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}


class Module(Struct):
    type: str
    path: str = ""

    @property
    def name(self) -> str:
        """A class from elsewhere keeps its whole name, since it may only be called like one of the library's."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class ModelFile(Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    similarity_fn_name: str | None = None
    truncate_dim: Size | None = None
    activation_fn: str | None = None


class TransformerFile(Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool | None = None
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, Any] | None = None


class PoolingFile(Struct):
    pooling_mode: PoolingMode | Annotated[list[PoolingMode], Meta(min_length=1)] | None = None
    include_prompt: bool = True


class NormalizeFile(Struct):
    module_input_name: str = "sentence_embedding"
    module_output_name: str | None = None


class Pipeline(Struct, kw_only=True):
    """The defaults are for a folder that is not sentence-transformers'."""

    modes: list[PoolingMode] = []
    normalized: bool = True
    prompt: str = ""
    include_prompt: bool = True
    lower_case: bool = False
    max_length: int | None = None
    truncate_dim: int | None = None
    similarity: Similarity = "cosine"
    activation: str | None = None  # a cross-encoder's, as the path of a class


def read_modules(root: Path) -> list[Module]:
    return read_json(root / "modules.json", list[Module]) or []


def transformer_path(root: Path) -> str:
    """Early versions keep transformers' files in a subfolder."""
    modules = read_modules(root)
    if modules and modules[0].name.rpartition(".")[2] != "Transformer":
        raise _unsupported(modules[0])
    return modules[0].path if modules else ""


def has_pooling(root: Path) -> bool:
    return any(module.name == "Pooling" for module in read_modules(root))


def read_pipeline(root: Path) -> Pipeline:
    """Refuses whatever would change a vector and is not implemented."""
    modules = [module for module in read_modules(root) if module.name != "Dropout"]
    if not modules:
        return Pipeline()
    for place, module in enumerate(modules):
        if [module.name] != IMPLEMENTED[place : place + 1]:
            raise _unsupported(module)
    folders = {module.name: root / module.path for module in modules}
    model = read_json(root / MODEL_FILE, ModelFile) or ModelFile()
    transformer = _read_transformer(folders["Transformer"])
    pipeline = Pipeline(
        normalized="Normalize" in folders,
        prompt=_default_prompt(root, model),
        lower_case=bool(transformer.do_lower_case),
        max_length=transformer.max_seq_length,
        truncate_dim=model.truncate_dim,
        # The library too takes the cosine for a name that it does not know.
        similarity=next((name for name in get_args(Similarity) if name == model.similarity_fn_name), "cosine"),
        activation=model.activation_fn,
    )
    if "Normalize" in folders:
        _check_normalize(folders["Normalize"])
    if "Pooling" in folders:
        pipeline.modes, pipeline.include_prompt = _read_pooling(folders["Pooling"] / "config.json")
    return pipeline


def _unsupported(module: Module) -> ConfigError:
    return ConfigError(
        f"The sentence-transformers module {module.name} in modules.json is not supported: a model may have only "
        f"{', then '.join(IMPLEMENTED)}"
    )


def _default_prompt(root: Path, model: ModelFile) -> str:
    name, prompts = model.default_prompt_name, model.prompts or {}
    if name is not None and name not in (*prompts, "query", "document"):  # those two are empty unless given
        raise ConfigError(f"The default_prompt_name {name!r} in {root / MODEL_FILE} is not one of its prompts")
    return "" if name is None else prompts.get(name) or ""


def _read_transformer(folder: Path) -> TransformerFile:
    def refusal(setting: str) -> ConfigError:
        return ConfigError(f"{path} sets {setting}, which is not implemented")

    path = next((folder / name for name in TRANSFORMER_FILES if (folder / name).exists()), None)
    if not path:
        return TransformerFile()
    settings = read_json(path, TransformerFile) or TransformerFile()
    if settings.transformer_task not in OUTPUTS:
        raise refusal(f"transformer_task to {settings.transformer_task}")
    if "message" in settings.modality_config:
        raise refusal("message in modality_config, to put each text through the chat template")
    usual_call = {"method": "forward", "method_output_name": OUTPUTS[settings.transformer_task]}
    if settings.modality_config.get("text", usual_call) != usual_call:
        raise refusal(f"modality_config's text to {settings.modality_config['text']}")
    if any((settings.processing_kwargs or {}).get(kind) for kind in ("text", "common")):
        raise refusal("processing_kwargs")
    everything = read_json(path, dict[str, Any]) or {}
    if everything.get("tokenizer_name_or_path"):
        raise refusal("tokenizer_name_or_path")
    for group in PASSED_ON:
        for argument in sorted(set(everything.get(group) or ()) - HARMLESS_ARGUMENTS):
            if argument != "model_max_length":
                raise refusal(f"{argument} in {group}")
            settings.max_seq_length = everything[group][argument]
    return settings


def _read_pooling(path: Path) -> tuple[list[PoolingMode], bool]:
    settings, everything = read_json(path, PoolingFile), read_json(path, dict[str, Any])
    if settings is None or everything is None:
        raise ConfigError(f"{path} is missing, though modules.json has a Pooling module")
    flagged = [mode for flag, mode in MODE_FLAGS.items() if everything.get(flag)]
    modes = settings.pooling_mode or flagged or "mean"
    return modes if isinstance(modes, list) else [modes], settings.include_prompt


def _check_normalize(folder: Path) -> None:
    settings = read_json(folder / "config.json", NormalizeFile) or NormalizeFile()
    if {settings.module_input_name, settings.module_output_name} - {"sentence_embedding", None}:
        raise ConfigError(f"{folder / 'config.json'} normalizes something other than the sentence_embedding")
