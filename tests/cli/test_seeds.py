"""Which runs repeat their samples."""

import pytest

from greenroom import LLM
from greenroom.cli.main import read_command
from greenroom.frontend.frontend import seed_source


def draws_twice(config):
    return [seed_source(config, f"api-0.3@{node}").getrandbits(63) for node in ("aaaaaa", "bbbbbb")]


@pytest.mark.parametrize("words", [["serve", "m"], ["run-batch", "m", "-i", "in", "-o", "out"]])
def test_commands_draw_fresh_seeds_unless_they_are_given_one(words):
    assert len(set(draws_twice(read_command(words)[1]["config"]))) == 2
    assert len(set(draws_twice(read_command([*words, "--seed", "0"])[1]["config"]))) == 1


@pytest.mark.parametrize(("keywords", "different"), [({}, 1), ({"seed": None}, 2)])
def test_a_script_repeats_itself_unless_it_asks_not_to(monkeypatch, keywords, different):
    def stop_with_draws(config):
        raise InterruptedError(draws_twice(config))

    monkeypatch.setattr("greenroom.frontend.llm.EmbeddedEngine", stop_with_draws)
    with pytest.raises(InterruptedError) as caught:
        LLM("m", **keywords)
    assert len(set(caught.value.args[0])) == different
