"""Compiles each grammar on its standard input, and is killed by the kernel if one takes too much time or memory."""

import resource
import signal
import sys

import msgspec

from greenroom.errors import RequestError
from greenroom.frontend.formats import convert_gbnf
from greenroom.runner.grammars import Grammars, Setup

MOST_BYTES = 2 << 30


class Verdict(msgspec.Struct):
    fault: str
    converted: str = ""


def _serve(cpu_seconds: float) -> None:
    def answer(fault: str, converted: str = "") -> None:
        sys.stdout.buffer.write(msgspec.json.encode(Verdict(fault[:500], converted)) + b"\n")
        sys.stdout.flush()

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        grammars = Grammars(*msgspec.json.decode(sys.stdin.buffer.readline(), type=Setup))
    except ValueError as error:
        return answer(f"grammars do not work with this model's tokenizer ({error})")
    answer("")
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # nothing handles it, so it ends native code too
        try:
            converted = convert_gbnf(grammar := msgspec.json.decode(line, type=str))
        except RequestError as error:
            answer(str(error))
        else:
            answer(grammars.compile(converted).get_error(), "" if converted is grammar else converted)
    return None


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
