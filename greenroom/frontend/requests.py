"""The one place where a request is checked. What passes cannot harm a rank."""

import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import msgspec

from greenroom.config import EngineConfig
from greenroom.engine.hashing import extend_hashes
from greenroom.errors import RequestError, checked, parse_object
from greenroom.frontend.abandonment import stop_if_abandoned
from greenroom.frontend.chats import Chat, text_of
from greenroom.frontend.formats import Parser, Structure, structure_grammar
from greenroom.frontend.long_texts import WINDOW
from greenroom.frontend.template import ChatTemplate
from greenroom.frontend.tokenizer import BREAKER, Tokenizer
from greenroom.messages import Guide, ModelInfo
from greenroom.sampling import Int64, SamplingParams, StructuredOutputsParams

MAX_SEQUENCES = 2048  # prompts times n
MAX_SCHEMA_BYTES = 1 << 20  # of a structure, or of all tools together
MAX_CHARACTERS = 8_000_000
MAX_REPEATED = 2_000_000  # ids that each sequence takes to its rank, times the sequences
LEAST_POOLED_CHARACTERS = 1 << 20  # for WordPiece, white space makes no tokens
SPARE_TOKENS = 256  # between the tokens that are kept of a text, and where its characters are cut
MAX_BAD_TOKENS = 32768
PROMPT_END = 200  # characters, in which a template may have opened or closed the reasoning
LEAST_TEMPERATURE = 0.01
MOST_BIAS = 100.0


class Options(msgspec.Struct):
    """What steers a request, besides its sampling."""

    priority: Int64 = 0
    cache_salt: Annotated[str, msgspec.Meta(min_length=1, max_length=1024)] | None = None
    data_parallel_rank: int | None = None
    tenant: bytes = b""  # stands for the API key; the server sets it
    adapter: str = ""  # the digest of its weights; likewise


@dataclass(slots=True)
class Prompt:
    tokens: "array[int]"
    hashes: list[bytes]
    max_tokens: int


@dataclass(slots=True)
class Request:
    prompts: list[Prompt]
    params: SamplingParams
    options: Options
    salt: bytes
    end_ids: list[int]
    guide: Guide | None = None
    guide_field: str = "structured_outputs"  # what to blame for a bad grammar
    silent: bool = False  # it wants only what comes of its prompt, and no token
    parser: Callable[[], Parser | None] | None = None
    single_call: bool = False
    hidden_ids: frozenset[int] = frozenset()  # left out of the text


class ContextLengthError(RequestError):
    """LiteLLM, LangChain and agents know this one by the words in its message, and shorten their history."""


class RequestMaker:
    """Touches no shared state, so that large requests can be made in a thread."""

    def __init__(self, config: EngineConfig, model: ModelInfo, tokenizer: Tokenizer) -> None:
        self._config, self.model, self.tokenizer = config, model, tokenizer
        self._template = ChatTemplate(msgspec.structs.replace(config, chat_template=model.chat_template), tokenizer)

    def params(self, fields: dict[str, Any], max_tokens: int | None = 16) -> SamplingParams:
        """Fill in from the model's generation config, and then from the defaults."""
        model = self.model
        if model.pooling:
            raise RequestError("This model does not generate text: it is for embeddings or classification", "model")
        params = checked({"max_tokens": max_tokens} | model.sampling_defaults | fields, SamplingParams)
        if params.temperature == 0 and params.n > 1:
            origin = "" if "temperature" in fields else ", which is this model's default"
            raise RequestError(f"`n` must be 1 when `temperature` is 0{origin}: the choices would all be the same", "n")
        if "max_tokens" in fields and (params.max_tokens or 0) > model.max_len:
            problem = f"`max_tokens` exceeds the model's maximum context length of {model.max_len}"
            raise RequestError(problem, "max_tokens")
        if params.min_tokens > (params.max_tokens or model.max_len):
            raise RequestError("`min_tokens` exceeds `max_tokens`", "min_tokens")
        for field in ("logprobs", "prompt_logprobs"):
            if (getattr(params, field) or 0) > (most := min(self._config.max_logprobs, model.vocab_size)):
                raise RequestError(f"At most {most} logprobs can be asked for (--max-logprobs)", field)
        self.length_limit(params.truncate_prompt_tokens)
        if params.allowed_token_ids:
            params.allowed_token_ids = list(set(params.allowed_token_ids))
            self.check_ids(params.allowed_token_ids, "allowed_token_ids")
        self.check_ids(params.stop_token_ids or (), "stop_token_ids")
        if params.logit_bias:
            self.check_ids(params.logit_bias, "logit_bias")
            params.logit_bias = {key: min(MOST_BIAS, max(-MOST_BIAS, bias)) for key, bias in params.logit_bias.items()}
        params.temperature = params.temperature and max(params.temperature, LEAST_TEMPERATURE)
        return params

    def length_limit(self, truncate: int | None) -> int:
        """The most tokens that a prompt may have. One that is to be answered must leave room for that."""
        most = self.model.max_len - (not self.model.pooling)
        if truncate is not None and (truncate == 0 or truncate > self.model.max_len):
            problem = f"`truncate_prompt_tokens` must be -1, or from 1 to {self.model.max_len}"
            raise RequestError(problem, "truncate_prompt_tokens")
        return min(most, truncate) if truncate and truncate > 0 else most

    def bounded(self, text: str, cut_side: str | None, field: str) -> str:
        """Refuse or cut a text that cannot fit, before time is spent on tokenizing it."""
        most = self.model.max_len * self.model.longest_token
        if self.model.pooling:
            most = max(most, LEAST_POOLED_CHARACTERS)
        if len(text) > most:
            if not cut_side:
                raise self._too_long(f"{len(text)} characters", field)
            text = text[-most:] if cut_side == "left" else text[:most]
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"`{field}` is not valid Unicode: {error}", field) from None
        return self._enough_of(text, cut_side, field) if self.model.pooling else text

    def _enough_of(self, text: str, cut_side: str | None, field: str) -> str:
        """Texts to embed are tokenized whole and several at once, so a long one is first cut to more than can fit."""
        size = WINDOW // 4
        while size < len(text):
            part = text[-size:] if cut_side == "left" else text[:size]
            if self.tokenizer.count(part) > self.model.max_len + SPARE_TOKENS:
                if not cut_side:
                    raise self._too_long(f"{len(text)} characters", field)
                return part
            size *= 2
        return text

    def render(self, chat: Chat) -> str:
        chat.callable_tools()
        check_characters(sum(len(text_of(message.content)) for message in chat.messages), "messages")
        return self._template.render(chat)

    def complete(
        self,
        prompts: Sequence[str | list[int]],
        params: SamplingParams,
        options: Options,
        add_special_tokens: bool = True,
    ) -> Request:
        request = self._generation(prompts, params, options, add_special_tokens, "prompt")
        structure = _structure_of(params.structured_outputs)
        self._guide(request, structure and structure_grammar(structure))
        return request

    def chat(self, chat: Chat, params: SamplingParams, options: Options, parsed: bool = True) -> tuple[str, Request]:
        """The prompt's text, and the request. Unless `parsed`, the reply is plain text, markers and all."""
        _check_size(chat.tools, "tools")
        text = self.render(chat)
        request = self._generation([text], params, options, chat.add_special_tokens, "messages")
        form = self._template.format
        # A generation config may lack the token with which the model hands over to a tool.
        turn_ends = (token for token in form.end_ids if token < self.model.vocab_size)
        request.end_ids = sorted({*request.end_ids, *turn_ends})

        tools, forced = chat.callable_tools(), chat.forces_call
        prompt_end = text[-PROMPT_END:]
        answer = _structure_of(params.structured_outputs)
        request.single_call = not chat.parallel_tool_calls or not isinstance(chat.tool_choice, str)
        request.guide_field = "structured_outputs" if answer and not forced else "tools"
        self._guide(request, form.grammar(prompt_end, tools, forced, not request.single_call, answer))
        new_parser = partial(form.parser, prompt_end, tools, forced, structured=answer is not None)
        if parsed and new_parser():
            request.parser = new_parser
            request.hidden_ids -= self._template.marker_ids
        return text.replace(BREAKER, ""), request

    def make(self, prompts: Iterable[list[int]], params: SamplingParams, options: Options, field: str) -> Request:
        """The ids must have been checked."""
        model, salt = self.model, msgspec.msgpack.encode([options.tenant, options.adapter, options.cache_salt])
        if not self._config.enable_prefix_caching:
            salt = os.urandom(16)  # which still lets a request's choices share their prompt
        request = Request([], params, options, salt, sorted({*model.eos_ids, *(params.stop_token_ids or ())}))
        for tokens in prompts:
            stop_if_abandoned()
            if not tokens:
                raise RequestError(f"`{field}` is empty", field)
            if len(tokens) > self.length_limit(None):
                raise self._too_long(f"{len(tokens)} tokens", field)
            packed, hashes = array("i", tokens), list[bytes]()
            if model.cache_groups:
                extend_hashes(hashes, salt, packed, self._config.block_size)
            max_tokens = min(params.max_tokens or model.max_len, model.max_output, model.max_len - len(tokens))
            request.prompts.append(Prompt(packed, hashes, max(1, max_tokens)))
        return request

    def cut(self, tokens: list[int], truncate: int | None, side: str, field: str) -> list[int]:
        if truncate:
            most = self.length_limit(truncate)
            tokens = tokens[-most:] if side == "left" else tokens[:most]
        self.check_ids(tokens, field)
        return tokens

    def check_ids(self, ids: Iterable[int], field: str) -> None:
        size = self.model.vocab_size
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < size:
                raise RequestError(f"`{field}` has the token id {extreme}; ids go from 0 to {size - 1}", field)

    def _generation(
        self, prompts: Sequence[str | list[int]], params: SamplingParams, options: Options, special: bool, field: str
    ) -> Request:
        def tokens_of(prompt: str | list[int]) -> list[int]:
            if isinstance(prompt, str):
                prompt = self._encode(prompt, special, side if truncate else None, field)
            return self.cut(prompt, truncate, side, field)

        check_count(len(prompts) * params.n, field)
        truncate, side = params.truncate_prompt_tokens, params.truncation_side or "left"
        if truncate == -1:
            truncate = max(1, self.model.max_len - (params.max_tokens or 1))
        request = self.make(map(tokens_of, prompts), params, options, field)
        request.hidden_ids = self.tokenizer.special_ids if params.skip_special_tokens else frozenset()
        return request

    def _encode(self, text: str, special: bool, cut_side: str | None, field: str) -> list[int]:
        """Of a text that is too long, it keeps only enough to cut from, and tokenizes no more than it must."""
        most = self.model.max_len
        tokens: list[int] = []
        for run in self.tokenizer.encode_in_runs(self.bounded(text, cut_side, field), special):
            if len(tokens) > most and cut_side != "left":
                if not cut_side:
                    raise self._too_long(f"at least {len(tokens)} tokens", field)
                break
            tokens = tokens[-most:] + run if cut_side == "left" else tokens + run
        return tokens

    def _guide(self, request: Request, grammar: str | None) -> None:
        params, words = request.params, set[tuple[int, ...]]()
        for field in ("ignore_eos", "min_tokens") if grammar else ():
            if getattr(params, field):
                raise RequestError(
                    f"`{field}` cannot be combined with a grammar, which decides where output ends", field
                )
        for word in params.bad_words or ():
            bare = self.bounded(word, None, "bad_words").lstrip() or word
            words.update(tuple(self.tokenizer.encode(form, False)) for form in (bare, f" {bare}"))
        if sum(map(len, words)) > MAX_BAD_TOKENS:
            raise RequestError(f"`bad_words` may have {MAX_BAD_TOKENS} tokens in all", "bad_words")
        possible = [list(word) for word in words if word and max(word) < self.model.vocab_size]
        request.guide = Guide(grammar or "", possible) if grammar or possible else None
        repeated = {
            "allowed_token_ids": len(params.allowed_token_ids or ()),
            "logit_bias": 2 * len(params.logit_bias or ()),
            "bad_words": sum(map(len, possible)),
            request.guide_field: len(grammar or "") // 16,
        }
        if sum(repeated.values()) * len(request.prompts) * params.n > MAX_REPEATED:
            field = max(repeated, key=repeated.__getitem__)
            raise RequestError(f"`{field}` is too large for so many prompts and choices; split the request", field)
        params.bad_words = params.structured_outputs = None  # a rank needs only the guide

    def _too_long(self, size: str, field: str) -> RequestError:
        limit = f"{self.model.max_len} tokens" + ("" if self.model.pooling else ", output included")
        problem = f"This model's maximum context length is {limit}, but `{field}` has {size}"
        return ContextLengthError(f"{problem} (context_length_exceeded)", field)


def prompts_in(given: str | list[str | int | list[int]], field: str) -> list[Any]:
    """A text, token ids, or a list of either, as a list."""
    kinds = set(map(type, given)) if isinstance(given, list) else set()
    if len(kinds) > 1:
        raise RequestError(f"`{field}` must be a text, token ids, or a list of one of those two", field)
    return list(given) if kinds - {int} else [given]


def check_characters(count: int, field: str) -> None:
    if count > MAX_CHARACTERS:
        raise RequestError(
            f"`{field}` has more than the {MAX_CHARACTERS:,} characters that are tokenized at once", field
        )


def countable(text: str) -> str:
    """A text may be counted even if it does not fit the model, but tokenizing takes memory."""
    check_characters(len(text), "prompt")
    return text


def check_count(sequences: int, field: str) -> None:
    if not 0 < sequences <= MAX_SEQUENCES:
        raise RequestError(f"`{field}` must make from 1 to {MAX_SEQUENCES} sequences, counting `n` for each", field)


def _check_size(value: Any, field: str) -> None:
    try:
        size = len(msgspec.json.encode(value))
    except (TypeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"`{field}` is not JSON: {error}", field) from None
    if size > MAX_SCHEMA_BYTES:
        raise RequestError(f"`{field}` is larger than {MAX_SCHEMA_BYTES >> 20} MiB", field)


def _structure_of(wish: StructuredOutputsParams | None) -> Structure | None:
    if wish is None:
        return None
    _check_size(wish, field := "structured_outputs")
    given = {
        kind: spec for kind, spec in msgspec.structs.asdict(wish).items() if spec is not None and spec is not False
    }
    lenient = given.pop("lenient", False)
    match list(given.items()):
        case [("json_object", _)]:
            return Structure("json", {"type": "object"})
        case [("json", str(text))]:
            return Structure("json", parse_object(text, f"`{field}.json`", field), lenient)
        case [("json" | "regex" | "choice" | "grammar" as kind, spec)]:
            return Structure(kind, spec, lenient)
    problem = f"`{field}` takes exactly one of json, json_object, regex, choice and grammar, not: {', '.join(given)}"
    raise RequestError(problem, field)
