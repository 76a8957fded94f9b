"""Seeds for `run-batch --seed N`. A resumed run must not draw again what the first run drew for other lines."""

import random
from typing import Any

from greenroom.config import ServerConfig

SAMPLING_ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"


def with_line_seed(body: dict[str, Any], route: str, line_id: str, seed: int | None) -> dict[str, Any]:
    """The seed follows from the line's id, so its answer is the same whenever and wherever the line is run."""
    if seed is None or route not in SAMPLING_ROUTES or body.get("seed") not in (None, -1):
        return body
    if _has_several_prompts(body):  # they would share a seed from here, so the server draws one for each
        return body
    return body | {"seed": _derive(seed, line_id)}


def server_seed(config: ServerConfig, lines_done: int) -> int | None:
    """For the lines that `with_line_seed` leaves to the server."""
    if config.seed is None or config.load_format == "dummy":  # there it also makes the weights
        return config.seed
    return _derive(config.seed, f"after {lines_done} lines")


def _derive(seed: int, label: str) -> int:
    return random.Random(f"{seed} {label}").getrandbits(63)


def _has_several_prompts(body: dict[str, Any]) -> bool:
    prompt = body.get("prompt")
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
