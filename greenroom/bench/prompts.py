"""What the clients send."""

import itertools
import random
from pathlib import Path
from typing import Any

from greenroom.bench.settings import BenchSettings
from greenroom.errors import ConfigError
from greenroom.jsonl import read_jsonl

Body = dict[str, Any]
Job = list[Body]  # sent one after the other; a later one's messages follow the chat so far

# Each is one token in the common tokenizers.
WORDS = """time year people way day man thing woman life child world school state family student group country problem
hand part place case week company system program question work government number night point home water room mother
area money story fact month lot right study book eye job word business issue side kind head house service friend
father power hour game line end member law car city name team minute idea body back face level office door health
person art war history party result change morning reason research girl moment air teacher force""".split()  # noqa: SIM905


def read_jobs(settings: BenchSettings) -> list[Job]:
    path, jobs = Path(settings.file or ""), []
    for number, line in read_jsonl(path):
        body = line.get("body", line)  # a line of an OpenAI batch file has its request inside
        if not isinstance(body, dict) or bool(body.get("prompt")) == bool(body.get("messages")):
            raise ConfigError(f"{path}, line {number}: give either `prompt` or `messages`")
        jobs.append([body if "max_completion_tokens" in body else {"max_tokens": settings.output_len} | body])
    if not jobs:
        raise ConfigError(f"{path} has no requests")
    return jobs


def make_jobs(settings: BenchSettings, count: int, recorded: list[Job], rng: random.Random) -> list[Job]:
    def words(length: int) -> str:
        return " ".join(rng.choices(WORDS, k=length))

    def around(mean: int) -> int:
        return max(1, round(mean * sizes.uniform(1 - settings.spread, 1 + settings.spread)))

    def request(turn: int) -> Body:
        text, limits = (
            words(around(settings.input_len)),
            {"max_tokens": around(settings.output_len), "ignore_eos": True},
        )
        if not (settings.chat or turns > 1):
            return {"prompt": f"{prefix} {text}".lstrip(), **limits}
        system = [{"role": "system", "content": prefix}] if prefix and not turn else []
        return {"messages": [*system, {"role": "user", "content": text}], **limits}

    if recorded:
        return list(itertools.islice(itertools.cycle(recorded), count))
    sizes = random.Random(0)  # the same work under every seed
    prefix = "" if settings.prompts == "random" else words(settings.prefix_len)
    turns = settings.turns if settings.prompts == "many-turn" else 1
    return [[request(turn) for turn in range(turns)] for _ in range(count)]
