"""`tools.gpu_check`, with parts that go wrong in each way. It takes the same arguments."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

from greenroom.logs import log
from tools.gpu_check.__main__ import main
from tools.gpu_check.parts import PARTS, Part


def hang(check):
    """With the GIL held, as in a stuck driver call, and with a child outside its process group."""
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    check.figure("child", child.pid)
    ctypes.PyDLL(None).sleep(600)


def wait(check):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    check.figure("child", child.pid)
    time.sleep(600)


def crash(check):
    check.figure("before the crash", 7)
    os.abort()


def raise_error(check):
    raise RuntimeError("a planted error")


def fall_back(check):
    verdicts = Path(os.environ["TRITON_CACHE_DIR"], "greenroom")
    verdicts.mkdir(parents=True)
    (verdicts / "card.json").write_text('{"wrong": {"norm": "planted"}}')
    log.warning("Self-check: the Triton kernel norm failed")


def succeed(check):
    log.warning("a harmless warning")
    check.rate("8B, one stream", 123)


if __name__ == "__main__":
    for function in (hang, wait, crash, raise_error, fall_back, succeed):
        name = function.__name__
        PARTS[name] = Part(name, f"tests.tools.faulty_parts:{name}", seconds=1 if function is hang else 100)
    main()
