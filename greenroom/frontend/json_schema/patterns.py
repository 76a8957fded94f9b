"""Rewrites a `pattern`, as JavaScript or Python reads it, in the syntax of Rust's regex crate that llguidance takes."""

import re
from typing import NamedTuple

SURROGATE_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
ESCAPE = SURROGATE_PAIR + r"|\\[pPux]\{[^}]*\}|\\u\w{4}|\\x\w\w|\\c[A-Za-z]|\\k<\w+>|\\."
# `[^]` is any character to JavaScript, but `[^]]` is anything but a bracket to Python.
CLASS = r"\[\^?(?:\](?=[^\[\\]*\]))?(?:\[:\w+:\]|\\.|[^\]\\])*\]"
TOKEN = re.compile(rf"{ESCAPE}|{CLASS}|\(\?<?[=!]|\{{\d+,?\d*\}}|\{{,\d+\}}|.", re.DOTALL)
CLASS_TOKEN = re.compile(rf"{ESCAPE}|\[:\w+:\]|.", re.DOTALL)
SHORTHAND = re.compile(r"\\[dDsSwWpP]")
BACKREFERENCE = re.compile(r"\\[1-9]|\\k<")
LOOKAROUNDS = "(?=", "(?!", "(?<=", "(?<!"
ANYTHING = r"[\s\S]"
SPELLINGS = {
    "[^]": ANYTHING, "[]": r"[^\s\S]", r"\A": "^", r"\Z": "$", r"\z": "$", "{": r"\{", "}": r"\}",
    r"\0": r"\x00", r"\<": "<", r"\>": ">",
}  # fmt: skip
# llguidance cannot negate a pattern. These are the negations that zod's emails and pydantic's decimals start with.
POSITIVE_FORMS = {
    r"(?!\.)": r"(?=[^.]|$)",
    r"(?!.*\.\.)": r"(?=(?:\.?[^.])*\.?$)",
    r"(?!^[-+.]*$)": r"(?=[-+.]*[^-+.])",
}


class Translation(NamedTuple):
    patterns: list[str]  # a string must match all of them
    exact: bool  # or else they admit more than the pattern does


def translate(pattern: str) -> Translation:
    for negative, positive in POSITIVE_FORMS.items():
        pattern = pattern.replace(negative, positive)
    tokens = TOKEN.findall(pattern)
    parts = []
    if tokens[:1] == ["^"] and not _has_alternatives(tokens):
        # A lookahead at the very start is one more pattern that the whole string must match.
        while tokens[1:2] == ["(?="]:
            end = _group_end(tokens, 1)
            parts.append(["^", "(?:", *tokens[2:end]])
            del tokens[1:end]
    plain = [_plain(part) for part in [tokens, *parts]]
    return Translation([text for text, _ in plain], all(exact for _, exact in plain))


def _plain(tokens: list[str]) -> tuple[str, bool]:
    """Without what no finite automaton of llguidance's can do, and whether there was none of that."""
    texts = []
    exact = True
    at = 0
    while at < len(tokens):
        token = tokens[at]
        end = _group_end(tokens, at) if token in LOOKAROUNDS else at + 1
        if token in (*LOOKAROUNDS, r"\b", r"\B"):
            exact = False
            texts.append("(?:)")  # for a quantifier that follows, which must not fall to the part before
        elif BACKREFERENCE.match(token):
            exact = False
            texts.append(f"(?:{ANYTHING}*)")
        elif token.startswith("[") and len(token) > 1 and token not in SPELLINGS:
            texts.append(_character_class(token))
        else:
            texts.append(_spelled(token))
        at = end
    return "".join(texts), exact


def _character_class(token: str) -> str:
    """To Rust, `[` nests a class, and `&&`, `~~` and `--` are operations on sets."""
    opener = "[^" if token.startswith("[^") else "["
    members = CLASS_TOKEN.findall(token[len(opener) : -1])
    texts = []
    while members:
        is_range = len(members) >= 3 and members[1] == "-" and not any(map(SHORTHAND.match, members[:3]))
        texts.append("-".join(map(_member, members[:3:2])) if is_range else _member(members[0]))
        del members[: 3 if is_range else 1]
    return f"{opener}{''.join(texts)}]"


def _member(token: str) -> str:
    if token == r"\b":
        return r"\x08"
    return "\\" + token if token in ("[", "]", "&", "~", "-", "^") else _spelled(token)


def _spelled(token: str) -> str:
    if re.fullmatch(SURROGATE_PAIR, token):
        return bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be")
    if token.startswith("{,"):  # Python's
        return "{0" + token[1:]
    if token.startswith(r"\c") and len(token) == 3:
        return f"\\x{ord(token[2]) % 32:02x}"
    if token.startswith("\\") and not token.isascii():
        return token[1:]
    return SPELLINGS.get(token, token)


def _group_end(tokens: list[str], start: int) -> int:
    """One past the parenthesis that closes the group."""
    depth = 0
    for at in range(start, len(tokens)):
        depth += tokens[at].startswith("(") - (tokens[at] == ")")
        if not depth:
            return at + 1
    return len(tokens)


def _has_alternatives(tokens: list[str]) -> bool:
    """Outside any group."""
    depth = 0
    for token in tokens:
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            return True
    return False
