"""POST /v1/completions."""

from typing import Any

import msgspec

from greenroom.errors import RequestError, checked
from greenroom.frontend.generation import Delta, Scored
from greenroom.frontend.requests import Options, Request
from greenroom.http.openai import Exchange


class Fields(msgspec.Struct):
    prompt: str | list[str | int | list[int]]
    add_special_tokens: bool = True


class Completion(Exchange):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def translate(self, fields: dict[str, Any], options: Options) -> Request:
        own, maker = checked(fields, Fields), self.server.requests
        kinds = set(map(type, own.prompt)) if isinstance(own.prompt, list) else set()
        if len(kinds) > 1:
            raise RequestError("`prompt` must be a text, token ids, or a list of one of those two", "prompt")
        prompts: Any = own.prompt if kinds - {int} else [own.prompt]
        return maker.make(prompts, maker.params(fields), options, own.add_special_tokens)

    def content(self, delta: Delta) -> dict[str, Any]:
        content: dict[str, Any] = {"text": delta.text, "logprobs": delta.scored and self._logprobs(delta.scored)}
        if delta.first and self.delivery.return_token_ids:
            content["prompt_token_ids"] = delta.prompt.tokens
        return content

    def _logprobs(self, scored: list[Scored]) -> dict[str, Any]:
        text_of = self.server.tokenizer.token_text
        return {
            "tokens": [text_of(one.token) for one in scored],
            "token_logprobs": [one.logprobs.logprob for one in scored],
            "top_logprobs": [
                dict(zip(map(text_of, scores.top_ids), scores.top_logprobs, strict=True))
                | {text_of(token): scores.logprob}
                for token, _, scores in scored
            ],
            "text_offset": [one.text_offset for one in scored],
        }
