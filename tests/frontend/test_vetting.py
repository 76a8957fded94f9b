import asyncio
import json

import psutil
import pytest
import uvloop

from greenroom.errors import RequestError
from greenroom.frontend.formats import Structure, structure_grammar
from greenroom.frontend.vetting import Vetter
from greenroom.frontend.vetting_seats import Seats
from tests.frontend.json_schema.walks import admits, byte_setup, grammars


def small(name):
    return structure_grammar(Structure("json", {"const": name}))


def slow(name, lenient=False):
    """Each of its objects takes llguidance a few tenths of a second."""
    parts = {
        f"{name}{part}": {"type": "object", "properties": {f"{part}.{n}": {"type": "null"} for n in range(2000)}}
        for part in range(8)
    }
    return structure_grammar(Structure("json", {"type": "object", "properties": parts}, lenient))


def with_vetter(test, **settings):
    async def run():
        vetter = Vetter(byte_setup, **settings)
        try:
            await test(vetter)
        finally:
            vetter.close()

    uvloop.run(run())


def children(vetter):
    return {child.pid for child in psutil.Process(vetter._forker.process.pid).children()}


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_what_takes_too_long_is_refused_if_strict_and_else_loosened():
    async def test(vetter):
        with pytest.raises(RequestError, match=r"`schema` cannot be enforced: it is too complex to compile in 0\.1 s"):
            await vetter.check(slow("a"), "schema")
        matcher = grammars().compile(await vetter.check(slow("a", lenient=True), "schema"))
        assert admits(matcher, {"a0": {"0.7": None}})
        assert not admits(matcher, {"a0": 1})

    with_vetter(test, cpu_seconds=0.1)


def test_slow_grammars_hold_up_no_small_one_and_stop_when_their_clients_leave():
    async def test(vetter):
        await vetter.check(small("first"), "schema")
        process = vetter._forker.process
        checks = [asyncio.create_task(vetter.check(slow(name), "schema")) for name in "abcdef"]
        await until(lambda: vetter._slow_seats._waiting)
        await vetter.check(small("second"), "schema")
        assert not any(check.done() for check in checks)
        spent = psutil.Process(min(children(vetter)))
        for check in checks:
            check.cancel()
        await until(lambda: not children(vetter))
        assert not spent.is_running() and not vetter._trials
        await vetter.check(small("third"), "schema")
        assert vetter._forker.process is process

    with_vetter(test, cpu_seconds=600)


def test_a_check_outlives_the_client_that_began_it_if_another_shares_it():
    async def test(vetter):
        leaving, staying = (asyncio.create_task(vetter.check(small("a"), "schema")) for _ in range(2))
        await until(lambda: vetter._forker.process)
        leaving.cancel()
        assert admits(grammars().compile(await staying), "a")

    with_vetter(test)


def test_a_grammar_is_not_blamed_for_a_kill_from_outside():
    async def test(vetter):
        await vetter.check(small("a"), "schema")
        vetter._forker.process.kill()
        assert admits(grammars().compile(await vetter.check(small("b"), "schema")), "b")

    with_vetter(test)


def test_a_worker_is_told_that_a_grammar_is_slow_to_compile():
    async def test(vetter):
        wide = {"properties": {f"key{n}": {"type": "null"} for n in range(2000)}}
        assert json.loads(await vetter.check(structure_grammar(Structure("json", wide)), "schema"))["grade"] > 0

    with_vetter(test)


def test_the_newest_the_smallest_and_the_oldest_each_get_a_seat_soon():
    async def sit(name, size):
        async with seats.taken(size):
            order.append(name)

    async def test():
        async with seats.taken(0):
            sizes = {"leaves": 1, "oldest": 9, "a": 9, "smallest": 2, "b": 9, "newest": 9}
            tasks = [asyncio.create_task(sit(*pair)) for pair in sizes.items()]
            await asyncio.sleep(0)
            tasks.pop(0).cancel()
            await asyncio.sleep(0)
        await asyncio.gather(*tasks)

    seats, order = Seats(1), []
    uvloop.run(test())
    assert set(order[:3]) == {"newest", "smallest", "oldest"}
