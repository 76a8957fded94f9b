"""POST /v1/chat/completions."""

from typing import Any

from greenroom.errors import RequestError, checked
from greenroom.frontend.generation import Delta, Scored
from greenroom.frontend.requests import Options, Request
from greenroom.frontend.tokenizer import Chat
from greenroom.http.openai import Exchange
from greenroom.sampling import Count, TokenLimit


class Fields(Chat):
    logprobs: bool = False
    top_logprobs: Count = 0
    max_completion_tokens: TokenLimit | None = None


class ChatCompletion(Exchange):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def translate(self, fields: dict[str, Any], options: Options) -> Request:
        own, maker = checked(fields, Fields), self.server.requests
        if own.top_logprobs and not own.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        fields["logprobs"] = own.top_logprobs if own.logprobs else None
        if own.max_completion_tokens:
            fields["max_tokens"] = own.max_completion_tokens
        params = maker.params(fields, max_tokens=None)
        return maker.make([maker.encode_chat(own)[1]], params, options, field="messages")

    def content(self, delta: Delta) -> dict[str, Any]:
        message = {"role": "assistant", "content": delta.text} if delta.first else {"content": delta.text}
        logprobs = delta.scored and {"content": [self._logprobs(scored) for scored in delta.scored]}
        return {"delta" if self.delivery.stream else "message": message, "logprobs": logprobs}

    def extras(self, deltas: list[Delta]) -> dict[str, Any]:
        wanted = deltas[0].first and self.delivery.return_token_ids
        return {"prompt_token_ids": deltas[0].prompt.tokens} if wanted else {}

    def _logprobs(self, scored: Scored) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {
                "token": tokenizer.token_text(token),
                "logprob": logprob,
                "bytes": list(tokenizer.token_bytes(token)),
            }

        tokenizer, scores = self.server.tokenizer, scored.logprobs
        return entry(scored.token, scores.logprob) | {
            "top_logprobs": list(map(entry, scores.top_ids, scores.top_logprobs))
        }
