"""Holds the tokenizer, and forks a child for each grammar. The kernel kills one that takes too much time or memory.

Its standard input is a Unix socket, over which the API server passes one more socket for each question. A child
answers on that, and exits as soon as the API server closes it.
"""

import contextlib
import os
import resource
import signal
import socket
import threading
import time

import msgspec

from greenroom.errors import RequestError
from greenroom.frontend.json_schema.finishing import finish
from greenroom.frontend.json_schema.places import SchemaError
from greenroom.frontend.json_schema.rewriting import Detail
from greenroom.runner.grammars import Grammars, Setup, grade_of
from greenroom.runner.lanes import STACK_BYTES

MOST_BYTES = 2 << 30
LONGEST_FAULT = 500


class Question(msgspec.Struct):
    grammar: str
    detail: Detail
    cpu_seconds: float


class Verdict(msgspec.Struct):
    grammar: str = ""  # as a worker takes it
    fault: str = ""
    final: bool = False  # less detail would not help
    in_tool: bool = False


def judge(grammars: Grammars, grammar: str, detail: Detail) -> Verdict:
    seconds = 0.0

    def fault_of(text: str) -> str:
        nonlocal seconds
        started = time.thread_time()
        fault = grammars.compile(text).get_error()
        seconds = time.thread_time() - started
        return "no text fits it" if "NoExtensionBias" in fault else fault.removesuffix("<non-verbose/>").strip()

    try:
        finished, fault = finish(grammar, detail, fault_of)
    except SchemaError as error:
        return Verdict(fault=str(error)[:LONGEST_FAULT], final=True, in_tool=bool(error.place.tool))
    except RequestError as error:
        return Verdict(fault=str(error)[:LONGEST_FAULT], final=True)
    if fault:
        return Verdict(fault=fault[:LONGEST_FAULT])
    if grade := grade_of(seconds):
        finished = f'{{"grade": {grade}, {finished.removeprefix("{")}'
    return Verdict(finished)


def _answer(grammars: Grammars, connection: socket.socket) -> None:
    def work() -> None:
        try:
            _send(connection, judge(grammars, question.grammar, question.detail))
        finally:
            os._exit(0)

    question = msgspec.json.decode(_receive(connection), type=Question)
    signal.setitimer(signal.ITIMER_PROF, question.cpu_seconds)  # nothing handles it, so it ends native code too
    threading.Thread(target=work).start()
    connection.recv(1)  # returns when nobody waits for the answer any more


def _receive(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as file:
        return file.readline()


def _send(connection: socket.socket, verdict: Verdict) -> None:
    connection.sendall(msgspec.json.encode(verdict) + b"\n")


def _next_connection(control: socket.socket) -> socket.socket:
    _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
    if not descriptors:
        raise SystemExit  # the API server has gone
    return socket.socket(fileno=descriptors[0])


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that children leave no zombies
    threading.stack_size(STACK_BYTES // 2)  # so that what compiles here cannot overflow a worker's stack
    control = socket.socket(fileno=0)
    with _next_connection(control) as connection:
        try:
            grammars = Grammars(*msgspec.json.decode(_receive(connection), type=Setup))
        except ValueError as error:
            fault = f"grammars do not work with this model's tokenizer ({error})"
            _send(connection, Verdict(fault=fault[:LONGEST_FAULT], final=True))
            return
        _send(connection, Verdict())
    while True:
        with _next_connection(control) as connection, contextlib.suppress(OSError):  # no fork means no answer
            if not os.fork():
                try:
                    control.close()
                    _answer(grammars, connection)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    _serve()
