"""Dialects whose reply is a list of blocks, which are opened, filled and closed in turn."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

from greenroom.errors import checked
from greenroom.frontend.chats import Chat, new_call_id
from greenroom.frontend.generation import Delta, Part, Scored
from greenroom.frontend.requests import Request
from greenroom.http.exchange import Json, StreamingExchange
from greenroom.http.openai import UNSUPPORTED
from greenroom.http.replies import encode_json


@dataclass(slots=True)
class Block:
    kind: str  # text, reasoning or call
    name: str = ""  # the tool's
    id: str = field(default_factory=new_call_id)
    pieces: list[str] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class BlocksExchange(StreamingExchange):
    """An unstreamed reply goes through the same steps, and only sends no events."""

    unsupported = UNSUPPORTED | {"n": [1], "prompt_logprobs": [], "response_format": [], "echo": [False]}
    repeats_output = True
    last: Delta

    def start_chat(self, chat: Json, sampling: Json, streamed: bool) -> Request:
        """Both are in the form of chat completions."""
        self.streamed, self.blocks, self._events = streamed, list[Block](), bytearray()
        return self.maker.chat(checked(chat, Chat), self.maker.params(sampling, max_tokens=None), self.options)[1]

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def opened(self, index: int, block: Block) -> None: ...

    @abstractmethod
    def grown(self, index: int, block: Block, part: Part) -> None: ...

    @abstractmethod
    def closed(self, index: int, block: Block, whole: bool) -> None: ...

    def emit(self, kind: str, **fields: Any) -> None:
        if self.streamed:
            self._events += b"event: %b\ndata: %b\n\n" % (kind.encode(), encode_json({"type": kind, **fields}))

    def take_events(self) -> bytes:
        events, self._events = self._events, bytearray()
        return bytes(events)

    def events(self, delta: Delta) -> bytes:
        self.last, blocks = delta, self.blocks
        if delta.first:
            self.begin()
        for part in delta.parts:
            kind = "call" if part.kind == "arguments" else part.kind
            if not (part.text or part.scored):
                continue
            if part.kind == "call" or not blocks or blocks[-1].kind != kind:
                self._open(Block(kind, part.text if part.kind == "call" else ""))
            if part.kind != "call":
                blocks[-1].pieces.append(part.text)
                blocks[-1].scored += part.scored
                self.grown(len(blocks) - 1, blocks[-1], part)
        if delta.finish_reason:
            if not blocks:
                self._open(Block("text"))
            self.closed(len(blocks) - 1, blocks[-1], delta.finish_reason == "stop")
        return self.take_events()

    def _open(self, block: Block) -> None:
        if self.blocks:
            self.closed(len(self.blocks) - 1, self.blocks[-1], True)
        self.blocks.append(block)
        self.opened(len(self.blocks) - 1, block)
