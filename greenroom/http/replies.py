"""Reading JSON bodies, and writing JSON and errors."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from greenroom.errors import GreenroomError, RequestError, UnavailableError, parse_object

MAX_BODY_BYTES = 32 << 20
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

encode_json = msgspec.json.Encoder().encode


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


def describe_error(error: Exception) -> dict[str, Any]:
    status, message, param = 500, str(error), None
    if isinstance(error, RequestError):
        status, param = error.status, error.param
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, UnavailableError):
        status = 503
    elif not isinstance(error, GreenroomError):
        message = "Internal error; the server's log has the details"
    kind = ERROR_TYPES.get(status, "BadRequestError")
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def describe_for_anthropic(error: Exception) -> dict[str, Any]:
    details = describe_error(error)["error"]
    kind = ANTHROPIC_TYPES.get(details["code"], "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": details["message"]}}


async def error_response(request: Request, error: Exception) -> Response:
    body = describe_error(error)
    status = body["error"]["code"]
    if request.scope["path"].startswith("/v1/messages"):
        body = describe_for_anthropic(error)
    # The OpenAI SDK would send a request that has killed ranks twice more.
    headers = {503: {"Retry-After": "1"}, 500: {"x-should-retry": "false"}}.get(status, getattr(error, "headers", None))
    return JsonResponse(body, status, headers)
