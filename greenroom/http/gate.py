"""What comes before routing: the proxy's prefix, keys, hosts and origins. A path is closed unless listed here."""

import functools
import hashlib
import ipaddress
import socket

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from greenroom.config import ServerConfig
from greenroom.errors import RequestError
from greenroom.http.replies import error_response

OPEN_PATHS = frozenset({"/health", "/ready", "/ping", "/version", "/metrics", "/ui", "/ui/"})
ADMIN_PATHS = "/admin/", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
LOCAL_DOMAINS = ".localhost", ".local", ".internal", ".svc"


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class Gate:
    """Keys are looked up by their digests, so the time that takes says nothing of them. A digest is also a tenant."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._prefix = app, "/" + (config.root_path or "").strip("/")
        self._origins = set(config.allowed_origins or ())
        self._methods = set(config.allowed_methods or ["*"])
        self._hosts = config.allowed_hosts
        self._own_names = {name.lower() for name in (config.host, socket.gethostname(), *(self._hosts or ()))}
        self._on_all_addresses = config.host in ("0.0.0.0", "::")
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
        if self._admins and scope["path"].startswith(ADMIN_PATHS):
            scope["tenant"] = _tenant_of(headers, self._admins, "admin key")
        elif self._users and scope["path"] not in OPEN_PATHS:
            scope["tenant"] = _tenant_of(headers, self._users, "API key")
        else:
            if not self._users:
                self._check_host(scope, headers.get("host", ""))
            self._check_origin(scope, headers)

    def _check_host(self, scope: Scope, host: str) -> None:
        """A page can point its own DNS name at this machine, and the browser then takes us for that page's origin.

        Such a request names our own port, where one through a proxy names the proxy's. Headers such as
        X-Forwarded-For prove nothing, since the page may set them.
        """
        address, port = scope.get("server") or ("", None)
        if port is None:  # a Unix socket
            return
        if self._hosts is None and (self._on_all_addresses or not _is_loopback(address)):
            return
        name, named_port = _split_host(host, scope["scheme"])
        if named_port == str(port) and not (_is_local_name(name) or name in self._own_names):
            raise RequestError(f"The server does not answer to the name {name[:256]}; see --allowed-hosts", status=403)

    def _check_origin(self, scope: Scope, headers: Headers) -> None:
        """Any page can make a browser POST without asking first."""
        origin = headers.get("origin")
        if not origin:
            return
        if origin.partition("://")[2] == headers.get("host") or headers.get("sec-fetch-site") == "same-origin":
            return
        if not {origin, "*"} & self._origins:
            raise RequestError("Pages from this origin may not call the server; see --allowed-origins", status=403)
        if not {scope["method"], "*"} & self._methods:
            raise RequestError(f"Other pages may not use {scope['method']}; see --allowed-methods", status=403)


def _tenant_of(headers: Headers, accepted: set[bytes], kind: str) -> bytes:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""
    if known := {_digest(key.encode("latin-1")) for key in offered} & accepted:
        return min(known)
    if any(offered):
        raise RequestError(f"The {kind} is wrong: the server has no such {kind}", status=401)
    raise RequestError(f"This route needs an {kind}, as `Authorization: Bearer KEY` or `x-api-key: KEY`", status=401)


def _split_host(host: str, scheme: str) -> tuple[str, str]:
    """A Host header's name and port."""
    name, colon, port = host.rpartition(":")
    if not colon or host.endswith("]"):
        name, port = host, "443" if scheme == "https" else "80"
    return name.lower().removesuffix("."), port


def _is_local_name(name: str) -> bool:
    """Whether it is an address, or a name that nobody can register, such as that of a container's service."""
    is_address = name.startswith("[") or name.replace(".", "").isdigit()
    return is_address or "." not in name or name.endswith(LOCAL_DOMAINS)


@functools.cache
def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
