"""The `greenroom` command."""

import argparse
import os
import re
import sys

from greenroom import __version__
from greenroom.bench.settings import BenchSettings
from greenroom.cli.flags import ALWAYS_ON, add_settings
from greenroom.config import ServerConfig
from greenroom.errors import ConfigError, GreenroomError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("greenroom", description="An OpenAI-compatible LLM server.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser(
        "serve", help="serve a model", usage="greenroom serve MODEL [flags]", allow_abbrev=False
    )
    serve.add_argument("positional_model", nargs="?", metavar="MODEL", help="A Hugging Face name or a folder")
    add_settings(serve, ServerConfig)
    for name in ALWAYS_ON:
        serve.add_argument(name, action="store_true", dest="ignored", help=argparse.SUPPRESS)
    bench = commands.add_parser(
        "bench", help="measure OpenAI-compatible servers", usage="greenroom bench [URL ...] [flags]", allow_abbrev=False
    )
    bench.add_argument("urls", nargs="*", metavar="URL", help="Servers to load in turn; unset, port 8000 here")
    add_settings(bench, BenchSettings)
    scale = commands.add_parser("scale", help="change a running server's number of ranks", allow_abbrev=False)
    scale.add_argument("ranks", type=int, metavar="N")
    restart = commands.add_parser("restart", help="restart a running server's ranks, one at a time", allow_abbrev=False)
    for client in (scale, restart):
        client.add_argument("--host", default="127.0.0.1")
        client.add_argument("--port", type=int, default=8000)
        client.add_argument("--url", help="in place of --host and --port")
        client.add_argument("--admin-key", help="unset, GREENROOM_ADMIN_KEY")
    return parser


def main() -> None:
    words = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word) for word in sys.argv[1:]]
    parsed, unknown = make_parser().parse_known_args(words)
    try:
        if unknown:
            names = [word.partition("=")[0] for word in unknown if word.startswith("-")]  # a value may be a secret
            problem = f"Greenroom has no flag {', '.join(names)}" if names else f"Unexpected argument {unknown[0]}"
            raise ConfigError(f"{problem}; see `greenroom {parsed.command} --help`")
        _run(vars(parsed))
    except GreenroomError as error:
        sys.exit(f"greenroom: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run(given: dict) -> None:
    # The commands are imported as needed, so that --help and mistakes are answered at once.
    command = given.pop("command")
    if command == "bench":
        from greenroom.cli.bench import bench

        given.setdefault("api_key", os.environ.get("OPENAI_API_KEY") or None)
        bench(given.pop("urls"), BenchSettings.of(given))
        return
    given["admin_key"] = given.get("admin_key") or os.environ.get("GREENROOM_ADMIN_KEY") or None
    if command == "serve":
        from greenroom.cli.serve import serve

        if key := os.environ.get("GREENROOM_API_KEY") or os.environ.get("VLLM_API_KEY"):
            given.setdefault("api_key", [key])
        given.setdefault("data_parallel_key", os.environ.get("GREENROOM_DATA_PARALLEL_KEY") or None)
        del given["ignored"]
        given["model"] = given.pop("positional_model") or given.get("model")
        if not given["model"]:
            raise ConfigError("Name a model: greenroom serve MODEL")
        serve(ServerConfig.of(given))
    else:
        from greenroom.cli.admin import operate

        fields = {"data_parallel_size": given["ranks"]} if command == "scale" else {}
        operate(given["url"] or f"http://{given['host']}:{given['port']}", given["admin_key"], command, fields)
