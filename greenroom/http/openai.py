"""What OpenAI's dialects have in common."""

import time
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from greenroom.errors import GreenroomError, RequestError, checked
from greenroom.frontend.generation import Delta, Scored
from greenroom.frontend.requests import Request
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.http.exchange import Json, StreamingExchange
from greenroom.http.replies import describe_error, encode_json

UNSUPPORTED: dict[str, list[Any]] = {
    "audio": [],
    "best_of": [1],
    "chat_template": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "kv_transfer_params": [{}],
    "logits_processors": [[]],
    "modalities": [["text"]],
    "moderation": [],
    "prompt_embeds": [],
    "repetition_detection": [],
    "structural_tag": [],
    "suffix": [""],
    "thinking_token_budget": [],
    "use_beam_search": [False],
    "web_search_options": [],
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(msgspec.Struct, kw_only=True):
    schema: Json | None = None
    strict: bool | None = None


class ResponseFormat(NamedSchema):
    """Responses and Messages have the schema at this level."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def apply(self, fields: Json, name: str) -> None:
        """Put it into `fields` as structured outputs."""
        named = self.json_schema or self
        if self.type == "text":
            return
        if "structured_outputs" in fields:
            raise RequestError(f"Give `{name}` or `structured_outputs`, not both", name)
        if self.type == "json_schema" and named.schema is None:
            raise RequestError(f"`{name}` has no schema", name)
        schema = {"json": named.schema, "lenient": not named.strict}
        fields["structured_outputs"] = schema if self.type == "json_schema" else {"json_object": True}


class Delivery(msgspec.Struct):
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: Annotated[str, msgspec.Meta(max_length=256)] = ""


class ChoicesExchange(StreamingExchange):
    """Completions and chat completions, whose replies and chunks are lists of choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def translate(self, fields: Json) -> Request:
        self.delivery = delivery = checked(fields, Delivery)
        self.streamed, options = delivery.stream, delivery.stream_options
        self._with_usage = options.include_usage and options.continuous_usage_stats
        self._envelope = {
            "id": self.id_prefix + (self.given_id or delivery.request_id or self.request_id),
            "object": self.chunk_object if delivery.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.model,
        }
        if delivery.stream and fields.get("prompt_logprobs"):
            raise RequestError("`prompt_logprobs` cannot be streamed", "prompt_logprobs")
        if delivery.response_format:
            delivery.response_format.apply(fields, "response_format")
        request = self.make_request(fields)
        if delivery.response_format and request.guide_field == "structured_outputs":
            request.guide_field = "response_format"
        return request

    @abstractmethod
    def make_request(self, fields: Json) -> Request: ...

    @abstractmethod
    def choice(self, delta: Delta) -> Json: ...

    def extras(self, deltas: list[Delta]) -> Json:
        """The dialect's own part of a reply or a chunk."""
        return {}

    def whole(self, deltas: list[Delta]) -> Json:
        return self._reply(deltas) | self._usage()

    def events(self, delta: Delta) -> bytes:
        chunk = self._reply([delta])
        return _event(chunk | self._usage() if self._with_usage else chunk)

    def ending(self, error: GreenroomError | None) -> bytes:
        last = b""
        if error:
            last = _event(describe_error(error))
        elif self.delivery.stream_options.include_usage:
            last = _event(self._envelope | {"choices": []} | self._usage())
        return last + b"data: [DONE]\n\n"

    def token_name(self, token: int) -> str:
        return (
            f"token_id:{token}" if self.delivery.return_tokens_as_token_ids else self.maker.tokenizer.token_text(token)
        )

    def _reply(self, deltas: list[Delta]) -> Json:
        choices = []
        for delta in deltas:
            choices.append(choice := self.choice(delta))
            if delta.finish_reason:
                choice["stop_reason"] = delta.stop_reason
            if self.delivery.return_token_ids:
                choice["token_ids"] = delta.tokens
        return {**self._envelope, "choices": choices, **self.extras(deltas)}

    def _usage(self) -> Json:
        prompt, cached, output = self.generation.usage()
        counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


def describe_scores(tokenizer: Tokenizer, scored: Scored, name_of: Any = None) -> Json:
    def entry(token: int, logprob: float) -> Json:
        name = (name_of or tokenizer.token_text)(token)
        return {"token": name, "logprob": logprob, "bytes": list(tokenizer.token_bytes(token))}

    token, _, scores = scored
    return entry(token, scores.logprob) | {"top_logprobs": list(map(entry, scores.top_ids, scores.top_logprobs))}


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % encode_json(content)
