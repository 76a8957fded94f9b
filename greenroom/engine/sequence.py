"""What the scheduler knows of one choice of a request."""

from array import array
from dataclasses import dataclass, field

from greenroom.engine.guesses import Guesser
from greenroom.messages import Attempt, Submit

NO_SLOT = -1


@dataclass(slots=True, eq=False)
class Sequence:
    owner: str
    request: Submit
    attempt: Attempt
    priority: int
    alone: bool
    # Filled in by `unpack`.
    tokens: "array[int]" = field(default_factory=lambda: array("i"))  # given, or confirmed by a result
    hashes: list[bytes] = field(default_factory=list)
    prompt_length: int = 0
    max_length: int = 0
    end_ids: frozenset[int] = frozenset()
    slot: int = NO_SLOT
    # These two count on the plans in flight yielding all that they may, and are corrected by each result.
    computed: int = 0
    promised: int = 0
    tables: list[list[int]] = field(default_factory=list)  # one per cache group
    room: int = 0  # positions that the tables cover
    published: int = 0  # blocks
    stored: list[set[bytes]] | None = None  # by group, what it could load; None until the stores have been asked
    cached_tokens: int = 0
    overtaken: int = 0  # tokens of other prompts that went past its own
    admitted: float = 0.0
    ended: bool = False
    guesser: Guesser | None = None

    def unpack(self) -> None:
        """Put off until it heads the queue, since a request's choices would each copy the prompt."""
        request = self.request
        self.tokens.frombytes(request.prompt)
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + request.max_tokens
        self.tokens.extend(self.attempt.output)
        if request.hand_over:
            self.max_length = len(self.tokens) + 1
        self.hashes = list(request.hashes)
        self.end_ids = frozenset(request.params.stop_token_ids or () if request.params.ignore_eos else request.end_ids)

    @property
    def may_skip(self) -> bool:
        """The cache has no logits, so a prompt that is to be scored is computed whole."""
        return self.request.params.prompt_logprobs is None or len(self.tokens) > self.prompt_length

    @property
    def decoding(self) -> bool:
        return self.computed == len(self.tokens) + self.promised - 1

    @property
    def urgency(self) -> tuple[bool, int]:
        """Lower is served first, and may preempt."""
        return not self.alone, self.priority

    def __lt__(self, other: "Sequence") -> bool:
        """Among the waiting sequences of one request."""
        return (not self.alone, self.attempt.id) < (not other.alone, other.attempt.id)
