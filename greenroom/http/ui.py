"""GET /ui: the dashboard. Its policy lets the page run its own script and style, call this server, and nothing else."""

import base64
import hashlib
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse


def _read(*names: str) -> str:
    return "\n".join((files("greenroom.http") / "page" / name).read_text("utf-8") for name in names)


def _source(inline: str) -> str:
    """How a Content Security Policy names an inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


# The page is served whole, so it needs one open path, and is never half of one version and half of another.
STYLE = _read("style.css")
SCRIPT = _read("common.js", "actors.js", "events.js", "plots.js", "chat.js", "main.js")
PAGE = _read("index.html").replace("<style>", f"<style>{STYLE}").replace("<script>", f"<script>{SCRIPT}")
POLICY = (
    f"default-src 'none'; script-src {_source(SCRIPT)}; style-src {_source(STYLE)}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


async def dashboard(http: Request) -> HTMLResponse:
    return HTMLResponse(PAGE, headers={"Content-Security-Policy": POLICY, "Cache-Control": "no-cache"})


async def to_dashboard(http: Request) -> RedirectResponse:
    """From `/ui/`, under which the page's relative paths would miss. A relative address keeps a proxy's prefix."""
    return RedirectResponse("../ui")
