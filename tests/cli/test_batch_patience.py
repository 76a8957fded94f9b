"""How long `run-batch` waits for its own server, for which one that takes a line at a time stands in."""

import asyncio
import json
import tempfile

import pytest
from aiohttp import web

from greenroom.cli.batch import PAUSES, Client
from greenroom.cli.batch_files import Results, read_batch
from greenroom.errors import GreenroomError

LINES = 3


def answer_batch(folder, handler):
    async def run(socket):
        runner = web.ServerRunner(web.Server(handler, handler_cancellation=True))
        await runner.setup()
        try:
            await web.UnixSite(runner, socket).start()
            await Client(None, socket, None).answer_all(read_batch(source), results, LINES, LINES)
        finally:
            await runner.cleanup()

    wishes = [{"custom_id": str(number), "url": "/v1/completions", "body": {}} for number in range(LINES)]
    (source := folder / "input.jsonl").write_text("\n".join(map(json.dumps, wishes)))
    results = Results(folder / "results.jsonl", [line.id for line in read_batch(source)])
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        asyncio.run(run(f"{short}/http"))
    return results


def refusal():
    return web.json_response({"error": {"message": "It is full"}}, status=503)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("greenroom.cli.batch.PAUSES", [0.01] * len(PAUSES))


def test_a_line_waits_for_as_long_as_other_lines_fill_the_server(tmp_path):
    async def handler(request):
        if seat.locked():
            refused.append(request)
            if len(refused) > LINES * len(PAUSES):
                tried_often.set()
            return refusal()
        async with seat:
            await tried_often.wait()
            return web.json_response({})

    seat, tried_often, refused = asyncio.Lock(), asyncio.Event(), []
    results = answer_batch(tmp_path, handler)
    assert (len(results.places), results.failures) == (LINES, 0)


def test_a_server_that_takes_no_line_ends_the_run(tmp_path):
    async def handler(request):
        return refusal()

    with pytest.raises(GreenroomError, match=r"It is full\. Run the same command"):
        answer_batch(tmp_path, handler)
