"""What comes before routing: the proxy's path prefix, keys and origins. A path is closed unless it is listed here."""

import hashlib

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from greenroom.config import ServerConfig
from greenroom.errors import RequestError
from greenroom.http.replies import error_response

OPEN_PATHS = frozenset({"/health", "/ready", "/ping", "/version", "/metrics", "/ui"})
ADMIN_PATHS = "/admin/", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class Gate:
    """Keys are looked up by their digests, so the time that takes says nothing of them. A digest is also a tenant."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._prefix = app, "/" + (config.root_path or "").strip("/")
        self._origins = set(config.allowed_origins or ())
        self._admins = {_digest(config.admin_key.encode())} if config.admin_key else set()
        self._users = {_digest(key.encode()) for key in config.api_key} | self._admins if config.api_key else set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._prefix != "/" and scope["path"].startswith(f"{self._prefix}/"):  # a proxy may or may not take it off
            scope["path"] = scope["path"].removeprefix(self._prefix)
        try:
            self._check(scope, Headers(scope=scope))
        except RequestError as error:
            await (await error_response(Request(scope), error))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, scope: Scope, headers: Headers) -> None:
        administers = self._admins and scope["path"].startswith(ADMIN_PATHS)
        if administers or (self._users and scope["path"] not in OPEN_PATHS):
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""
            known = {_digest(key.encode("latin-1")) for key in offered} & (self._admins if administers else self._users)
            if not known:
                raise RequestError(f"This route needs {'the admin' if administers else 'an API'} key", status=401)
            scope["tenant"] = min(known)
        elif origin := headers.get("origin"):  # any page can make a browser POST without asking first
            own = origin.partition("://")[2] == headers.get("host") or headers.get("sec-fetch-site") == "same-origin"
            if not (own or {origin, "*"} & self._origins):
                raise RequestError("Pages from this origin may not call the server; see --allowed-origins", status=403)
