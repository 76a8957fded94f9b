"""Every setting, once. Flags, `LLM(...)` keywords and the reference page all come from these fields."""

import os
import re
import secrets
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, structs

from greenroom.errors import ConfigError, RequestError, checked

MAX_RANKS = 256
LISTEN_BACKLOG = 4096
SIZES = ("max_model_len", "kv_cache_memory_bytes", "max_num_batched_tokens", "response_store_bytes")

Positive = Annotated[int, Meta(ge=1, le=2**62)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Text = Annotated[str, Meta(min_length=1)]


def about(description: str, alias: str | None = None) -> Meta:
    return Meta(description=description, extra={"alias": alias})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_size(text: str) -> int | str:
    """`25.6k` counts in thousands and `4G` in powers of 1024. Other text is left for the type check to refuse."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])", text):
        return int(Decimal(match[1]) * 1000 ** ("kmgt".index(match[2]) + 1))
    if match := re.fullmatch(r"(\d+)([KMGT]?)", text):
        return int(match[1]) * 1024 ** ["", *"KMGT"].index(match[2])
    return -1 if text in ("auto", "-1") else text


class Speculation(Struct, kw_only=True, forbid_unknown_fields=True):
    method: Literal["ngram", "draft_model", "none"] | None = None  # unset, it follows from `model`
    model: Text | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=63)] | None = None
    prompt_lookup_min: Annotated[int, Meta(ge=1, le=64)] | None = None
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=64)] | None = None

    def __post_init__(self) -> None:
        self.method = self.method or ("ngram" if self.model in (None, "ngram", "[ngram]") else "draft_model")
        if self.method == "draft_model" and not self.model:
            raise ValueError("draft_model needs a model")
        if self.lookup_sizes.start < self.lookup_sizes.stop + 1:
            raise ValueError("prompt_lookup_min is more than prompt_lookup_max")

    @property
    def most_tokens(self) -> int:
        return self.num_speculative_tokens or (15 if self.method == "ngram" else 7)

    @property
    def lookup_sizes(self) -> range:
        """The longest first."""
        least = self.prompt_lookup_min or min(2, self.prompt_lookup_max or 2)
        return range(self.prompt_lookup_max or max(4, least), least - 1, -1)


class KVTransfer(Struct, kw_only=True, forbid_unknown_fields=True):
    kv_connector: str
    kv_role: Literal["kv_both", "kv_producer", "kv_consumer"] = "kv_both"
    kv_connector_extra_config: dict[str, Any] = {}
    kv_load_failure_policy: Literal["recompute"] = "recompute"
    engine_id: str | None = None  # vLLM's name for a sender; here a block is known by its hash alone

    def __post_init__(self) -> None:
        if self.kv_connector != "MooncakeStoreConnector":
            raise ValueError("the only kv_connector is MooncakeStoreConnector; for host memory, see kv_offloading_size")


class Settings(Struct, kw_only=True, frozen=True):
    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        unknown = settings.keys() - set(cls.__struct_fields__)
        if unknown:
            raise ConfigError(f"Greenroom has no setting {', '.join(sorted(unknown))}")
        settings = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()
        }
        sizes = {name: parse_size(settings[name]) for name in SIZES if isinstance(settings.get(name), str)}
        try:
            return checked(settings | sizes, cls)
        except RequestError as error:
            name = error.param or ""
            shown = flag(name) if name.endswith("_key") else f"{flag(name)} {settings.get(name)!r}"
            raise ConfigError(re.sub(rf"`{name}\b.*?`", lambda _: shown, str(error), count=1)) from None


class EngineConfig(Settings, kw_only=True, frozen=True):
    """The settings that `LLM` shares with `greenroom serve`."""

    model: Annotated[Text, about("A Hugging Face name or a folder")]
    revision: Annotated[Text | None, about("The hub branch, tag or commit")] = None
    tokenizer: Annotated[Text | None, about("A name or folder to take the tokenizer from, if not the model's")] = None
    chat_template: Annotated[Text | None, about("A Jinja file, or its text, in place of the model's template")] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None, about("JSON of template variables, under those of a request")
    ] = None
    tool_call_parser: Annotated[Text | None, about("The format of tool calls; unset, it follows from the model")] = None
    reasoning_parser: Annotated[Text | None, about("The format of reasoning; unset, it follows from the model")] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        about("The type of the weights; auto is the checkpoint's"),
    ] = "auto"
    load_format: Annotated[Literal["auto", "safetensors", "dummy"], about("dummy makes random weights")] = "auto"
    trust_remote_code: Annotated[bool, about("Changes nothing: a model that needs remote code is refused")] = False
    quantization: Annotated[
        Text | None, about("fp8, int8 or int4 quantizes a 16-bit checkpoint; a quantized one needs no flag", "-q")
    ] = None
    runner: Annotated[
        Literal["auto", "generate", "pooling"], about("pooling serves embeddings or labels; auto follows the model")
    ] = "auto"
    pooler_config: Annotated[
        dict[Literal["pooling_type"], str] | None,
        about("JSON whose pooling_type, CLS, MEAN or LAST, replaces the model's"),
    ] = None
    kernels: Annotated[
        Literal["auto", "cpu", "triton", "reference"],
        about("auto is triton if there is a GPU, else cpu; reference is plain torch on the CPU: slow, for comparison"),
    ] = "auto"
    batch_invariant: Annotated[
        bool, about("On a GPU, give a request the same bits whatever shares its batch; a CPU always does")
    ] = False
    enforce_eager: Annotated[bool, about("Launch kernels one by one, and never replay a step as a graph")] = False
    max_model_len: Annotated[
        Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None,
        about("Most tokens in a prompt plus its output; unset or auto is the model's limit, up to 1M and what fits"),
    ] = None
    generation_config: Annotated[
        Text, about("Where sampling defaults come from: auto (the model), vllm (neutral values) or a folder")
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any] | None, about("JSON on top of those defaults; its max_new_tokens caps every request")
    ] = None
    seed: Annotated[
        int | None, about("Seeds dummy weights, and requests that bring no seed; unset, each run differs (LLM takes 0)")
    ] = None
    max_logprobs: Annotated[int, Meta(ge=0, le=2**31 - 1), about("Most alternatives per token in logprobs")] = 20

    data_parallel_size: Annotated[int, Meta(ge=1, le=MAX_RANKS), about("Ranks: full copies of the engine", "-dp")] = 1
    tensor_parallel_size: Annotated[int, Meta(ge=1, le=256), about("Workers that split each layer", "-tp")] = 1
    pipeline_parallel_size: Annotated[int, Meta(ge=1, le=256), about("Stages that split the layers", "-pp")] = 1
    enable_expert_parallel: Annotated[
        bool, about("Spread whole experts over all ranks' workers; the ranks then step and restart together", "-ep")
    ] = False
    distributed_executor_backend: Annotated[Literal["mp"], about("A rank's workers are processes on one node")] = "mp"
    device_ids: Annotated[
        list[Annotated[int, Meta(ge=0)]] | None, about("The GPUs to use, in order, of those that are visible")
    ] = None
    num_cpus: Annotated[
        Positive | None, about("Most CPUs for this node's workers; with Ray, those that each rank reserves")
    ] = None
    numa_bind: Annotated[bool, about("Pin each worker's CPUs and memory")] = True
    data_parallel_backend: Annotated[Literal["mp", "ray"], about("ray has a Ray cluster place the ranks", "-dpb")] = (
        "mp"
    )
    data_parallel_size_local: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_RANKS)] | None,
        about("Ranks on this node; unset, all. With Ray, Ray decides", "-dpl"),
    ] = None
    data_parallel_start_rank: Annotated[
        Annotated[int, Meta(ge=0)] | None, about("This node's first rank; the node with rank 0 is the head", "-dpr")
    ] = None
    data_parallel_address: Annotated[Text, about("The head's address", "-dpa")] = "127.0.0.1"
    data_parallel_rpc_port: Annotated[int, Meta(ge=1, le=65535), about("Its port for nodes", "-dpp")] = 29550
    data_parallel_key: Annotated[
        Annotated[str, Meta(min_length=16)] | None,
        about("The secret that all nodes share; GREENROOM_DATA_PARALLEL_KEY does the same"),
    ] = None
    headless: Annotated[bool, about("Run ranks for a head, and no API server")] = False
    kv_cache_memory_bytes: Annotated[
        Positive | None, about("KV cache per worker; unset, it follows from the memory that is left")
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), about("The share of each GPU's memory for weights, activations and the KV cache")
    ] = 0.92
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3"], about("fp8, for GPUs, halves the KV cache's bytes; auto is --dtype")
    ] = "auto"
    kv_offloading_size: Annotated[
        Annotated[float, Meta(gt=0, le=2**20)] | None,
        about("GiB of host memory for KV blocks, which this machine's ranks share and which outlives them"),
    ] = None
    kv_transfer_config: Annotated[
        KVTransfer | None, about("JSON for a KV store across machines: the kv_connector is MooncakeStoreConnector")
    ] = None
    prefill_ranks: Annotated[
        int, Meta(ge=0), about("The first so many ranks only compute prompts, and hand over through the KV store")
    ] = 0
    block_size: Annotated[int, Meta(ge=16, le=1024, multiple_of=16), about("Tokens per KV block")] = 16
    enable_prefix_caching: Annotated[bool, about("Reuse the KV of earlier requests' prefixes")] = True
    enable_chunked_prefill: Annotated[bool, about("Spread a long prompt over several steps")] = True
    max_num_seqs: Annotated[int, Meta(ge=1, le=16384), about("Most sequences running on a rank")] = 256
    max_num_batched_tokens: Annotated[
        int, Meta(ge=1, le=2**20), about("Most tokens in a step; fewer are taken where steps would be slow")
    ] = 8192
    scheduling_policy: Annotated[
        Literal["fcfs", "priority"], about("priority serves the lowest `priority` first, preempting if need be")
    ] = "fcfs"
    speculative_config: Annotated[
        Speculation | None,
        about("JSON: the method is ngram, draft_model or none; unset, ngram wherever it changes no bit", "-sc"),
    ] = None

    enable_lora: Annotated[bool, about("Serve LoRA adapters; --lora-modules implies it")] = False
    lora_modules: Annotated[
        list[Text] | None, about("Adapters to load at the start: NAME=PATH, or JSON with name and path")
    ] = None
    max_loras: Annotated[int, Meta(ge=1, le=256), about("Most adapters in a rank's batch; more take turns")] = 8
    max_lora_rank: Annotated[int, Meta(ge=1, le=512), about("The highest rank that an adapter may have")] = 16
    lora_target_modules: Annotated[
        list[Text] | None, about("The only modules that adapters may change, such as q_proj; fewer cost less")
    ] = None

    max_restarts: Annotated[
        int, Meta(ge=0), about("Failures in a row after which an actor is left down; 0 never restarts")
    ] = 5
    failover_timeout: Annotated[
        Seconds | None, about("Seconds that a request waits for a rank; unset, 120 or three times what the start took")
    ] = None
    start_timeout: Annotated[Seconds, about("Seconds that a worker may take to load and warm up")] = 3600
    step_timeout: Annotated[Seconds, about("Seconds after which a step counts as hung")] = 300
    profile_steps: Annotated[
        bool, about("Log where each step's time goes. Kernels then run one by one, which is slower")
    ] = False
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], about("The least that is logged", "--uvicorn-log-level")
    ] = "info"

    def __post_init__(self) -> None:
        if self.max_model_len in (0, 1):
            raise ConfigError("--max-model-len must be at least 2, for one token in and one out")
        if self.ranks_in_step > 1 and self.pipeline_parallel_size > 1:
            raise ConfigError(
                "--enable-expert-parallel with several ranks rules out --pipeline-parallel-size: the ranks step "
                "together, and a pipeline's stages do not"
            )
        if self.local_ranks.stop > self.data_parallel_size:
            raise ConfigError(f"This node's ranks go up to {self.local_ranks.stop - 1}, past --data-parallel-size")
        if self.data_parallel_backend == "ray" and (self.headless or self.data_parallel_start_rank):
            raise ConfigError("With --data-parallel-backend ray, Ray starts the other nodes; run only the head")
        if not self.is_head and not self.local_ranks:
            raise ConfigError("A node that joins a head needs a rank; see --data-parallel-size-local")
        if self.data_parallel_backend == "ray" and not self.data_parallel_key:  # Ray hands it to the ranks
            structs.force_setattr(self, "data_parallel_key", secrets.token_hex(32))
        if self.data_parallel_key and self.data_parallel_key.isspace():
            raise ConfigError("--data-parallel-key is blank; give it a key, or remove it")
        if self.spans_nodes and not self.data_parallel_key:
            raise ConfigError("Nodes need a shared secret: --data-parallel-key, or GREENROOM_DATA_PARALLEL_KEY")
        if self.spans_nodes and self.ranks_in_step > 1:
            raise ConfigError("--enable-expert-parallel needs all the ranks on one node, and without Ray")
        if self.prefill_ranks >= self.data_parallel_size:
            raise ConfigError("--prefill-ranks must leave a rank to decode")
        if self.prefill_ranks and not (self.kv_transfer_config or (self.kv_offloading_size and not self.spans_nodes)):
            raise ConfigError("--prefill-ranks needs --kv-transfer-config, or on one node --kv-offloading-size")
        if self.prefill_ranks and self.kv_transfer_config and self.kv_transfer_config.kv_role != "kv_both":
            raise ConfigError("--prefill-ranks needs the kv_role kv_both")

    @property
    def offline_window(self) -> int:
        """Sequences that keep every rank's queue filled. The rest are routed as ranks get through their share."""
        return 2 * self.max_num_seqs * self.data_parallel_size

    @property
    def host_store_bytes(self) -> int:
        return int((self.kv_offloading_size or 0) * 2**30)

    @property
    def has_store(self) -> bool:
        return bool(self.kv_offloading_size or self.kv_transfer_config)

    @property
    def local_ranks(self) -> range:
        first, count = self.data_parallel_start_rank or 0, self.data_parallel_size_local
        if self.data_parallel_backend == "ray":
            return range(0)
        return range(first, max(first + 1, self.data_parallel_size) if count is None else first + count)

    @property
    def is_head(self) -> bool:
        return not (self.headless or self.local_ranks.start)

    @property
    def spans_nodes(self) -> bool:
        return self.headless or len(self.local_ranks) < self.data_parallel_size

    @property
    def of_draft(self) -> Self:
        name = self.speculative_config and self.speculative_config.model
        own = dict.fromkeys(
            ("revision", "tokenizer", "quantization", "speculative_config", "lora_modules", "lora_target_modules")
        )
        return structs.replace(self, model=name, enable_lora=False, enable_expert_parallel=False, **own)

    @property
    def adapter_slots(self) -> int:
        return self.max_loras if self.enable_lora or self.lora_modules else 0

    @property
    def workers_per_rank(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def ranks_in_step(self) -> int:
        return self.data_parallel_size if self.enable_expert_parallel else 1


class ServerConfig(EngineConfig, kw_only=True, frozen=True):
    host: Annotated[Text, about("The address to listen on")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), about("The port to listen on; 0 picks a free one")] = 8000
    uds: Annotated[Text | None, about("A Unix socket to listen on, in place of --host and --port")] = None
    root_path: Annotated[str | None, about("A proxy's path prefix; routes answer with it or without")] = None
    response_store_bytes: Annotated[
        int, Meta(ge=0, le=2**62), about("Room for stored responses; the oldest go first, and 0 stores none")
    ] = 256 << 20
    api_server_count: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None, about("HTTP processes on the port; unset, one per rank", "-asc")
    ] = None
    served_model_name: Annotated[list[Text] | None, about("The names that clients use; unset, MODEL")] = None
    max_num_queued_reqs: Annotated[Positive, about("Most requests in the server at once; the rest get 503")] = 4096
    shutdown_timeout: Annotated[Seconds, about("Seconds that running requests get to finish after SIGTERM")] = 30
    stalled_client_timeout: Annotated[
        float,
        Meta(ge=0.1, le=86400),
        about("Seconds that a client may keep from sending its request or reading its reply"),
    ] = 30
    data_parallel_hybrid_lb: Annotated[
        bool, about("Each node has API servers for its own ranks, behind your load balancer", "-dph")
    ] = False
    data_parallel_external_lb: Annotated[bool, about("The same, with one rank on each node", "-dpe")] = False
    data_parallel_rank: Annotated[
        Annotated[int, Meta(ge=0)] | None, about("That one rank; it implies --data-parallel-external-lb", "-dpn")
    ] = None
    data_parallel_multi_port_external_lb: Annotated[
        bool, about("Each of this node's ranks has its own port, from --port up", "-dpm")
    ] = False
    data_parallel_supervisor_port: Annotated[
        int, Meta(ge=0, le=65535), about("Where /health, /ready and /readyz then answer for them all")
    ] = 9256
    api_key: Annotated[
        list[Text] | None, about("Keys, of which clients need one; GREENROOM_API_KEY or VLLM_API_KEY gives one too")
    ] = None
    ssl_certfile: Annotated[Text | None, about("A PEM certificate, to serve HTTPS")] = None
    ssl_keyfile: Annotated[Text | None, about("Its key, if that is in a file of its own")] = None
    ssl_ca_certs: Annotated[Text | None, about("The authorities that clients' certificates are checked against")] = None
    ssl_cert_reqs: Annotated[
        int, Meta(ge=0, le=2), about("A client's certificate is 0 unused, 1 optional, 2 required")
    ] = 0
    allowed_hosts: Annotated[
        list[Text] | None, about("Without a key, the DNS names that may reach the port; unset, on loopback none")
    ] = None
    allowed_origins: Annotated[list[Text] | None, about("Origins whose pages may call the server; unset, none")] = None
    allowed_methods: Annotated[list[Text] | None, about("The methods that they may use; unset, all")] = None
    allowed_headers: Annotated[list[Text] | None, about("The headers that they may send; unset, all")] = None
    allow_credentials: Annotated[bool, about("Let them send cookies")] = False
    admin_key: Annotated[
        Text | None,
        about("Turns on the routes that change the server, under this key; GREENROOM_ADMIN_KEY does the same"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        modes = self.data_parallel_hybrid_lb, self._external, self.data_parallel_multi_port_external_lb
        if sum(modes) + self.headless + (self.data_parallel_backend == "ray") > 1:
            raise ConfigError("The hybrid, external and multi-port modes, --headless and Ray exclude each other")
        if self._external and self.data_parallel_size_local not in (None, 1):
            raise ConfigError("With --data-parallel-external-lb a node has one rank")
        if any(modes) and not self.local_ranks:
            raise ConfigError("A node that serves its own ranks needs one; see --data-parallel-size-local")
        if self.data_parallel_multi_port_external_lb and self.uds:
            raise ConfigError("--data-parallel-multi-port-external-lb needs ports, not --uds")

    @property
    def _external(self) -> bool:
        return self.data_parallel_external_lb or self.data_parallel_rank is not None

    @property
    def local_ranks(self) -> range:
        first = self.data_parallel_start_rank or 0 if self.data_parallel_rank is None else self.data_parallel_rank
        return range(first, first + 1) if self._external else super().local_ranks

    @property
    def serves_own_ranks(self) -> bool:
        """As opposed to all the nodes'."""
        return self.data_parallel_hybrid_lb or self._external or self.data_parallel_start_rank is not None

    @property
    def tls(self) -> dict[str, Any]:
        """As uvicorn takes them."""
        return {name: getattr(self, name) for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs")}

    @property
    def model_names(self) -> list[str]:
        return self.served_model_name or [self.model]
