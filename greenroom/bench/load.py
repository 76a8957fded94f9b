"""Runs one load against one server."""

import asyncio
import random
import time
from collections.abc import Callable

import aiohttp

from greenroom.bench.client import Client, Trace
from greenroom.bench.prompts import Job, make_jobs
from greenroom.bench.results import Run, summarize
from greenroom.bench.settings import BenchSettings
from greenroom.errors import GreenroomError
from greenroom.jobs import work_through

REQUESTS_PER_CLIENT, SECONDS_OF_ARRIVALS = 4, 20
WARM_UP = {"messages": [{"role": "user", "content": "Hello"}], "prompt": "Hello"}


async def run_load(
    settings: BenchSettings, url: str, level: float, recorded: list[Job], progress: Callable[[int, int], None]
) -> Run:
    """`level` is a rate if the settings have rates, and else a number of clients."""

    async def do(job: Job) -> None:
        history: list[dict] = []
        for body in job:
            messages = history + body["messages"] if history else body.get("messages")
            traces.append(trace := await client.send(body | {"messages": messages}))
            progress(len(traces), total)
            if len(job) > 1:
                history = [*(messages or ()), {"role": "assistant", "content": trace.text}]

    rng = random.Random(None if settings.seed is None else f"{settings.seed} {level}")
    count = (
        settings.requests or len(recorded) or level * (SECONDS_OF_ARRIVALS if settings.rate else REQUESTS_PER_CLIENT)
    )
    jobs, traces = make_jobs(settings, max(1, int(count)), recorded, rng), list[Trace]()
    total = sum(map(len, jobs))
    async with _session(settings) as session:
        client = Client(session, url, settings.extra_body or {})
        client.model = settings.model or await client.find_model()
        kind = "messages" if jobs[0][0].get("messages") else "prompt"
        if error := (await client.send({kind: WARM_UP[kind], "max_tokens": 2})).error:
            raise GreenroomError(f"{url} failed a first request: {error}")
        progress(0, total)
        started = due = time.perf_counter()
        if settings.rate:
            async with asyncio.TaskGroup() as group:
                for job in jobs:
                    await asyncio.sleep(due - time.perf_counter())
                    group.create_task(do(job))
                    due += rng.expovariate(level)
        else:
            await work_through(jobs, do, int(level))
        load = f"{level:g}/s" if settings.rate else f"{min(level, len(jobs))} at once"
        return summarize(url, client.model, load, traces, time.perf_counter() - started)


def _session(settings: BenchSettings) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=settings.timeout, sock_read=settings.timeout),
        read_bufsize=1 << 24,  # which also limits a line
    )
