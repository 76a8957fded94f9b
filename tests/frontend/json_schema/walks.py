"""A vocabulary of single bytes, in which grammars are quick to walk at random."""

import functools
import json

import numpy as np
import tokenizers

from greenroom.errors import RequestError
from greenroom.frontend.formats import Structure, structure_grammar
from greenroom.frontend.json_schema.rewriting import Detail
from greenroom.frontend.vetting_process import judge
from greenroom.runner.grammars import Grammars

EOS = 256
LONGEST_WALK = 5000


def byte_setup():
    """Each byte's token has that byte as its id."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    return tokenizer.to_str(), EOS + 1, [EOS]


@functools.cache
def grammars():
    return Grammars(*byte_setup())


def finished(grammar, detail=Detail.ALL):
    verdict = judge(grammars(), grammar, detail)
    if verdict.fault:
        raise RequestError(verdict.fault)
    return grammars().compile(verdict.grammar)


def compiled(schema, lenient=False, detail=Detail.ALL):
    return finished(structure_grammar(Structure("json", schema, lenient)), detail)


def admits(matcher, value):
    return admits_text(matcher, json.dumps(value, ensure_ascii=False))


def admits_text(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def walk(matcher, generator):
    """A random text of the grammar. What ends a value grows likelier as it goes."""
    matcher, text = matcher.deep_copy(), bytearray()
    weights = np.ones(EOS + 1)
    weights[128:EOS] = 0.02
    weights[list(b"[{,.@")] = 4
    while len(text) < LONGEST_WALK:
        weights[[*b'"]}', EOS]] = 2 + len(text) / 10
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[: EOS + 1]
        assert not matcher.is_error(), (text, matcher.get_error())
        sums = (weights * allowed).cumsum()
        token = int(sums.searchsorted(generator.random() * sums[-1], side="right"))
        if token == EOS:
            return text.decode()
        assert matcher.consume_token(token), (text, matcher.get_error())
        text.append(token)
    raise AssertionError(f"The walk did not end: {text[:300]}")
