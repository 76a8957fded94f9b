"""The one place where a request is checked. What passes cannot harm a rank."""

import os
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from greenroom.config import EngineConfig
from greenroom.engine.hashing import extend_hashes
from greenroom.errors import RequestError, checked
from greenroom.frontend.tokenizer import Chat, Tokenizer
from greenroom.messages import ModelInfo
from greenroom.sampling import Int64, SamplingParams

MAX_SEQUENCES = 1024  # prompts times n
LEAST_TEMPERATURE = 0.01
MOST_BIAS = 100.0


class Options(msgspec.Struct):
    """What steers a request without changing its answer."""

    priority: Int64 = 0
    cache_salt: Annotated[str, msgspec.Meta(min_length=1, max_length=1024)] | None = None
    data_parallel_rank: int | None = None


@dataclass(slots=True)
class Prompt:
    tokens: list[int]
    packed: bytes
    hashes: list[bytes]
    max_tokens: int


@dataclass(slots=True)
class Request:
    prompts: list[Prompt]
    params: SamplingParams
    options: Options
    salt: bytes
    end_ids: list[int]


class RequestMaker:
    """Touches no shared state, so that large requests can be made in a thread."""

    def __init__(self, config: EngineConfig, model: ModelInfo, tokenizer: Tokenizer) -> None:
        self._config, self._model, self._tokenizer = config, model, tokenizer

    def params(self, fields: dict[str, Any], max_tokens: int | None = 16) -> SamplingParams:
        """Fill in from the model's generation config, and then from the defaults."""
        model = self._model
        params = checked({"max_tokens": max_tokens} | model.sampling_defaults | fields, SamplingParams)
        if params.temperature == 0 and params.n > 1:
            raise RequestError("`n` must be 1 when `temperature` is 0: the choices would all be the same", "n")
        if "max_tokens" in fields and (params.max_tokens or 0) > model.max_len:
            raise RequestError(
                f"`max_tokens` exceeds the model's maximum context length of {model.max_len}", "max_tokens"
            )
        if params.min_tokens > (params.max_tokens or model.max_len):
            raise RequestError("`min_tokens` exceeds `max_tokens`", "min_tokens")
        if (params.logprobs or 0) > min(self._config.max_logprobs, model.vocab_size):
            most = min(self._config.max_logprobs, model.vocab_size)
            raise RequestError(f"At most {most} logprobs can be asked for (--max-logprobs)", "logprobs")
        self._check_ids(params.stop_token_ids or (), "stop_token_ids")
        if params.logit_bias:
            self._check_ids(params.logit_bias, "logit_bias")
            params.logit_bias = {key: min(MOST_BIAS, max(-MOST_BIAS, bias)) for key, bias in params.logit_bias.items()}
        params.temperature = params.temperature and max(params.temperature, LEAST_TEMPERATURE)
        return params

    def encode(self, text: str, add_special_tokens: bool, field: str = "prompt") -> list[int]:
        if len(text) > self._model.max_len * self._model.longest_token:
            raise self._too_long(f"{len(text)} characters", field)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"`{field}` is not valid Unicode: {error}", field) from None
        return self._tokenizer.encode(text, add_special_tokens)

    def encode_chat(self, chat: Chat) -> tuple[str, list[int]]:
        text = self._tokenizer.render(chat)
        return text, self.encode(text, chat.add_special_tokens, "messages")

    def make(
        self,
        prompts: Sequence[str | list[int]],
        params: SamplingParams,
        options: Options,
        add_special_tokens: bool = True,
        field: str = "prompt",
    ) -> Request:
        if len(prompts) * params.n > MAX_SEQUENCES:
            raise RequestError(f"The number of prompts times `n` must be at most {MAX_SEQUENCES}", field)
        # With caching off, a salt of its own still lets a request's choices share their prompt.
        salt = (options.cache_salt or "").encode() if self._config.enable_prefix_caching else os.urandom(16)
        encoded = (self.encode(text, add_special_tokens) if isinstance(text, str) else text for text in prompts)
        end_ids = sorted({*self._model.eos_ids, *(params.stop_token_ids or ())})
        return Request(
            [self._prompt(tokens, params, salt, field) for tokens in encoded], params, options, salt, end_ids
        )

    def _prompt(self, tokens: list[int], params: SamplingParams, salt: bytes, field: str) -> Prompt:
        model = self._model
        if not tokens:
            raise RequestError(f"`{field}` is empty", field)
        if len(tokens) >= model.max_len:
            raise self._too_long(f"{len(tokens)} tokens", field)
        self._check_ids(tokens, field)
        packed, hashes = array("i", tokens), list[bytes]()
        extend_hashes(hashes, salt, packed, self._config.block_size)
        max_tokens = min(params.max_tokens or model.max_len, model.max_output, model.max_len - len(tokens))
        return Prompt(tokens, packed.tobytes(), hashes, max_tokens)

    def _check_ids(self, ids: Iterable[int], field: str) -> None:
        size = self._model.vocab_size
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < size:
                raise RequestError(f"`{field}` has the token id {extreme}; ids go from 0 to {size - 1}", field)

    def _too_long(self, size: str, field: str) -> RequestError:
        most = self._model.max_len
        return RequestError(
            f"The model's maximum context length is {most} tokens, output included, but `{field}` has {size}", field
        )
