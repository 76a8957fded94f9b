"""`greenroom serve`."""

import errno
import socket
import sys

from greenroom.actors.supervisor import Supervisor
from greenroom.cli.pool import run_pool
from greenroom.config import LISTEN_BACKLOG, ServerConfig
from greenroom.errors import ConfigError, GreenroomError
from greenroom.logs import log
from greenroom.shm.segment import Descriptor


def serve(config: ServerConfig) -> None:
    listener = _listen(config)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def run(supervisor: Supervisor, directory: str) -> None:
        await supervisor.run(lambda _: log.info("Serving %s at %s", config.model_names[0], url))

    def report(error: GreenroomError) -> None:
        print(f"greenroom: error: {error}", file=sys.stderr, flush=True)

    run_pool(config, Descriptor(listener.fileno()), run, report)


def _listen(config: ServerConfig) -> socket.socket:
    """Before anything slow, so that a port in use is the first thing reported."""
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.create_server((config.host, config.port), family=family, backlog=LISTEN_BACKLOG)
    except (OSError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {config.port} on {config.host} is already in use; choose another with --port"
            ) from None
        raise ConfigError(f"Cannot listen on --host {config.host} --port {config.port}: {error}") from None
    # Connections inherit this: the kernel drops one whose client has stopped reading, and its request is aborted.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(config.stalled_client_timeout * 1000))
    return listener
