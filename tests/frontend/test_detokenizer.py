import random

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from greenroom.frontend.detokenizer import Detokenizer, StopScanner
from greenroom.frontend.tokenizer import Tokenizer
from tests.models_for_tests import SMOL

TEXT = " naïve 日本語 🎉🎉 a b,\n done"


@pytest.fixture(scope="module", params=["byte level", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    if request.param == "byte level":
        return Tokenizer(SMOL)
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abdenov,", "▁a", "▁b"]
    backend = Backend(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence(list(steps))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(
        folder := tmp_path_factory.mktemp("sp")
    )
    return Tokenizer(str(folder))


def stream(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt, tokenizer.special_ids)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize("prompt", ["a", "b 🎉", "b 🎉日", "ab\n"])
def test_output_keeps_its_first_space_and_splits_no_character(tokenizer, prompt):
    tokens = tokenizer.encode(TEXT, False)
    assert "".join(stream(tokenizer, tokenizer.encode(prompt, False), tokens)) == TEXT
    assert b"".join(map(tokenizer.token_bytes, tokens)) == TEXT.encode()


def test_a_prompt_that_ends_inside_a_character_does_not_leak_into_the_output(tokenizer):
    prompt = tokenizer.encode("ab🎉", False)[:-1]
    assert "".join(stream(tokenizer, prompt, tokenizer.encode("done", False))) == "done"


@pytest.mark.parametrize("seed", range(20))
def test_any_tokens_give_what_the_tokenizer_decodes(seed):
    tokenizer, rng = Tokenizer(SMOL), random.Random(seed)
    tokens = [rng.randrange(rng.choice([300, 49152])) for _ in range(200)]
    assert "".join(stream(tokenizer, [100], tokens)) == tokenizer.pretrained.decode(tokens, skip_special_tokens=True)


def test_broken_bytes_are_not_held_for_ever(tokenizer):
    broken = next(token for token in range(300) if tokenizer.token_bytes(token) == b"\xe6")
    pieces = stream(tokenizer, tokenizer.encode("a", False), [broken] * 300)
    assert "".join(pieces) == "\ufffd" * 300
    assert len(pieces[-1]) < 100


@pytest.mark.parametrize("seed", range(200))
def test_stop_strings_do_not_depend_on_chunking(seed):
    rng = random.Random(seed)
    text, include = "".join(rng.choices("abc", k=30)), rng.random() < 0.5
    stops = ["".join(rng.choices("abc", k=rng.randint(2, 6))) for _ in range(rng.randint(1, 3))]
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    longest = end and max((stop for stop in stops if text[:end].endswith(stop)), key=len)
    scanner, sent, stop, rest = StopScanner(stops, include), "", None, text
    while rest and not stop:
        size = rng.randint(1, 5)
        piece, stop = scanner.push(rest[:size], armed=True)
        sent, rest = sent + piece, rest[size:]
        assert not scanner.held or any(one.startswith(scanner.held) for one in stops)
    assert (sent + scanner.held, stop) == (text[: end if include or not end else end - len(longest)], longest)
