"""`greenroom chat`."""

import contextlib
import readline  # noqa: F401 (it gives `input` editing and history)
import sys
from collections.abc import Iterator
from typing import Any

import msgspec
from rich.console import Console

from greenroom.cli.client import call, opened, printable
from greenroom.errors import GreenroomError


def chat(url: str, key: str | None, model_name: str | None, system_prompt: str | None, quick: str | None) -> None:
    model = model_name or call(url, key, "/v1/models")["data"][0]["id"]
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
    if quick is not None:
        _answer(url, key, {"model": model, "messages": [*opening, {"role": "user", "content": quick}]}, [])
        return
    print(
        f"Chatting with {printable(model)}. Ctrl-C stops a reply, /new starts over, and Ctrl-D ends.", file=sys.stderr
    )
    messages = opening
    for text in _turns():
        if text == "/new":
            messages = opening
            continue
        asked, pieces = [*messages, {"role": "user", "content": text}], list[str]()
        try:
            with contextlib.suppress(KeyboardInterrupt):
                _answer(url, key, {"model": model, "messages": asked}, pieces)
            messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
        except GreenroomError as error:
            print(error, file=sys.stderr)


def _turns() -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            if text := input("> " if sys.stdin.isatty() else "").strip():
                yield text


def _answer(url: str, key: str | None, body: dict[str, Any], pieces: list[str]) -> None:
    """Print the reply as it comes, and keep its text in `pieces`."""
    aside = Console(stderr=True, style="dim", highlight=False)
    with opened(url, key, "/v1/chat/completions", body | {"stream": True}) as reply:
        try:
            for event in (msgspec.json.decode(line[6:]) for line in reply if line.startswith(b"data: {")):
                if "error" in event:
                    raise GreenroomError(printable(event["error"]["message"]))
                for choice in event["choices"]:
                    aside.out(printable(choice["delta"].get("reasoning") or ""), end="", style="dim")
                    pieces.append(choice["delta"].get("content") or "")
                    print(printable(pieces[-1]), end="", flush=True)
                    if choice["finish_reason"]:
                        return
        finally:
            print()
    raise GreenroomError("The reply was cut short")
