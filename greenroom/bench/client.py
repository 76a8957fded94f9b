"""Sends requests and notes when each piece of the reply arrives."""

import re
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from greenroom.bench.prompts import Body
from greenroom.errors import GreenroomError
from greenroom.urls import whole_url


class Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] = {}
    finish_reason: str | None = None


class Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: Details | None = None


class Event(msgspec.Struct):
    choices: list[Choice] = []
    usage: Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(Event).decode


@dataclass(slots=True)
class Trace:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the events that carry output
    text: str = ""
    usage: Usage | None = None
    error: str | None = None


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, extra_body: Body) -> None:
        self._session, self._extra_body = session, extra_body
        url = whole_url(url)
        self._base = url if re.search(r"/v\d", url.partition("://")[2]) else f"{url}/v1"
        self.model = ""

    async def find_model(self) -> str:
        try:
            async with self._session.get(f"{self._base}/models", raise_for_status=True) as reply:
                return (await reply.json())["data"][0]["id"]
        except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
            raise GreenroomError(f"{self._base}/models named no model: {error}") from None

    async def send(self, body: Body) -> Trace:
        streamed = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        fields = {name: value for name, value in (body | self._extra_body | streamed).items() if value is not None}
        url, data = self._base + ("/chat" if body.get("messages") else "") + "/completions", msgspec.json.encode(fields)
        trace = Trace(time.perf_counter())
        try:
            async with self._session.post(url, data=data, headers={"Content-Type": "application/json"}) as reply:
                if reply.status != 200:
                    raise ValueError(f"HTTP {reply.status}: {await reply.text(errors='replace')}")
                async for line in reply.content:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        _note(trace, _decode(line[5:]))
            if not (trace.usage and trace.arrivals):
                raise ValueError("the stream ended without output and usage")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            trace.error = str(error)[:300] or type(error).__name__
        return trace


def _note(trace: Trace, event: Event) -> None:
    if event.error:
        raise ValueError(event.error)
    trace.usage = event.usage or trace.usage
    for choice in event.choices:
        trace.text += choice.text or choice.delta.get("content") or ""
        # Some servers announce the role before they have a token.
        if (
            choice.finish_reason
            or not choice.delta.get("role")
            or any(map(choice.delta.get, choice.delta.keys() - {"role"}))
        ):
            trace.arrivals.append(time.perf_counter())
