"""What the commands that talk to a running server share."""

import contextlib
import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse
from typing import Any

import msgspec

from greenroom.errors import GreenroomError, RequestError


def base_of(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


@contextlib.contextmanager
def opened(url: str, key: str | None, path: str, body: Any = None) -> Iterator[HTTPResponse]:
    headers: Any = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}".encode()} if key else {})
    try:
        request = urllib.request.Request(
            base_of(url) + path, None if body is None else msgspec.json.encode(body), headers
        )
        with urllib.request.urlopen(request) as reply:
            yield reply
    except urllib.error.HTTPError as error:
        reason = error.read().decode(errors="replace")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            reason = msgspec.json.decode(reason)["error"]["message"]
        raise RequestError(
            f"The server refused, with status {error.code}: {printable(reason)}", status=error.code
        ) from None
    except (OSError, ValueError, HTTPException) as error:
        raise GreenroomError(f"No answer from {url}: {getattr(error, 'reason', error)}") from None


def call(url: str, key: str | None, path: str, body: Any = None) -> Any:
    with opened(url, key, path, body) as reply:
        return msgspec.json.decode(reply.read())


def printable(text: str) -> str:
    """A terminal would obey control characters."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
