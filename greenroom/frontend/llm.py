"""The offline interface."""

import copy
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from typing import Any, Self, TypeVar

import msgspec

from greenroom.config import EngineConfig
from greenroom.errors import RequestError, checked
from greenroom.frontend.chats import Chat
from greenroom.frontend.embedded import EmbeddedEngine
from greenroom.frontend.generation import Delta, Generation
from greenroom.frontend.outputs import (
    CompletionOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
    prompt_logprobs_of,
)
from greenroom.frontend.requests import Options, Request
from greenroom.frontend.vectors import Task, VectorJob, check_pairs
from greenroom.jobs import progress_bar, work_through
from greenroom.sampling import LoRARequest, PoolingParams, SamplingParams

T = TypeVar("T")
PromptLike = str | Sequence[int] | Mapping[str, Any]
Prompts = PromptLike | Sequence[PromptLike]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
POOLED_TOGETHER = 64


class PromptFields(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str | None = None
    prompt_token_ids: list[int] | None = None
    cache_salt: str | None = None

    @property
    def content(self) -> str | list[int]:
        return (self.prompt or "") if self.prompt_token_ids is None else self.prompt_token_ids


class LLM:
    """Runs a model on the same actors as `greenroom serve`, whose engine flags are its keywords."""

    def __init__(self, model: Any, **settings: Any) -> None:
        # Unlike a server, a script gives the same results each time, unless it passes `seed=None`.
        self._config = EngineConfig.of({"model": model, "seed": 0, **settings})
        self._engine = EmbeddedEngine(self._config)
        self._frontend, self._close = self._engine.frontend, weakref.finalize(self, self._engine.close)
        self._request_ids = itertools.count()

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Complete each prompt: a text, token ids, or a dict with `prompt` or `prompt_token_ids`."""
        maker, fields, jobs = self._frontend.requests, _fields_of_all(prompts), []
        each = zip(
            fields,
            _each(sampling_params, fields, "sampling_params"),
            _each(priority or 0, fields, "priority"),
            self._adapters(lora_request, fields),
            strict=True,
        )
        for prompt, params, urgency, adapter in each:  # all are checked before any starts
            options = checked({"priority": urgency, "cache_salt": prompt.cache_salt, "adapter": adapter}, Options)
            jobs.append((prompt.prompt, maker.complete([prompt.content], self._params(params), options)))
        return self._generate(jobs, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several. The text is the model's own, with any tool calls in it."""
        several = bool(messages) and isinstance(messages, list | tuple) and isinstance(messages[0], list | tuple)
        shape = {
            "tools": tools or [],
            "chat_template_kwargs": chat_template_kwargs or {},
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        chats = [checked({"messages": one, **shape}, Chat) for one in (messages if several else [messages])]
        each = zip(
            chats, _each(sampling_params, chats, "sampling_params"), self._adapters(lora_request, chats), strict=True
        )
        maker = self._frontend.requests
        jobs = [maker.chat(chat, self._params(own), Options(adapter=adapter), False) for chat, own, adapter in each]
        return self._generate(jobs, use_tqdm)

    def embed(
        self, prompts: Prompts, *, use_tqdm: bool = True, pooling_params: PoolingParams | None = None, **params: Any
    ) -> list[PoolingRequestOutput]:
        """Each has `outputs.embedding`. The fields of `PoolingParams` may be given as keywords too."""
        return self._pool("embed", prompts, _pooling_params(pooling_params, params), use_tqdm)

    def classify(
        self, prompts: Prompts, *, use_tqdm: bool = True, pooling_params: PoolingParams | None = None, **params: Any
    ) -> list[PoolingRequestOutput]:
        """Each has `outputs.probs`."""
        return self._pool("classify", prompts, _pooling_params(pooling_params, params), use_tqdm)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        **params: Any,
    ) -> list[PoolingRequestOutput]:
        """Score each document against one query, or against its own. Each result has `outputs.score`."""
        own, maker, jobs = _pooling_params(pooling_params, params), self._frontend.requests, []
        firsts, seconds = (checked([one] if isinstance(one, str) else one, list[str]) for one in (queries, documents))
        check_pairs(firsts, seconds, "documents")
        for at in range(0, len(seconds), POOLED_TOGETHER):
            job, part = VectorJob(maker, "score", own, Options()), slice(at, at + POOLED_TOGETHER)
            jobs.append((job, job.score_request(firsts[part] if firsts[1:] else firsts, seconds[part], "documents")))
        results = self._run([request for _, request in jobs], lambda _, deltas: deltas, "Scoring", use_tqdm)
        return [
            self._pooled([score], delta)
            for scores, deltas in zip(map(VectorJob.scores, [job for job, _ in jobs], results), results, strict=True)
            for score, delta in zip(scores, deltas[-len(scores) :], strict=True)
        ]

    def get_tokenizer(self) -> Any:
        return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """Not the engine's own, since transformers leaves a call's truncation and padding switched on."""
        return copy.deepcopy(self._frontend.tokenizer.pretrained)

    def close(self) -> None:
        """Stop the engine now, rather than when this object or its process goes."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _adapters(self, given: Any, prompts: list[Any]) -> list[str]:
        """Each prompt's adapter's digest. An engine keeps those that it has read for as long as it lives."""
        shelf, each, files = self._frontend.adapters, _each(given, prompts, "lora_request"), {None: ""}
        if not all(isinstance(wish, LoRARequest | None) for wish in each):
            raise RequestError("`lora_request` takes a LoRARequest, or one for each prompt", "lora_request")
        for wish in set(each) - {None}:
            name = sha256(repr(wish).encode()).hexdigest() if wish.lora_path else wish.lora_name
            if wish.lora_path and not shelf.find(name):
                shelf.load(name, os.fspath(wish.lora_path), replace=True)
            if not (file := shelf.find(name)):
                raise RequestError(f"There is no adapter `{name}` in lora_modules; give its path", "lora_request")
            files[wish] = file
        return [files[wish] for wish in each]

    def _params(self, params: Any) -> SamplingParams:
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"`sampling_params` takes SamplingParams, not {type(params).__name__}")
        return self._frontend.requests.params(_plain(msgspec.structs.asdict(params)) if params else {})

    def _generate(self, jobs: Sequence[tuple[str | None, Request]], show: bool) -> list[RequestOutput]:
        def output_of(generation: Generation, deltas: list[Delta]) -> RequestOutput:
            first, tokenizer = generation.choices[0], generation.tokenizer
            metrics = RequestMetrics(generation.arrived_at, first.first_token_at, generation.woken_at)
            outputs = [CompletionOutput.of(delta, tokenizer) for delta in deltas]
            scores = prompt_logprobs_of(deltas[0], tokenizer)
            tokens = list(first.prompt.tokens)
            return RequestOutput("", None, tokens, outputs, first.cached_tokens, metrics, scores)

        outputs = self._run([request for _, request in jobs], output_of, "Generating", show)
        for output, (text, _) in zip(outputs, jobs, strict=True):
            output.request_id, output.prompt = str(next(self._request_ids)), text
        return outputs

    def _pool(self, task: Task, prompts: Prompts, params: PoolingParams, show: bool) -> list[PoolingRequestOutput]:
        job = VectorJob(self._frontend.requests, task, params, Options())
        inputs = [prompt.content for prompt in _fields_of_all(prompts)]
        requests = [
            job.request(inputs[at : at + POOLED_TOGETHER], "prompts") for at in range(0, len(inputs), POOLED_TOGETHER)
        ]
        return [
            self._pooled(vector, delta)
            for deltas in self._run(requests, lambda _, deltas: deltas, "Encoding", show)
            for vector, delta in zip(job.vectors(deltas).tolist(), deltas, strict=True)
        ]

    def _pooled(self, data: list[float], delta: Delta) -> PoolingRequestOutput:
        tokens = [token % self._frontend.model.vocab_size for token in delta.prompt.tokens]
        return PoolingRequestOutput(str(next(self._request_ids)), PoolingOutput(data), tokens)

    def _run(
        self, requests: list[Request], finish: Callable[[Generation, list[Delta]], T], label: str, show: bool
    ) -> list[T]:
        def finish_one(generation: Generation, deltas: list[Delta]) -> T:
            advance(len(generation.request.prompts))
            return finish(generation, deltas)

        with progress_bar(label, sum(len(request.prompts) for request in requests), show=show) as advance:
            return self._engine.call(lambda: self._run_all(requests, finish_one))

    async def _run_all(self, requests: list[Request], finish: Callable[[Generation, list[Delta]], T]) -> list[T]:
        async def work(index: int) -> None:
            with self._frontend.generate(requests[index], streamed=False) as generation:
                outputs[index] = finish(generation, await generation.read())

        for request in requests:
            await self._frontend.vet(request)
        order, outputs = sorted(range(len(requests)), key=lambda at: requests[at].options.priority), dict[int, T]()
        await work_through(order, work, 1 + self._config.offline_window // len(requests[0].prompts) if requests else 0)
        return [outputs[index] for index in range(len(requests))]


def _plain(value: Any) -> Any:
    """As built-in types, so that all of it is checked, and numpy's and torch's numbers are taken."""

    def convert(other: Any) -> Any:
        if not (isinstance(other, Mapping) or hasattr(other, "tolist")):
            raise RequestError(f"A prompt or a parameter cannot be of the type {type(other).__name__}")
        return dict(other) if isinstance(other, Mapping) else other.tolist()

    return msgspec.to_builtins(value, enc_hook=convert)


def _fields_of_all(prompts: Any) -> list[PromptFields]:
    def as_mapping(prompt: Any) -> Mapping[str, Any]:
        return (
            prompt
            if isinstance(prompt, Mapping)
            else {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        )

    many = _plain([prompts] if isinstance(prompts, str | Mapping) else list(prompts))
    return [
        checked(as_mapping(prompt), PromptFields) for prompt in ([many] if many and isinstance(many[0], int) else many)
    ]


def _pooling_params(params: PoolingParams | None, keywords: dict[str, Any]) -> PoolingParams:
    if unknown := keywords.keys() - set(PoolingParams.__struct_fields__):
        raise RequestError(f"There is no pooling parameter {min(unknown)}")
    return checked((msgspec.structs.asdict(params) if params else {}) | keywords, PoolingParams)


def _each(values: T | Sequence[T], prompts: list[Any], name: str) -> Sequence[T]:
    if not isinstance(values, Sequence):
        return [values] * len(prompts)
    if len(values) != len(prompts):
        raise RequestError(f"`{name}` has {len(values)} items for {len(prompts)} prompts", name)
    return values
