"""Opens the sockets that API servers accept from."""

import contextlib
import errno
import socket
from pathlib import Path

from greenroom.actors.units import Door
from greenroom.config import LISTEN_BACKLOG, ServerConfig
from greenroom.errors import ConfigError
from greenroom.shm.segment import Descriptor
from greenroom.urls import bracketed


def open_doors(config: ServerConfig) -> tuple[list[Door], list[str]]:
    """One for each API server, and their URLs."""

    def door(port: int, ranks: range | None, probes_only: bool = False) -> Door:
        listener = _listen_on_path(Path(config.uds)) if config.uds else _listen(config, port)
        if config.uds:
            urls.append(f"unix:{config.uds}")
        else:
            host, port = listener.getsockname()[:2]
            urls.append(f"http{'s' if config.ssl_certfile else ''}://{bracketed(host)}:{port}")
        return Door(Descriptor(listener.detach()), ranks, probes_only)

    own, urls = config.local_ranks, list[str]()
    if config.headless:
        return [], []
    if config.data_parallel_multi_port_external_lb:
        doors = [door(config.port and config.port + index, own[index : index + 1]) for index in range(len(own))]
        return [*doors * (config.api_server_count or 1), door(config.data_parallel_supervisor_port, own, True)], urls
    count = config.api_server_count or (len(own) if config.serves_own_ranks else config.data_parallel_size)
    return [door(config.port, own if config.serves_own_ranks else None)] * count, urls


def _listen_on_path(path: Path) -> socket.socket:
    try:
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(FileNotFoundError):
            if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # its server was killed
                path.unlink()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(path))
        listener.listen(LISTEN_BACKLOG)
    except OSError as error:
        raise ConfigError(f"Cannot listen on --uds {path}: {error}") from None
    return listener


def _listen(config: ServerConfig, port: int) -> socket.socket:
    """Before anything slow, so that a port in use is the first thing reported."""
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.create_server((config.host, port), family=family, backlog=LISTEN_BACKLOG)
    except (OSError, TypeError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ConfigError(f"Port {port} on {config.host} is already in use; choose another with --port") from None
        raise ConfigError(f"Cannot listen on --host {config.host} --port {port}: {error}") from None
    # Connections inherit this: the kernel drops one whose client has stopped reading, and its request is aborted.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(config.stalled_client_timeout * 1000))
    return listener
