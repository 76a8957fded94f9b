"""What the commands that talk to a running server share."""

import contextlib
import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse
from typing import Any

import msgspec

from greenroom.errors import GreenroomError, RequestError, decode_json
from greenroom.urls import base_of

GET_SECONDS = 30


def headers_for(key: str | None) -> dict[str, str]:
    return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})


def reason_in(body: bytes) -> str:
    """What an error's body says."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str(decode_json(body)["error"]["message"])
    return body.decode(errors="replace")


@contextlib.contextmanager
def opened(url: str, key: str | None, path: str, body: Any = None) -> Iterator[HTTPResponse]:
    """Only a request with a body may take long."""
    headers: Any = {name: value.encode() for name, value in headers_for(key).items()}
    try:
        request = urllib.request.Request(
            base_of(url) + path, None if body is None else msgspec.json.encode(body), headers
        )
        with urllib.request.urlopen(request, timeout=GET_SECONDS if body is None else None) as reply:
            yield reply
    except urllib.error.HTTPError as error:
        reason = reason_in(error.read())
        raise RequestError(
            f"The server refused, with status {error.code}: {printable(reason)}", status=error.code
        ) from None
    except BrokenPipeError:  # the caller's own output: urllib wraps one that comes of sending
        raise
    except (OSError, ValueError, HTTPException) as error:
        raise GreenroomError(f"No answer from {url}: {getattr(error, 'reason', error)}") from None


def call(url: str, key: str | None, path: str, body: Any = None) -> Any:
    with opened(url, key, path, body) as reply:
        return decode_json(reply.read())


def printable(text: str) -> str:
    """A terminal would obey control characters."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
