"""`greenroom status`, `scale` and `restart`."""

import time
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from greenroom.cli.client import call, printable
from greenroom.errors import GreenroomError, RequestError

COLOURS = {"ready": "green", "starting": "yellow", "draining": "yellow", "down": "red"}
HEADINGS = "Actor", "Node", "State", "PID", "Restarts", "Running", "Waiting", "KV", "Last death"


def status(url: str, key: str | None, watch: bool) -> None:
    first = _table(call(url, key, "/status"))
    if not watch:
        Console().print(first)
        return
    with Live(first, auto_refresh=False, vertical_overflow="visible") as live:
        while True:
            time.sleep(1)
            try:
                live.update(_table(call(url, key, "/status")), refresh=True)
            except GreenroomError as error:
                live.update(Text(str(error), "red"), refresh=True)


def scale(url: str, key: str | None, ranks: int) -> None:
    _administer(url, key, "scale", {"data_parallel_size": ranks})


def restart(url: str, key: str | None) -> None:
    _administer(url, key, "restart", {})


def _administer(url: str, key: str | None, operation: str, fields: dict[str, Any]) -> None:
    if not key:
        raise GreenroomError("Give the server's admin key, with --admin-key or in GREENROOM_ADMIN_KEY")
    try:
        actors = call(url, key, f"/admin/{operation}", fields)["actors"]
    except RequestError as error:
        raise (
            GreenroomError(f"{url} has no admin routes; start it with --admin-key") if error.status == 404 else error
        ) from None
    for actor in actors:
        if actor["role"] == "engine":
            print(f"rank {actor['rank']}: {actor['state']}")


def _table(pool: dict[str, Any]) -> Table:
    rows, split = [], any(actor["place"] for actor in pool["actors"])
    for actor in pool["actors"]:
        name = f"{actor['role']} {actor['rank']}" + (
            f"/{actor['place']}" if split and actor["role"] == "worker" else ""
        )
        usage = f"{actor['kv_cache_usage']:.0%}" if "kv_cache_usage" in actor else ""
        load, death = (actor.get("running", ""), actor.get("waiting", ""), usage), actor["last_death"] or ""
        rows.append((name, actor["node"], actor["state"], actor["pid"] or "", actor["restarts"], *load, death))
    shown = [index for index in range(len(HEADINGS)) if any(row[index] != "" for row in rows)]
    table = Table(
        *(HEADINGS[index] for index in shown), title=f"The server is {pool['phase']}", title_justify="left", box=None
    )
    for row in rows:
        table.add_row(*(Text(printable(str(row[index])), COLOURS.get(row[index], "")) for index in shown))
    return table
