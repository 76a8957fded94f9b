"""The offline interface."""

import asyncio
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import msgspec
import rich.progress
from rich.console import Console

from greenroom.config import EngineConfig
from greenroom.errors import RequestError, UnavailableError, checked
from greenroom.frontend.embedded import EmbeddedEngine
from greenroom.frontend.outputs import CompletionOutput, RequestMetrics, RequestOutput
from greenroom.frontend.requests import Options, Request
from greenroom.frontend.tokenizer import Chat
from greenroom.sampling import SamplingParams

T = TypeVar("T")
PromptLike = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class PromptFields(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str | None = None
    prompt_token_ids: list[int] | None = None
    cache_salt: str | None = None


class LLM:
    """Runs a model on the same actors as `greenroom serve`, whose engine flags are its keywords."""

    def __init__(self, model: Any, **settings: Any) -> None:
        self._config = EngineConfig.of({"model": model, **settings})
        engine = EmbeddedEngine(self._config)
        self._frontend, self._close = engine.frontend, weakref.finalize(self, engine.close)
        self._request_ids = itertools.count()

    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt: a text, token ids, or a dict with `prompt` or `prompt_token_ids`."""
        many: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if many and isinstance(many[0], int):
            many = [many]
        return self._run([_fields_of(prompt) for prompt in many], sampling_params, priority, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several."""
        several = bool(messages) and isinstance(messages, list | tuple) and isinstance(messages[0], list | tuple)
        shape = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        chats = [checked({"messages": one, **shape}, Chat) for one in (messages if several else [messages])]
        prompts = [PromptFields(*self._frontend.requests.encode_chat(chat)) for chat in chats]
        return self._run(prompts, sampling_params, None, use_tqdm)

    def get_tokenizer(self) -> Any:
        return self._frontend.tokenizer.pretrained

    def close(self) -> None:
        """Stop the engine now, rather than when this object or its process goes."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, prompts: list[PromptFields], params: Params, priority: Sequence[int] | None, show: bool
    ) -> list[RequestOutput]:
        maker, requests = self._frontend.requests, []
        each = zip(
            prompts, _each(params, prompts, "sampling_params"), _each(priority or 0, prompts, "priority"), strict=True
        )
        for prompt, own, urgency in each:  # all are checked before any starts
            if not isinstance(own, SamplingParams | None):
                raise RequestError(f"`sampling_params` takes SamplingParams, not {type(own).__name__}")
            options = checked({"priority": urgency, "cache_salt": prompt.cache_salt}, Options)
            content = (prompt.prompt or "") if prompt.prompt_token_ids is None else prompt.prompt_token_ids
            requests.append(maker.make([content], maker.params(msgspec.structs.asdict(own) if own else {}), options))
        if self._frontend.loop.is_closed():
            raise UnavailableError(self._frontend.roster.stop_reason)
        columns = *rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn()
        with rich.progress.Progress(*columns, console=Console(stderr=True), disable=not show) as progress:
            bar = progress.add_task("Generating", total=len(requests))
            work = self._complete_all(requests, [prompt.prompt for prompt in prompts], lambda: progress.advance(bar))
            future = asyncio.run_coroutine_threadsafe(work, self._frontend.loop)
            try:
                return future.result()
            finally:
                future.cancel()  # on Ctrl-C

    async def _complete_all(
        self, requests: list[Request], texts: list[str | None], advance: Callable[[], None]
    ) -> list[RequestOutput]:
        async def work() -> None:
            for index in queue:
                outputs[index] = await self._complete(ids[index], requests[index], texts[index])
                advance()

        ids, outputs = [str(next(self._request_ids)) for _ in requests], dict[int, RequestOutput]()
        queue = iter(sorted(range(len(requests)), key=lambda index: requests[index].options.priority))
        # Enough to keep every rank's queue filled; the rest are routed as ranks get through their share.
        window = 2 * self._config.max_num_seqs * self._config.data_parallel_size
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(window, len(requests))):
                    group.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [outputs[index] for index in range(len(requests))]

    async def _complete(self, request_id: str, request: Request, text: str | None) -> RequestOutput:
        with self._frontend.generate(request, streamed=False) as generation:
            outputs = [CompletionOutput.of(delta, generation.tokenizer) for delta in await generation.read()]
            first = generation.choices[0]
            metrics = RequestMetrics(generation.arrived_at, first.first_token_at, generation.woken_at)
            return RequestOutput(request_id, text, first.prompt.tokens, outputs, first.cached_tokens, metrics)


def _fields_of(prompt: Any) -> PromptFields:
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    return checked(prompt, PromptFields)


def _each(values: T | Sequence[T], prompts: list[PromptFields], name: str) -> Sequence[T]:
    if not isinstance(values, Sequence):
        return [values] * len(prompts)
    if len(values) != len(prompts):
        raise RequestError(f"`{name}` has {len(values)} items for {len(prompts)} prompts", name)
    return values
