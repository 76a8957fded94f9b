"""A request in progress. All of its state is here, so any rank can take it over."""

import asyncio
import time
from dataclasses import dataclass
from typing import NamedTuple

from greenroom.frontend.detokenizer import Detokenizer, StopScanner
from greenroom.frontend.formats import Parser
from greenroom.frontend.requests import Prompt, Request
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.messages import Extra, FinishReason, Logprobs, Output


class Scored(NamedTuple):
    token: int
    text_offset: int
    logprobs: Logprobs


class Part(NamedTuple):
    """A `formats.Piece`, with the scores of the tokens since the last one."""

    kind: str
    text: str
    scored: list[Scored]


@dataclass(slots=True)
class Delta:
    """What a choice has gained since it was last read. An unstreamed reply is one delta."""

    index: int
    prompt: Prompt
    first: bool
    tokens: list[int]
    scored: list[Scored] | None
    pieces: list[str]
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    extra: Extra | None = None
    parsed: list[Part] | None = None
    called: bool = False  # it has ended, with whole tool calls

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def size(self) -> int:
        """Its tokens, logprobs and a vector's numbers, which the time to write it out follows."""
        scores = (self.extra and self.extra.prompt_logprobs) or ()
        prompt_size = len(scores) * (1 + scores[0].count) if scores else 0
        logprobs = len(self.scored) * (1 + self.scored[0].logprobs.count) if self.scored else 0
        vector_size = len(self.extra.vector) // 4 if self.extra else 0
        return prompt_size + len(self.tokens) + logprobs + vector_size

    @property
    def parts(self) -> list[Part]:
        return [Part("text", self.text, self.scored or [])] if self.parsed is None else self.parsed


class Choice:
    def __init__(self, generation: "Generation", prompt: Prompt, index: int, key: int, seed: int) -> None:
        request, params = generation.request, generation.request.params
        self.generation, self.prompt, self.index, self.id, self.seed = generation, prompt, index, key, seed
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = self.reasoning_tokens = 0
        self.attempt = 0
        self.strikes = self.losses = 0  # since its last progress
        self.lone_crashes = 0
        self.admitted_at = self.first_token_at = self.last_token_at = 0.0
        self._params, self._text_length = params, 0
        self._detokenizer = Detokenizer(generation.tokenizer, prompt.tokens, request.hidden_ids)
        self._parser, self._calls, self._unparted = request.parser and request.parser(), 0, list[Scored]()
        self._stops = StopScanner(params.stop_strings, params.include_stop_str_in_output) if params.stop else None

    def note_admission(self, output: Output) -> None:
        if self.index % self._params.n == 0:  # a prompt counts once
            self.generation.cached_tokens += output.cached_tokens - self.cached_tokens
        self.cached_tokens, self.admitted_at = output.cached_tokens, self.generation.arrived_at + output.queued

    def extend(self, output: Output) -> None:
        """Take in the tokens that it does not have yet, up to a stop string."""
        delta = self.generation.unread.get(self.index)
        if delta is None:
            scored: list[Scored] | None = None if self._params.logprobs is None else []
            delta = self.generation.unread[self.index] = Delta(self.index, self.prompt, not self.tokens, [], scored, [])
            delta.extra = output.extra
        if self.generation.request.silent:
            self.finish_reason = delta.finish_reason = "length"
            return
        for position in range(len(self.tokens) - output.offset, len(output.tokens)):
            token = output.tokens[position]
            finish = output.finish if position == len(output.tokens) - 1 else None
            self.tokens.append(token)
            delta.tokens.append(token)
            self.generation.output_tokens += 1
            self.generation.unread_tokens += 1
            if delta.scored is not None and output.logprobs:
                delta.scored.append(Scored(token, self._text_length, output.logprobs[position]))
            text, stop = self._text_of(token, finish)
            delta.pieces.append(text)
            if stop or finish:
                self.finish_reason = delta.finish_reason = "stop" if stop else finish
                asked_for = finish == "stop" and token in (self._params.stop_token_ids or ())
                delta.stop_reason = stop or (token if asked_for else None)
            if self._parser:
                self._parse(self._parser, text, delta)
            if self.finish_reason:
                return

    def _parse(self, parser: Parser, text: str, delta: Delta) -> None:
        pieces = parser.push(text) + parser.finish() if self.finish_reason else parser.push(text)
        delta.parsed = delta.parsed or []
        self._unparted += delta.scored[-1:] if delta.scored else ()
        for kind, piece in pieces:
            if kind == "call" and self._calls and self.generation.request.single_call:
                self.finish_reason, delta.finish_reason, delta.stop_reason, delta.called = "stop", "stop", None, True
                return
            self._calls += kind == "call"
            if kind == "reasoning":
                self.reasoning_tokens = len(self.tokens)
            delta.parsed.append(Part(kind, piece, self._unparted))
            self._unparted = []
        if self.finish_reason and parser.broken_off:
            self.finish_reason = delta.finish_reason = "length"  # whatever cut it, the call must not look whole
        delta.called = self.finish_reason == "stop" and self._calls > 0

    def _text_of(self, token: int, finish: FinishReason | None) -> tuple[str, str | None]:
        hidden = finish == "stop" and not self._params.include_stop_str_in_output
        text = "" if hidden else self._detokenizer.push(token)
        if finish:
            text += self._detokenizer.flush()
        self._text_length += len(text)
        if not self._stops:
            return text, None
        text, stop = self._stops.push(text, armed=len(self.tokens) > self._params.min_tokens)
        return text + self._stops.held if finish else text, stop


class Generation:
    def __init__(self, request: Request, tokenizer: Tokenizer, streamed: bool) -> None:
        self.request, self.tokenizer, self.streamed = request, tokenizer, streamed
        self.arrived_at = self.woken_at = self.heeded_at = time.monotonic()
        self.choices: list[Choice] = []
        self.unread: dict[int, Delta] = {}
        self.unfinished = len(request.prompts) * request.params.n
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in request.prompts)
        self.cached_tokens = self.output_tokens = 0
        self.unread_tokens = 0
        self.token_size = 1 if request.params.logprobs is None else 2 + request.params.logprobs  # see `Delta.size`
        self.error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def done(self) -> bool:
        return not (self.unfinished or self.unread)

    @property
    def unread_values(self) -> int:
        return self.unread_tokens * self.token_size

    async def read(self) -> list[Delta]:
        """Wait for news: any if streamed, else the end. A stream that is silent for long gets an empty list."""
        if self.unfinished and not self.error and not (self.streamed and self.unread):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self.error and not (self.streamed and self.unread):
            raise self.error
        unread, self.unread = self.unread, {}
        self.unread_tokens = 0
        return [unread[index] for index in sorted(unread)]

    def wake(self, now: float) -> None:
        self.woken_at = now
        if self._waiter and not self._waiter.done():
            self.heeded_at = now
            self._waiter.set_result(None)

    def usage(self) -> tuple[int, int, int]:
        return self.prompt_tokens, self.cached_tokens, self.output_tokens
