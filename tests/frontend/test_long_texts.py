"""A text that is tokenized in windows gets the tokens that the tokenizer gives it whole."""

import random

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from greenroom.frontend import long_texts
from greenroom.frontend import tokenizer as tokenizer_module
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.models.hub import SETTINGS_FILES
from tests.models_for_tests import SMOL

# Byte-level BPE with single digits, with trimmed offsets and with groups of three digits; WordPiece; Unigram.
MODELS = [
    SMOL,
    "FacebookAI/roberta-base",
    "HuggingFaceTB/SmolLM3-3B",
    "sentence-transformers/all-MiniLM-L6-v2",
    "FacebookAI/xlm-roberta-base",
]
PIECES = [" the", "ing", " ", "\n", "\r\n", "7", "a", "ab", "語", "日本", "🎉", "é", "=", "<|im_end|>", "</s>", "[SEP]"]


def texts():
    """Runs of one piece are what make a token depend on text far from it."""
    rng = random.Random(0)
    for longest_run in 1, 30, 5000:
        text = ""
        while len(text) < 40_000:
            text += rng.choice(PIECES) * rng.randint(1, longest_run)
        yield text
    yield from (piece * 20_001 for piece in "7a 語")


@pytest.mark.parametrize("name", MODELS)
def test_windows_give_the_whole_texts_tokens_and_stay_small(name, monkeypatch):
    monkeypatch.setattr(long_texts, "WINDOW", 4099)
    monkeypatch.setattr(tokenizer_module, "MOST_WHOLE_CHARACTERS", 4099)
    folder = snapshot_download(name, allow_patterns=SETTINGS_FILES)
    ours, oracle = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    is_unigram = name == MODELS[-1]
    for number, text in enumerate(texts()):
        assert ours.encode(text, add_special_tokens=True) == oracle(text).input_ids, text[:20]
        if number < 2 or not is_unigram:  # its long runs need wider windows
            assert len(list(ours.encode_in_runs(text, add_special_tokens=False))) > 5, text[:20]
