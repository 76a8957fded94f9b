"""Everything that crosses a socket or a ring. It is data only: msgpack, decoded against these types.

A `bytes` field that holds numbers is a flat array of int32.
"""

from array import array
from typing import Any, Literal

from msgspec import Struct

from greenroom.config import Speculation
from greenroom.errors import ConfigError, GreenroomError, PeerGoneError
from greenroom.sampling import SamplingParams

Role = Literal["api", "coordinator", "engine", "worker", "inspector", "placer"]
State = Literal["starting", "ready", "draining", "down"]
Phase = Literal["starting", "serving", "draining", "stopping"]
FinishReason = Literal["stop", "length"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]


class Record(Struct, array_like=True, gc=False):
    pass


class Tagged(Record, tag=True):
    pass


# The model, as every actor needs to know it


class CacheGroup(Record):
    """Layers that share a block table."""

    window: int  # 0 is full attention
    blocks: int


class Gpu(Record):
    device: str
    node: int  # NUMA; negative if unknown


class Seat(Struct, frozen=True):
    """Which part of the model a worker keeps."""

    rank: int  # among those that share experts
    stage: int
    shard: int


class Pooling(Record, kw_only=True):
    """How a model that generates nothing turns a prompt into one vector."""

    modes: list[PoolingMode]  # their vectors are joined
    cached: bool  # it has a KV cache; otherwise each prompt is whole in one step
    labels: list[str] = []  # of a classifier; none for embeddings
    activation: Literal["none", "normalize", "sigmoid", "softmax"]
    width: int
    kept_width: int | None = None  # a vector is cut to this after its activation
    similarity: Similarity = "cosine"
    prompt: str = ""  # it goes before each text
    skipped_tokens: int = 0  # at the start, which the pooling leaves out
    trailing_pad: int | None = None  # a token that does not count as the last one
    lower_case: bool = False
    segmented: bool = False  # it is told which text of a pair each token is from


class WeightFile(Record):
    """As it was when the model was checked."""

    path: str
    size: int
    modified: int  # in nanoseconds
    held: str = ""  # a path to the supervisor's descriptor, which outlasts the file's removal or replacement


class ModelInfo(Tagged):
    folder: str  # of the config; in a server, this and the next are copies that nothing changes
    tokenizer_folder: str
    dtype: str
    vocab_size: int
    max_len: int
    longest_token: int  # in characters
    eos_ids: list[int]
    sampling_defaults: dict[str, Any]
    max_output: int
    cache_groups: list[CacheGroup]
    max_ranks: int  # that the memory or the GPUs allow
    gpus: list[Gpu]  # none if it runs on the CPU
    pooling: Pooling | None
    tied_head: bool
    built_in: bool = True
    speculation: Speculation | None = None
    draft: "ModelInfo | None" = None
    weight_files: list[WeightFile] = []  # none for dummy weights
    chat_template: str | None = None  # --chat-template, with a copy in place of a file
    adapter_folder: str = ""
    # What must be the same wherever a request or a KV block may go, by name. Empty if neither leaves this machine.
    identity: dict[str, str] = {}
    adaptable: dict[str, tuple[int, int]] = {}  # the outputs and inputs of each module that an adapter may change


# Between the supervisor and the others


class Placement(Tagged):
    node: int
    cpus: list[int]
    threads: int
    device: str


class Heartbeat(Tagged):
    ready: bool
    address: str = ""  # for other nodes


class Fetched(Tagged):
    """The inspector has downloaded all that it needs, so the rest of its work counts against --start-timeout."""


class Notice(Tagged):
    """A warning that is logged once, however many actors send it."""

    text: str


class ActorStatus(Struct):
    role: Role
    rank: int
    name: str  # new with each restart; also the identity on sockets
    pid: int | None
    state: State
    restarts: int
    last_death: str | None
    place: int = 0  # a worker's, within its rank
    address: str = ""  # if it is on another node
    node: str = ""


class Roster(Tagged):
    phase: Phase
    actors: list[ActorStatus]
    stop_reason: str = ""
    most_ranks: int = 0  # that there have ever been
    start_seconds: float = 0.0  # that the ranks first took


class Blame(Tagged):
    """Sent ahead of the roster that shows a rank's death."""

    sequences: list[int]  # those in the fatal step
    crashed: bool  # by its own fault, as opposed to killed or frozen


class Command(Tagged):
    id: int
    ranks: int | None  # scale to this many, or restart all if None


class Reply(Tagged):
    id: int
    error: str | None


class NodeReport(Tagged):
    """To the head, on each change and each tick."""

    node: str
    identity: dict[str, str]
    max_len: int
    ranks: list[int]
    actors: list[ActorStatus]
    metrics: bytes  # its cores' cells, if it has no API server to show them


class Refusal(Tagged):
    reason: str


class LastWords(Tagged):
    reason: str
    kind: Literal["config", "peer", "crash"]

    @classmethod
    def of(cls, error: GreenroomError) -> "LastWords":
        if isinstance(error, ConfigError):
            return cls(str(error), "config")
        return cls(str(error), "peer" if isinstance(error, PeerGoneError) else "crash")


class Started(Tagged):
    """Tells `LLM` where the supervisor that it launched can be reached."""

    directory: str
    model: ModelInfo


# Between a front end and an engine core


class Attempt(Record):
    """One choice of a request, and the tokens that it has so far."""

    id: int
    number: int
    seed: int
    output: list[int]
    alone: bool  # it is suspected of killing ranks


class Guide(Record):
    """Limits on the next token that follow from the output so far."""

    grammar: str  # llguidance's, or empty
    bad_words: list[list[int]]


class Submit(Tagged):
    prompt: bytes
    salt: bytes
    hashes: list[bytes]  # of the prompt's full blocks
    params: SamplingParams
    max_tokens: int
    end_ids: list[int]  # the model's and the request's, whatever `ignore_eos` says
    priority: int
    arrival: float  # from now, and so negative, until a core puts it on its own clock
    attempts: list[Attempt]
    guide: Guide | None = None
    adapter: str = ""  # the digest of its weights
    hand_over: bool = False  # stop after one token, and tell of it once the KV is in the store
    # A rank shares its seats among tenants, and among each one's requests.
    tenant: bytes = b""
    request_id: int = 0  # the same for all of a request's prompts


class Abort(Tagged):
    ids: list[int]


class Logprobs(Record):
    """The alternatives are packed: as lists they would take ten times the memory, and stall the garbage collector."""

    logprob: float
    rank: int
    packed_ids: bytes  # int32
    packed_logprobs: bytes  # float32

    @property
    def count(self) -> int:
        return len(self.packed_ids) // 4

    @property
    def top_ids(self) -> list[int]:
        return array("i", self.packed_ids).tolist()

    @property
    def top_logprobs(self) -> list[float]:
        return array("f", self.packed_logprobs).tolist()

    def with_count(self, count: int) -> "Logprobs":
        return Logprobs(self.logprob, self.rank, self.packed_ids[: 4 * count], self.packed_logprobs[: 4 * count])


class Extra(Record):
    """What a sequence gets at most once."""

    prompt_logprobs: list[Logprobs] | None = None  # from the second token on
    vector: bytes = b""  # float32
    error: str = ""  # it cannot go on
    handed_over: bool = False  # this rank is done with it
    is_servers_fault: bool = False  # the error, and not the request's


class Output(Record):
    id: int
    attempt: int
    offset: int  # output tokens before these
    tokens: list[int]
    logprobs: list[Logprobs] | None
    finish: FinishReason | None
    cached_tokens: int
    queued: float  # seconds from its arrival to its first step
    extra: Extra | None = None


class Outputs(Tagged):
    outputs: list[Output]


# Through the coordinator


class Subscribe(Tagged):
    pass


class RankReport(Tagged):
    engine: str
    running: int
    waiting: int
    cache_usage: float
    landmarks: dict[int, bool]  # prefixes that entered (True) or left the cache
    complete: bool  # `landmarks` lists all that the cache holds


class Reports(Tagged):
    reports: list[RankReport]


class Wake(Tagged):
    """Workers that step together have been called to end this many sleeps."""

    life: int
    wave: int


Message = (
    ModelInfo | Placement | Heartbeat | Fetched | Notice | Roster | Blame | Command | Reply | NodeReport | Refusal
    | Submit | Abort | Outputs | Subscribe | RankReport | Reports | Wake
)  # fmt: skip


# Over the rings between a core and its workers


class Admission(Record):
    """A sequence takes over a slot."""

    slot: int
    id: int
    alone: bool
    tokens: bytes
    prompt_length: int
    computed: int
    seed: int
    params: SamplingParams
    end_ids: list[int]
    guide: Guide | None = None
    adapter: str = ""
    adapter_slot: int = -1


class Plan(Record):
    """One step, as changes only. The workers know each slot's tokens and true length."""

    admissions: list[Admission]
    blocks: bytes  # (group, slot, index, block) for each new block table entry
    entries: bytes  # (slot, tokens to compute, most tokens to yield) by sequence. All yields but one check drafts.
    # Drafts, and in a pipeline what only the last stage would know.
    computed: bytes = b""  # (slot, tokens computed)
    tokens: bytes = b""  # (slot, position, token)


class Transfer(Record):
    """Between a rank's cache and the KV stores. Each worker answers, by group, with a byte for each hash: 1 is done."""

    kind: Literal["find", "load", "save"]
    hashes: list[list[bytes]]  # by cache group
    blocks: list[list[int]]  # likewise; none for a find
    after: int = 0  # plans that must have run
    sent: float = 0.0  # on the machine's monotonic clock


class Result(Record):
    tokens: list[list[int]]  # for each entry that may yield
    logprobs: dict[int, list[Logprobs]]  # by index into `tokens`
    seconds: float = 0.0
    extras: dict[int, Extra] = {}  # likewise
