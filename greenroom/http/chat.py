"""POST /v1/chat/completions."""

from collections import Counter

from greenroom.errors import RequestError, checked
from greenroom.frontend.chats import Chat, new_call_id
from greenroom.frontend.generation import Delta, Part
from greenroom.frontend.requests import Request
from greenroom.http.exchange import Json
from greenroom.http.openai import UNSUPPORTED, ChoicesExchange, describe_scores
from greenroom.http.replies import encoded_prompt_logprobs
from greenroom.sampling import Count, TokenLimit


class Fields(Chat):
    logprobs: bool = False
    top_logprobs: Count = 0
    max_completion_tokens: TokenLimit | None = None
    include_reasoning: bool = True


class ChatCompletion(ChoicesExchange):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    unsupported = UNSUPPORTED | {"echo": [False]}

    def make_request(self, fields: Json) -> Request:
        own = checked(fields, Fields)
        if own.top_logprobs and not own.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        fields["logprobs"] = own.top_logprobs if own.logprobs else None
        if own.max_completion_tokens:
            fields["max_tokens"] = own.max_completion_tokens
        self._with_reasoning, self._calls = own.include_reasoning, Counter[int]()  # by choice
        return self.maker.chat(own, self.maker.params(fields, max_tokens=None), self.options)[1]

    def choice(self, delta: Delta) -> Json:
        message = {"content": delta.text} if delta.parsed is None else self._message(delta.index, delta.parsed)
        if delta.first:
            message["role"] = "assistant"
        tokenizer = self.maker.tokenizer
        scores = delta.scored and {
            "content": [describe_scores(tokenizer, one, self.token_name) for one in delta.scored]
        }
        return {
            "index": delta.index,
            "delta" if self.streamed else "message": message,
            "logprobs": scores,
            "finish_reason": "tool_calls" if delta.called else delta.finish_reason,
        }

    def extras(self, deltas: list[Delta]) -> Json:
        extras, first = Json(), deltas[0]
        if first.first and self.delivery.return_token_ids:
            extras["prompt_token_ids"] = first.prompt.tokens
        if first.extra:
            extras["prompt_logprobs"] = encoded_prompt_logprobs(first, self.maker.tokenizer)
        return extras

    def _message(self, index: int, parts: list[Part]) -> Json:
        texts, calls = {"text": "", "reasoning": ""}, list[Json]()
        for kind, text, _ in parts:
            if kind == "call":
                calls.append({"id": new_call_id(), "type": "function", "function": {"name": text, "arguments": ""}})
                self._calls[index] += 1
            elif kind == "arguments":
                calls = calls or [{"function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
            else:
                texts[kind] += text
            if calls and self.streamed:
                calls[-1]["index"] = self._calls[index] - 1
        message: Json = {"content": texts["text"] or (None if calls or texts["reasoning"] else "")}
        if texts["reasoning"] and self._with_reasoning:
            message["reasoning"] = texts["reasoning"]
        return message | {"tool_calls": calls} if calls else message
