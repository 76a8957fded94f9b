"""`greenroom scale` and `greenroom restart`: clients of a running server's /admin routes."""

import urllib.error
import urllib.request
from typing import Any

import msgspec

from greenroom.errors import GreenroomError


def operate(url: str, key: str | None, operation: str, fields: dict[str, Any]) -> None:
    if not key:
        raise GreenroomError("Give the server's admin key, with --admin-key or in GREENROOM_ADMIN_KEY")
    headers = {"Authorization": b"Bearer " + key.encode(), "Content-Type": b"application/json"}
    try:
        request = urllib.request.Request(f"{url.rstrip('/')}/admin/{operation}", msgspec.json.encode(fields), headers)  # type: ignore[arg-type]
        with urllib.request.urlopen(request) as reply:
            actors = msgspec.json.decode(reply.read())["actors"]
    except urllib.error.HTTPError as error:
        if error.code == 404:
            raise GreenroomError(f"{url} has no admin routes; start it with --admin-key") from None
        raise GreenroomError(
            f"The server refused, with status {error.code}: {error.read().decode(errors='replace')}"
        ) from None
    except (OSError, ValueError) as error:
        raise GreenroomError(f"No answer from {url}: {getattr(error, 'reason', error)}") from None
    for actor in actors:
        if actor["role"] == "engine":
            print(f"rank {actor['rank']}: {actor['state']}")
