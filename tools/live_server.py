"""A real `greenroom serve` on a free loopback port, for tests and benchmarks to drive."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from http.client import HTTPResponse
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

T = TypeVar("T")
COMMAND = (sys.executable, "-m", "greenroom")


def wait_for(condition: Callable[[], T], seconds: float = 300) -> T:
    started = time.monotonic()
    while not (outcome := condition()):
        if (waited := time.monotonic() - started) > seconds:
            raise TimeoutError(f"Still not true after {seconds} s")
        time.sleep(min(0.1, 0.02 + waited / 20))
    return outcome


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class LiveServer:
    def __init__(
        self,
        model: str | Path,
        *flags: str,
        command: Sequence[str] = COMMAND,
        log_file: Path | None = None,
        start_seconds: float = 300,
        seed: int | None = 0,  # so that a test or a benchmark draws the same samples each time
        **options: Any,
    ) -> None:
        """The log is appended to `log_file`, if there is one. `options` are those of `Popen`."""
        self.model = str(model)
        self.url = ""
        self._start_seconds = start_seconds
        self._log = log_file.open("a+b") if log_file else tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed on exit)
        self._log_start = self._log.tell()
        options = {"start_new_session": True} | options
        seeding = [] if seed is None else ["--seed", str(seed)]
        arguments = [*command, "serve", self.model, "--port", "0", *seeding, *flags]
        self.process = subprocess.Popen(arguments, stderr=self._log, **options)

    def __enter__(self) -> Self:
        try:
            return self.wait_until_serving()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for _signal in range(2):  # the second cuts the drain short
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
        self.process.kill()
        self.process.wait()
        self._log.close()

    def wait_until_serving(self) -> Self:
        wait_for(lambda: "Serving" in self.log or self.process.poll() is not None, self._start_seconds)
        if not (match := re.search(r"Serving .*? (?:at|for) (\S+)", self.log)):
            raise RuntimeError(f"The server did not start:\n{self.log}")
        self.url = match[1]
        return self

    @property
    def log(self) -> str:
        return os.pread(self._log.fileno(), 1 << 24, self._log_start).decode(errors="replace")

    def open(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> HTTPResponse:
        """On a new connection. An error status is a reply like any other."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            return urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers or {}), timeout=300)
        except urllib.error.HTTPError as error:
            return error  # type: ignore[return-value]

    def call(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> tuple[int, Any]:
        with self.open(path, body, headers) as reply:
            return reply.status, json.loads(reply.read() or "null")

    def complete(self, rank: int | None = None, **body: Any) -> dict[str, Any]:
        status, reply = self.call("/v1/completions", body, _pinned(rank))
        if status != 200:
            raise RuntimeError(f"HTTP {status}: {reply}")
        return reply

    def stream(self, rank: int | None = None, **body: Any) -> Iterator[dict[str, Any]]:
        """A chat if the body has `messages`."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        with self.open(path, body | {"stream": True}, _pinned(rank)) as reply:
            for line in reply:
                if line == b"data: [DONE]\n":
                    return
                if line.startswith(b"data: "):
                    event = json.loads(line[6:])
                    if "error" in event:
                        raise RuntimeError(event["error"])
                    yield event
            raise RuntimeError(f"The stream was cut short, with HTTP {reply.status}")

    def actors(self, place: int = 0) -> dict[tuple[str, int], dict[str, Any]]:
        """Of each rank's workers, the one in this place."""
        actors = [one for one in self.call("/status")[1]["actors"] if one["role"] != "worker" or one["place"] == place]
        return {(actor["role"], actor["rank"]): actor for actor in actors}

    def tree(self) -> list[psutil.Process]:
        top = psutil.Process(self.process.pid)
        return [top, *top.children(recursive=True)]

    def signal(self, role: str, rank: int, number: int, place: int = 0) -> int:
        def send() -> psutil.Process | None:
            pid = self.actors(place)[role, rank]["pid"]
            with contextlib.suppress(psutil.NoSuchProcess):  # the API server that answered has yet to hear of it
                if pid and is_running(process := psutil.Process(pid)):
                    process.send_signal(number)
                    return process
            return None

        process: Any = wait_for(send)
        # A signal takes time to land, and an API server might take the caller's next connection meanwhile.
        if number == signal.SIGKILL:
            wait_for(lambda: not is_running(process))
        elif number == signal.SIGSTOP:
            wait_for(lambda: not is_running(process) or process.status() == psutil.STATUS_STOPPED)
        return process.pid

    def wait_until_back(self, role: str, rank: int, old_pid: int, place: int = 0) -> None:
        def is_back() -> bool:
            actor = self.actors(place)[role, rank]
            return actor["pid"] not in (old_pid, None) and actor["state"] == "ready"

        wait_for(is_back)

    def metric(self, name: str, **labels: Any) -> float:
        """The sum of the samples that have these labels."""
        with self.open("/metrics") as reply:
            samples = re.findall(rf"^{re.escape(name)}(\{{.*\}}) (\S+)$", reply.read().decode(), re.MULTILINE)
        return sum(float(value) for own, value in samples if all(f'{k}="{v}"' in own for k, v in labels.items()))


def joined(events: Iterator[dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """A completions stream as one text, list of tokens and logprobs, and finish reason for each choice."""
    choices: dict[int, dict[str, Any]] = {}
    for event in events:
        for choice in event["choices"]:
            whole = choices.setdefault(choice["index"], {"text": "", "tokens": [], "logprobs": []})
            whole["text"] += choice["text"]
            whole["tokens"] += choice.get("token_ids", [])
            whole["logprobs"] += choice["logprobs"]["top_logprobs"] if choice["logprobs"] else []
            whole["finish_reason"] = choice["finish_reason"]
    return choices


def _pinned(rank: int | None) -> dict[str, str]:
    return {} if rank is None else {"X-data-parallel-rank": str(rank)}
