"""POST /v1/completions."""

import itertools
from typing import Any

import msgspec

from greenroom.errors import checked
from greenroom.frontend.abandonment import stop_if_abandoned
from greenroom.frontend.generation import Delta, Scored
from greenroom.frontend.requests import Request, check_count, prompts_in
from greenroom.http.exchange import Json
from greenroom.http.openai import UNSUPPORTED, ChoicesExchange
from greenroom.http.replies import encoded_prompt_logprobs, pre_encoded


class Fields(msgspec.Struct):
    prompt: str | list[Any]  # each is checked by itself: all at once would hold the GIL for long
    add_special_tokens: bool = True
    echo: bool = False
    max_tokens: int | None = None


class OnePrompt(msgspec.Struct):
    prompt: str | list[int]


class Completion(ChoicesExchange):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    unsupported = UNSUPPORTED | {"tools": [[]]}

    def make_request(self, fields: Json) -> Request:
        own = checked(fields, Fields)
        given = prompts_in(own.prompt, "prompt")
        check_count(len(given), "prompt")
        prompts = [checked({"prompt": one}, OnePrompt).prompt for one in given]
        self._with_prompt_logprobs = "prompt_logprobs" in fields
        silent = own.max_tokens == 0 and (own.echo or self._with_prompt_logprobs)
        params = self.maker.params(fields | {"max_tokens": 1} if silent else fields)
        if own.echo and params.logprobs is not None:
            params.prompt_logprobs = max(params.logprobs, params.prompt_logprobs or 0)
        request = self.maker.complete(prompts, params, self.options, own.add_special_tokens)
        request.silent = silent
        self._echoes: list[str] = []  # by choice
        for echo, prompt in zip(prompts, request.prompts, strict=True) if own.echo else ():
            if isinstance(echo, list) or params.truncate_prompt_tokens:
                (echo,) = self.maker.tokenizer.backend.decode_batch([prompt.tokens.tolist()], False)
            self._echoes += [echo] * params.n
        return request

    def values_per_prompt_token(self) -> int:
        return super().values_per_prompt_token() + bool(self._echoes) + self.delivery.return_token_ids

    def choice(self, delta: Delta) -> Json:
        stop_if_abandoned()
        echo = self._echoes[delta.index] if self._echoes else ""
        logprobs = None if delta.scored is None else self._logprobs(delta.scored, len(echo))
        choice = {"index": delta.index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        if delta.first:
            choice["text"] = echo + delta.text
            if self._echoes and logprobs:
                choice["logprobs"] = {key: own + logprobs[key] for key, own in self._echoed_logprobs(delta).items()}
            if self._with_prompt_logprobs:
                choice["prompt_logprobs"] = encoded_prompt_logprobs(delta, self.maker.tokenizer)
            if self.delivery.return_token_ids:
                choice["prompt_token_ids"] = delta.prompt.tokens
        return choice

    def _echoed_logprobs(self, delta: Delta) -> Json:
        (first, *rest), tokenizer = delta.prompt.tokens, self.maker.tokenizer
        lengths = [sum(byte & 0xC0 != 0x80 for byte in tokenizer.token_bytes(token)) for token in delta.prompt.tokens]
        added = max(0, sum(lengths) - len(self._echoes[delta.index]))  # by the tokenizer, ahead of the text
        offsets = (max(0, end - added) for end in itertools.accumulate(lengths))
        later = self._logprobs(list(map(Scored, rest, offsets, (delta.extra and delta.extra.prompt_logprobs) or ())), 0)
        head = {"tokens": self.token_name(first), "token_logprobs": None, "top_logprobs": None, "text_offset": 0}
        return {key: [head[key], *values] for key, values in later.items()}

    def _logprobs(self, scored: list[Scored], offset: int) -> Json:
        def top_logprobs(one: Scored) -> msgspec.Raw:
            scores = one.logprobs
            likeliest = dict(zip(map(name_of, scores.top_ids[:count]), scores.top_logprobs, strict=False))
            return pre_encoded(likeliest | {name_of(one.token): scores.logprob})

        name_of = self.token_name
        count = self.generation.request.params.logprobs
        return {
            "tokens": [name_of(one.token) for one in scored],
            "token_logprobs": [one.logprobs.logprob for one in scored],
            "top_logprobs": [top_logprobs(one) for one in scored],
            "text_offset": [offset + one.text_offset for one in scored],
        }
