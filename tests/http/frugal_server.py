"""`greenroom`, with limits on memory that a test can reach."""

from greenroom.cli import pool
from greenroom.cli.main import main


def api_server(context, **arguments):
    from greenroom.http import server
    from greenroom.http.listener import Listener

    server.MOST_UNREAD_VALUES = 40_000
    server.MOST_HELD_TOKENS = 30_000
    return Listener(context, **arguments)


if __name__ == "__main__":
    pool.ENTRIES["api"] = "tests.http.frugal_server:api_server"
    main()
