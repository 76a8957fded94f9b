"""Reading JSON bodies, and writing JSON and errors."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from greenroom.errors import GreenroomError, RequestError, UnavailableError, parse_object
from greenroom.frontend.generation import Delta
from greenroom.frontend.outputs import prompt_logprobs_in
from greenroom.frontend.requests import ContextLengthError
from greenroom.frontend.tokenizer import Tokenizer

MAX_BODY_BYTES = 32 << 20
CHUNK_BYTES = 256 << 10
ITEMS_AT_ONCE = 256
ERROR_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}

encode_json = msgspec.json.Encoder(enc_hook=lambda numbers: numbers.tolist()).encode


def pre_encoded(part: Any) -> msgspec.Raw:
    """A part of a large reply. As bytes it takes a tenth of the memory."""
    return msgspec.Raw(encode_json(part))


def json_chunks(content: Any) -> list[bytes]:
    """A large reply. Encoding it in one call, or joining these, would hold the GIL for long."""
    chunks = []
    pending = bytearray()
    for piece in _json_pieces(content):
        pending += piece
        if len(pending) >= CHUNK_BYTES:
            chunks.append(bytes(pending))
            pending.clear()
    return [*chunks, bytes(pending)]


def _json_pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", encode_json(str(key)))
            yield from _json_pieces(item)
        yield b"}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _json_pieces(item)
        yield b"]"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), ITEMS_AT_ONCE):
            yield b"," if start else b"["
            yield encode_json(value[start : start + ITEMS_AT_ONCE])[1:-1]
        yield b"]"
    else:
        yield encode_json(value)


def encoded_prompt_logprobs(delta: Delta, tokenizer: Tokenizer) -> list[msgspec.Raw] | None:
    entries = prompt_logprobs_in(delta, tokenizer)
    return None if entries is None else list(map(pre_encoded, entries))


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode_json(content)


async def read_body(
    request: Request, patience: float, note_growth: Callable[[int], None] = lambda _: None
) -> bytearray:
    too_large = RequestError(f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(patience):
            async for chunk in request.stream():
                note_growth(len(chunk))
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise RequestError(f"The request body did not arrive within {patience:g} s", status=408) from None
    return body


def parse_fields(body: bytearray) -> dict[str, Any]:
    """The body's fields. One that is null counts as absent, and 4.0 is a whole number."""
    fields = parse_object(body.removeprefix(b"\xef\xbb\xbf"), "The request body")
    return {
        name: int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
        for name, value in fields.items()
        if value is not None
    }


def status_of(error: Exception) -> int:
    if isinstance(error, RequestError):
        return error.status
    if isinstance(error, HTTPException):
        return error.status_code
    return 503 if isinstance(error, UnavailableError) else 500


def describe_error(error: Exception) -> dict[str, Any]:
    status = status_of(error)
    message = str(error)
    if isinstance(error, HTTPException):
        message = error.detail
    elif not isinstance(error, GreenroomError):
        message = "Internal error; the server's log has the details"
    details = {
        "message": message,
        "type": ERROR_TYPES.get(status, "BadRequestError"),
        "param": error.param if isinstance(error, RequestError) else None,
        "code": status,
    }
    return {"error": details}


def describe_for_anthropic(error: Exception) -> dict[str, Any]:
    message = describe_error(error)["error"]["message"]
    if isinstance(error, ContextLengthError):
        message = f"prompt is too long: {message}"  # the words that Anthropic's clients look for
    kind = ANTHROPIC_TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


async def error_response(request: Request, error: Exception) -> Response:
    status = status_of(error)
    is_anthropic = request.scope["path"].startswith("/v1/messages")
    body = describe_for_anthropic(error) if is_anthropic else describe_error(error)
    # The OpenAI SDK would send a request that has killed ranks twice more.
    headers = {503: {"Retry-After": "1"}, 500: {"x-should-retry": "false"}}.get(status, getattr(error, "headers", None))
    return JsonResponse(body, status, headers)
