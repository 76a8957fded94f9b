"""Text to tokens, and single tokens to bytes."""

import copy
import functools
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import Encoding, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from greenroom.frontend.long_texts import WINDOW, encode_in_windows
from greenroom.models.hub import load_tokenizer

MOST_WHOLE_CHARACTERS = 2 * WINDOW
REPLACEMENT = "\ufffd"
# Two noncharacters. Inside a control token's text they keep it from being that token, and then they are dropped.
BREAKER = "\ufdd0\ufdef"
BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Tokenizer:
    def __init__(self, folder: str) -> None:
        self.pretrained = load_tokenizer(folder)
        self.backend = backend = self.pretrained.backend_tokenizer
        steps = pre_tokenizers.Split(BREAKER, "removed"), backend.pre_tokenizer
        backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        added = backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: key for key, token in added.items()}
        self.special_ids = frozenset(key for key, token in added.items() if token.special)
        self.anchor = self.encode("a", add_special_tokens=False)[-1:]
        self._cutting = threading.Lock()
        self.token_bytes = functools.cache(self._token_bytes)
        self.token_text = functools.cache(self._token_text)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return [token for run in self.encode_in_runs(text, add_special_tokens) for token in run]

    def count(self, text: str) -> int:
        return sum(map(len, self.encode_in_runs(text, add_special_tokens=False)))

    def encode_in_runs(self, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
        """A long text's ids come in several runs, so that memory stays bounded and the caller may stop early."""
        if len(text) <= MOST_WHOLE_CHARACTERS:
            # The batch call is the one that lets go of the GIL.
            yield self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
            return
        sample = self.backend.encode("a", add_special_tokens=add_special_tokens)
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        yield sample.ids[: own[0]]
        yield from encode_in_windows(self.backend, text)
        yield sample.ids[own[-1] + 1 :]

    def encode_cut(
        self, texts: Sequence[str | tuple[str, str]], add_special_tokens: bool, most: int, side: str
    ) -> list[Encoding]:
        """The special tokens stay, and of a pair the longer text is cut first."""
        with self._cutting:
            self._cutter.enable_truncation(most, direction=side)
            return self._cutter.encode_batch_fast(texts, add_special_tokens=add_special_tokens)

    @functools.cached_property
    def _cutter(self) -> Any:
        return copy.deepcopy(self.backend)

    def _token_bytes(self, token: int) -> bytes:
        """A token's own bytes, which need not be whole characters."""
        # After an anchor, because some decoders drop the space that the first token starts with.
        anchor, both = (
            self.backend.decode(ids, skip_special_tokens=False) for ids in (self.anchor, [*self.anchor, token])
        )
        text, piece = both.removeprefix(anchor), self.backend.id_to_token(token) or ""
        if REPLACEMENT in text and REPLACEMENT not in piece:
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(byte[1])
            if BYTE_OF.keys() >= set(piece):
                return bytes(map(BYTE_OF.__getitem__, piece))
        return text.encode()

    def _token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="backslashreplace")
