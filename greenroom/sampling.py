"""How a request wants its tokens chosen, or its vectors made."""

import sys
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_CHOICES = 128
MAX_STOP_STRINGS = 32
MAX_BAD_WORDS = 1024

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
TokenLimit = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]


class StructuredOutputsParams(Struct, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """Exactly one of the first five."""

    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    lenient: bool = False  # pass over the schema keywords that cannot be enforced
    # These are refused.
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_any_whitespace: Any = None
    disable_additional_properties: Any = None


class SamplingParams(Struct, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """The fields have vLLM's names and defaults. They are checked when a request is made with them."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**63 - 1)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    seed: Int64 | None = None
    max_tokens: TokenLimit | None = 16
    min_tokens: Count = 0
    stop: (
        Annotated[str, Meta(max_length=1024)] | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None
    ) = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logit_bias: dict[int, Finite] | None = None
    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    allowed_token_ids: Annotated[list[int], Meta(min_length=1, max_length=2**20)] | None = None
    bad_words: Annotated[list[StopString], Meta(max_length=MAX_BAD_WORDS)] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**63 - 1)] | None = None
    truncation_side: Literal["left", "right"] | None = None

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if self.stop and isinstance(self.stop, str) else list(self.stop or ())

    @property
    def penalized(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


class PoolingParams(Struct, kw_only=True):
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    use_activation: bool = True  # the model's own: normalizing, a sigmoid or a softmax
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None  # unset, the tokenizer's own
    add_special_tokens: bool = True


class LoRARequest(Struct, frozen=True):
    """For `LLM`. An adapter is read once for each such value; a new id has it read again."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: Any = None  # unset, the name is one of `lora_modules`
