"""An OpenAI batch file, and the file of its results, which is also the record of how far a run has got."""

import fcntl
import hashlib
import os
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec

from greenroom.cli.batch_model import BatchModel, ModelMark
from greenroom.errors import ConfigError, RequestError, checked, parse_object
from greenroom.jsonl import read_lines

OPENING = b'{"id":"batch_req_'
Route = Literal[
    "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/score",
    "/v1/rerank", "/v2/rerank", "/score", "/rerank", "/classify",
]  # fmt: skip


class Wish(msgspec.Struct):
    custom_id: str
    url: Route
    body: dict[str, Any]
    method: Literal["POST"] = "POST"


class Line(NamedTuple):
    id: str  # from its text, so that it is known again if the file is saved differently, or other lines change
    number: int
    custom_id: str | None
    wish: Wish | str  # or what is wrong with it


class Record(msgspec.Struct, omit_defaults=True):
    id: str
    custom_id: str | None
    response: dict[str, Any] | None
    error: dict[str, str] | None
    model: ModelMark | None = None  # absent from an error, and from results that do not say

    @property
    def reply_name(self) -> str | None:
        """The model as the reply names it."""
        body = (self.response or {}).get("body")
        return str(body["model"]) if isinstance(body, dict) and body.get("model") else None


class Place(NamedTuple):
    start: int
    size: int
    failed: bool


def read_batch(path: Path) -> Iterator[Line]:
    repeats, firsts = Counter[str](), dict[str, int]()
    for number, text in read_lines(path):
        repeats[digest := hashlib.sha256(text.encode()).hexdigest()[:24]] += 1
        wish: Wish | str
        name = None
        try:
            fields = parse_object(text, "It")
            name = fields["custom_id"] if isinstance(fields.get("custom_id"), str) else None
            wish = checked(fields, Wish)
            if firsts.setdefault(wish.custom_id, number) != number:
                wish = f"Line {firsts[wish.custom_id]} has the same custom_id"
        except RequestError as error:
            wish = str(error)
        yield Line(f"batch_req_{digest}_{repeats[digest]}", number, name, wish)


class Results:
    """Each result is appended as it comes. A new run asks again for one that was cut short, or is an error."""

    def __init__(self, path: Path, ids: list[str]) -> None:
        self._path, self._ids, self.places = path.resolve(), ids, dict[str, Place]()
        self._makers: dict[tuple[ModelMark | None, str | None], int] = {}  # of earlier results, with a line of each
        try:
            if path.exists() and not path.is_file():
                raise ConfigError(f"{path} must be a plain file, so that a run can be resumed")
            self._file = self._locked(self._path.open("a+b"))
            self._read(set(ids))
        except BlockingIOError:
            raise ConfigError(f"Another run is writing to {path}") from None
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}") from None

    @property
    def failures(self) -> int:
        return sum(place.failed for place in self.places.values())

    def check_model(self, model: BatchModel) -> None:
        for (mark, reply_name), number in self._makers.items():
            if not model.made(mark, reply_name):
                raise ConfigError(
                    f"{self._path}, line {number}, is a result of the model {mark or reply_name}, and this run has "
                    f"{model}; name another output, or remove it"
                )

    def add(self, record: Record) -> None:
        data = msgspec.json.encode(record) + b"\n"
        self.places[record.id] = Place(self._file.seek(0, os.SEEK_END), len(data), bool(record.error))
        self._file.write(data)
        self._file.flush()

    def finish(self) -> None:
        """Put them in the input's order, without earlier runs' errors."""
        with (ordered := self._path.with_name(f".{self._path.name}.new")).open("wb") as file:
            os.fchmod(file.fileno(), os.fstat(self._file.fileno()).st_mode)
            for start, size, _ in map(self.places.__getitem__, self._ids):
                file.write(os.pread(self._file.fileno(), size, start))
            file.flush()
            os.fsync(file.fileno())
        ordered.replace(self._path)

    @staticmethod
    def _locked(file: BinaryIO) -> BinaryIO:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file

    def _read(self, wanted: set[str]) -> None:
        start = self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            try:
                text = data.removeprefix(BOM_UTF8).strip()
                record = msgspec.json.decode(text, type=Record) if text else None
                if record and record.id not in wanted and not record.error:
                    raise ValueError
            except ValueError as error:
                if (
                    isinstance(error, msgspec.DecodeError)
                    and data[-1:] != b"\n"
                    and OPENING.startswith(data[: len(OPENING)])
                ):
                    self._file.truncate(start)
                    return
                problem = f"{self._path}, line {number}, is no result of this input; name another output, or remove it"
                raise ConfigError(problem) from None
            lacks_end = not data.endswith(b"\n")
            if record and not record.error:
                self.places[record.id] = Place(start, len(data) + lacks_end, False)
                self._makers.setdefault((record.model, record.reply_name), number)
            start += len(data)
            if lacks_end:
                self._file.write(b"\n")
                self._file.flush()
                return
