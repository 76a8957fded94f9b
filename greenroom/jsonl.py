"""Reads users' JSON Lines files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from greenroom.errors import ConfigError, RequestError, parse_object


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if re.search("[\0\udc80-\udcff]", line):
                    raise ConfigError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8")
                if text := line.strip().lstrip("\ufeff"):  # files that were joined have a mark for each
                    yield number, text
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from None


def read_jsonl(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, text in read_lines(path):
        try:
            yield number, parse_object(text, f"{path}, line {number}")
        except RequestError as error:
            raise ConfigError(str(error)) from None
