"""python -m tools.gpu_check [PART ...] [--out FOLDER] [--seconds SECONDS] [--rehearse]"""

import argparse
import math
import signal
import sys
from pathlib import Path

import tools.gpu_check
from tools.gpu_check.parts import PARTS
from tools.gpu_check.records import Output
from tools.gpu_check.report import render, shortfall
from tools.gpu_check.schedule import run_parts


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.gpu_check",
        description=tools.gpu_check.__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:<15} {part.about}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="unset, all of those below, in that order")
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="the folder for figures and logs")
    parser.add_argument("--seconds", type=float, default=math.inf, help="a limit on the whole run")
    parser.add_argument("--rehearse", action="store_true", help="try this script itself on the CPU, with toy models")
    parser.add_argument("--report", action="store_true", help="run nothing, and report on the folder's last run")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part {', '.join(sorted(unknown))}")
    if not arguments.seconds > 0:
        parser.error("--seconds must be positive")

    output = Output(arguments.out.resolve())
    if not arguments.report:
        # The kernel tests take minutes in Triton's interpreter, so a rehearsal has them only by name.
        usual = [name for name in PARTS if name != "kernels" or not arguments.rehearse]
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            run_parts(arguments.parts or usual, output, arguments.rehearse, arguments.seconds)
        except KeyboardInterrupt:
            print("Interrupted", file=sys.stderr)
    if not (records := output.last_run()):
        sys.exit(f"{output.folder} holds no run")
    print(render(records), end="")
    sys.exit(shortfall(records) or 0)


if __name__ == "__main__":
    main()
