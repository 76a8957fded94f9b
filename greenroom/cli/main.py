"""The `greenroom` command."""

import argparse
import os
import pkgutil
import re
import sys
from functools import partial
from typing import Any

from greenroom import __version__
from greenroom.bench.settings import BenchSettings
from greenroom.cli.flags import ALWAYS_ON, add_settings, suggestion
from greenroom.cli.sources import client_key, read_config, take_json_keys
from greenroom.config import EngineConfig, ServerConfig, Settings
from greenroom.errors import ConfigError, GreenroomError
from greenroom.urls import bracketed

# They are imported as needed, so that --help and mistakes are answered at once.
COMMANDS = {
    "serve": "greenroom.cli.serve:serve",
    "chat": "greenroom.cli.chat:chat",
    "status": "greenroom.cli.operate:status",
    "scale": "greenroom.cli.operate:scale",
    "restart": "greenroom.cli.operate:restart",
    "run-batch": "greenroom.cli.batch:run_batch",
    "bench": "greenroom.cli.bench:bench",
}
CONFIGS: dict[str, type[Settings]] = {"serve": ServerConfig, "run-batch": EngineConfig, "bench": BenchSettings}
Layout = partial(argparse.HelpFormatter, max_help_position=36)


def make_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The whole, and each command's."""

    def command(name: str, usage: str, summary: str) -> argparse.ArgumentParser:
        words = {"help": summary, "description": f"{summary}.", "usage": f"greenroom {name} {usage}[flags]"}
        return commands.add_parser(name, allow_abbrev=False, formatter_class=Layout, **words)  # type: ignore[arg-type]

    parser = argparse.ArgumentParser(
        "greenroom", description="An LLM server that loses no request.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")
    serve = command("serve", "MODEL ", "Serve a model")
    chat = command("chat", "", "Chat with a running server")
    chat.add_argument("--model-name", metavar="NAME", help="The model or adapter; unset, the server's first")
    chat.add_argument("--system-prompt", metavar="TEXT", help="What the chat starts with")
    chat.add_argument("--quick", "-q", metavar="TEXT", help="Send this one message, and exit")
    status = command("status", "", "Show a running server's actors")
    status.add_argument("--watch", action="store_true", help="Keep the table current")
    scale = command("scale", "N ", "Change a running server's number of ranks")
    scale.add_argument("ranks", type=int, metavar="N")
    restart = command("restart", "", "Restart a running server's ranks, one at a time")
    for client, key in ((chat, "api"), (status, "api"), (scale, "admin"), (restart, "admin")):
        client.add_argument("--host", default="127.0.0.1", help="The server's address (default: %(default)s)")
        client.add_argument("--port", type=int, default=8000, help="Its port (default: %(default)s)")
        client.add_argument("--url", help="In place of --host and --port")
        client.add_argument(f"--{key}-key", metavar="KEY", help=f"Unset, GREENROOM_{key.upper()}_KEY")
    batch = command("run-batch", "MODEL -i FILE -o FILE ", "Answer an OpenAI batch file; run it again to resume")
    batch.add_argument("--input-file", "-i", metavar="FILE", required=True, help="One request on each line")
    batch.add_argument("--output-file", "-o", metavar="FILE", required=True, help="One result on each line")
    batch.add_argument("--url", help="A running server to use, in place of MODEL")
    names = {"nargs": "+", "metavar": "NAME", "default": argparse.SUPPRESS}
    batch.add_argument("--served-model-name", help="The names that the lines may use", **names)  # type: ignore[arg-type]
    for engine in (serve, batch):
        engine.add_argument("positional_model", nargs="?", metavar="MODEL", help="A Hugging Face name or a folder")
        engine.add_argument("--config", metavar="FILE", help="YAML with long flags as keys; the command line wins")
        for name in ALWAYS_ON:
            engine.add_argument(name, action="store_true", dest="ignored", help=argparse.SUPPRESS)
    bench = command("bench", "[URL ...] ", "Measure OpenAI-compatible servers")
    bench.add_argument("urls", nargs="*", metavar="URL", help="Servers to load in turn; unset, port 8000 here")
    for name, kind in CONFIGS.items():
        add_settings(commands.choices[name], kind)
    return parser, commands.choices


def read_command(words: list[str]) -> tuple[str, dict[str, Any]]:
    """The command, and its function's keywords."""
    words = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word) for word in words]
    parser, parsers = make_parser()
    if words and not words[0].startswith("-") and words[0] not in parsers:
        raise ConfigError(f"There is no command {words[0]}{suggestion(words[0], parsers)}; see `greenroom --help`")
    words, keys = take_json_keys(words)
    parsed, unknown = parser.parse_known_args(words or ["--help"])
    given, command = vars(parsed), vars(parsed).pop("command")
    if unknown:
        known = parsers[command]._option_string_actions
        names = [word.partition("=")[0] for word in unknown if word.startswith("-")]  # a value may be a secret
        listed = ", ".join(name + suggestion(name, known) for name in names)
        problem = f"Greenroom has no flag {listed}" if names else f"Unexpected argument {unknown[0]}"
        raise ConfigError(f"{problem}; see `greenroom {command} --help`")
    if command == "bench":
        given.setdefault("api_key", os.environ.get("OPENAI_API_KEY") or None)
        return command, {"urls": given.pop("urls"), "settings": BenchSettings.of(given)}
    if command not in CONFIGS:
        url, host, port = (given.pop(name) for name in ("url", "host", "port"))
        key_name = "api_key" if "api_key" in given else "admin_key"
        url = url or f"http://{bracketed(host)}:{port}"
        return command, {"url": url, "key": given.pop(key_name) or client_key(key_name)} | given
    own = {name: given.pop(name) for name in ("input_file", "output_file", "url") if name in given}
    if own.get("url"):
        if given["positional_model"] or given["config"] or keys or len(given) > 3:
            raise ConfigError("With --url the server has its own model and flags; give only the two files")
        return command, own | {"key": client_key("api_key")}
    return command, own | {"config": read_config(given, keys, command)}


def main() -> None:
    try:
        command, keywords = read_command(sys.argv[1:])
        pkgutil.resolve_name(COMMANDS[command])(**keywords)
    except GreenroomError as error:
        sys.exit(f"greenroom: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`; a normal exit would try to flush again
        os._exit(141)
