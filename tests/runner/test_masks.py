import threading

from llguidance import LLParserLimits

from greenroom.frontend.formats import Structure, structure_grammar
from greenroom.runner import grammars as grammars_module
from greenroom.runner import lanes as lanes_module
from greenroom.runner.grammars import SLOWEST_GRADE, Grammars
from greenroom.runner.lanes import Job, Lane
from greenroom.runner.masks import Mask, Matcher
from tests.frontend.json_schema.walks import EOS, byte_setup, grammars


def new_lanes():
    return [Lane() for _ in range(SLOWEST_GRADE + 1)]


def block(lane):
    """The lane does nothing more until the event is set."""
    release = threading.Event()
    Job(lane, "blocker", release.wait)
    return release


def write(mask, text):
    for token in [*text.encode(), EOS]:
        assert mask.along([])[0].allow(token)
        assert mask.take(token) == ""


def mask_of(grammar, lanes, compiler=grammars):
    output = []
    return Mask(output, Matcher(grammar, output, compiler, lanes), None, [], [EOS])


def test_a_quick_grammar_does_not_wait_for_slow_ones():
    lanes, grammar = new_lanes(), structure_grammar(Structure("regex", "ab+"))
    release = block(lanes[SLOWEST_GRADE])
    slow = mask_of(f'{{"grade": {SLOWEST_GRADE}, {grammar[1:]}', lanes)
    write(mask_of(grammar, lanes), "abb")
    assert not slow.matcher.pending.done()
    release.set()
    write(slow, "abbb")


def test_groups_take_turns():
    lane, order = Lane(), []
    release = block(lane)
    jobs = [Job(lane, name, lambda name=name: order.append(name)) for name in "aaab"]
    release.set()
    for job in jobs:
        job.ask().result()
    assert order == list("abaa")


def test_work_that_nobody_asks_for_is_not_done(monkeypatch):
    monkeypatch.setattr(lanes_module, "FORGOTTEN_SECONDS", -1)
    lane, done = Lane(), []
    job = Job(lane, "left", lambda: done.append(True))
    lane._thread.submit(int).result()
    assert not done
    monkeypatch.undo()
    job.ask().result()
    assert done


def test_replies_go_on_when_the_lexer_that_they_share_is_full(monkeypatch):
    monkeypatch.setattr(grammars_module, "SCHEMA_LIMITS", LLParserLimits(max_lexer_states=400))
    compiler, grammar = Grammars(*byte_setup()), structure_grammar(Structure("regex", "[a-d]*a[a-d]{12}"))
    text = "".join(f"{n:08b}" for n in range(37, 70)).translate({48: "a", 49: "b"}) + "a" * 13
    plain = compiler.compile(grammar)
    for token in text.encode():
        plain.consume_token(token)
        plain.compute_bitmask()
    assert "too many states" in plain.get_error()
    lanes = new_lanes()
    first, waiting = (mask_of(grammar, lanes, lambda: compiler) for _ in range(2))
    waiting.along([])
    write(first, text)
    write(waiting, "a" * 13)
    write(mask_of(grammar, lanes, lambda: compiler), "c" + text)
