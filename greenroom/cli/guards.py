"""Checks the settings that protect a server. One that would not do so stops the start."""

import re
import ssl
from http import HTTPMethod

from greenroom.config import ServerConfig, flag
from greenroom.errors import ConfigError

KEYS = "api_key", "admin_key", "data_parallel_key"
# Whoever names one of these expects protection, so a missing value never stands for the default.
GUARDS = (
    *KEYS,
    "uds",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_ca_certs",
    "ssl_cert_reqs",
    "allowed_hosts",
    "allowed_origins",
    "allowed_methods",
    "allowed_headers",
)
UNEXPANDED_VARIABLE = r"\$\{.*\}|\$\(.*\)|\$[A-Z_][A-Z0-9_]*|\$\w+_key|%[A-Z_][A-Z0-9_]*%|\{\{.*\}\}"
# What programs print for a missing value. Docker's --env-file keeps the quotes of KEY="".
WORDS_FOR_NOTHING = "None", "null", "undefined", "<no value>", "[]", '""', "''"
HOST = r"[a-z0-9_-]+(\.[a-z0-9_-]+)*"
ORIGIN = rf"[a-z][a-z0-9+.-]*://({HOST}|\[[0-9a-f:]+\])(:[1-9][0-9]{{0,4}})?"
DEFAULT_PORT = r"http://.*:80|https://.*:443"  # browsers leave it out
HEADER_NAME = r"[\w!#$%&'*+.^`|~-]+"


def check_guards(config: ServerConfig) -> None:
    _check_keys(config)
    _check_tls(config)
    _check_hosts(config)
    _check_cors(config)


def check_key(name: str, key: str, source: str) -> None:
    """`source` is the flag or the variable that gave it. No message shows the key."""
    if not key.strip():
        raise ConfigError(f"{source} is blank; give it a key, or remove it")
    if key in WORDS_FOR_NOTHING or re.fullmatch(UNEXPANDED_VARIABLE, key):
        raise ConfigError(f"{source} is a placeholder that was never filled in, so anyone could guess it")
    travels_in_header = name != "data_parallel_key"
    if travels_in_header and (key != key.strip() or not key.isprintable()):
        raise ConfigError(
            f"{source} has a line break, a control character or a space at one end, so no client could send it"
        )


def _check_keys(config: ServerConfig) -> None:
    if config.api_key == []:
        raise ConfigError("--api-key is an empty list; give it a key, or remove it")
    for name in KEYS:
        given = getattr(config, name)
        for key in [given] if isinstance(given, str) else given or []:
            check_key(name, key, flag(name))
    if config.admin_key in (config.api_key or []):
        raise ConfigError("--admin-key is also an --api-key, so clients could change the server; make them differ")


def _check_tls(config: ServerConfig) -> None:
    given = [flag(name) for name, value in config.tls.items() if value]
    if not given:
        return
    if not config.ssl_certfile:
        raise ConfigError(f"{given[0]} needs --ssl-certfile, without which the server speaks plain HTTP")
    if config.ssl_cert_reqs and not config.ssl_ca_certs:
        raise ConfigError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against")
    if config.ssl_ca_certs and not config.ssl_cert_reqs:
        raise ConfigError("--ssl-ca-certs needs --ssl-cert-reqs 2, without which no client is asked for a certificate")
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=config.ssl_ca_certs)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read certificates from --ssl-ca-certs {config.ssl_ca_certs!r}: {error}") from None
    try:
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")
    except (OSError, ValueError) as error:
        files = f"--ssl-certfile {config.ssl_certfile!r}"
        if config.ssl_keyfile:
            files += f" and --ssl-keyfile {config.ssl_keyfile!r}"
        raise ConfigError(f"Cannot read a PEM certificate and its unencrypted key from {files}: {error}") from None


def _check_hosts(config: ServerConfig) -> None:
    for host in config.allowed_hosts or []:
        if not re.fullmatch(HOST, host.lower()):
            raise ConfigError(f"--allowed-hosts has {host!r}; give a whole name, with no scheme, port or wildcard")


def _check_cors(config: ServerConfig) -> None:
    origins = config.allowed_origins or []
    for name in ("allowed_methods", "allowed_headers", "allow_credentials"):
        if getattr(config, name) == []:
            raise ConfigError(f"{flag(name)} is an empty list; fill it, or remove it to allow all")
        if getattr(config, name) and not origins:
            raise ConfigError(f"{flag(name)} needs --allowed-origins, without which no page may call the server")
    for name in ("allowed_origins", "allowed_methods", "allowed_headers"):
        listed = set(getattr(config, name) or [])
        if "*" in listed and len(listed) > 1:
            raise ConfigError(f"{flag(name)} has '*', which allows more than the rest of its list; keep one of the two")
    if "*" in origins and config.allow_credentials:
        raise ConfigError("--allow-credentials with --allowed-origins '*' lets any page act as your users; list them")
    for origin in origins:
        if origin != "*" and (not re.fullmatch(ORIGIN, origin) or re.fullmatch(DEFAULT_PORT, origin)):
            raise ConfigError(
                f"--allowed-origins has {origin!r}; write an origin as browsers send it, such as "
                "https://app.example or http://localhost:3000: in lower case, with no path, wildcard or default port"
            )
    for method in config.allowed_methods or []:
        if method not in ("*", *HTTPMethod):
            raise ConfigError(f"--allowed-methods has {method!r}; give methods such as GET and POST, in upper case")
    for header in config.allowed_headers or []:
        if not re.fullmatch(HEADER_NAME, header, re.ASCII):
            raise ConfigError(f"--allowed-headers has {header!r}, which is not the name of a header")
