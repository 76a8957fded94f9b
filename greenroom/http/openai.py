"""What OpenAI's dialects have in common."""

import re
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar

import msgspec

from greenroom.errors import GreenroomError, RequestError, checked
from greenroom.frontend.chats import ResponseFormat
from greenroom.frontend.generation import Delta, Scored
from greenroom.frontend.requests import Request
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.http.exchange import Json, StreamingExchange
from greenroom.http.replies import describe_error, encode_json, pre_encoded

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


def make_formatted(make: Callable[[Json], Request], fields: Json, form: ResponseFormat | None, name: str) -> Request:
    """The request, with a response format as its structured outputs. Errors call it `name`, as the client does."""
    if form is None or form.type == "text":
        return make(fields)
    if "structured_outputs" in fields:
        raise RequestError(f"Give `{name}` or `structured_outputs`, not both", name)
    if form.type == "json_object":
        structure: Json = {"json_object": True}
    elif form.named.schema is None:
        raise RequestError(f"`{name}` has no schema", name)
    else:
        structure = {"json": form.named.schema, "lenient": not form.named.strict}
    with renaming("structured_outputs", name):
        request = make(fields | {"structured_outputs": structure})
    if request.guide_field == "structured_outputs":  # its grammar is vetted later
        request.guide_field = name
    return request


@contextmanager
def renaming(field: str, name: str) -> Iterator[None]:
    """An error about a field that a dialect has translated names it as the client sent it."""
    try:
        yield
    except RequestError as error:
        if error.param == field:
            error.param = name
            error.args = (re.sub(rf"`{field}\b[^`]*`", f"`{name}`", str(error)),)
        raise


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
        return make_formatted(self.make_request, fields, delivery.response_format, "response_format")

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
            choice = self.choice(delta)
            if delta.finish_reason:
                choice["stop_reason"] = delta.stop_reason
            if self.delivery.return_token_ids:
                choice["token_ids"] = delta.tokens
            choices.append(choice)
        return {**self._envelope, "choices": choices, **self.extras(deltas)}

    def _usage(self) -> Json:
        prompt, cached, output = self.generation.usage()
        counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


def describe_scores(tokenizer: Tokenizer, scored: Scored, name_of: Any = None) -> msgspec.Raw:
    def entry(token: int, logprob: float) -> Json:
        name = (name_of or tokenizer.token_text)(token)
        return {"token": name, "logprob": logprob, "bytes": list(tokenizer.token_bytes(token))}

    token, _, scores = scored
    alternatives = list(map(entry, scores.top_ids, scores.top_logprobs))
    return pre_encoded(entry(token, scores.logprob) | {"top_logprobs": alternatives})


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % encode_json(content)
