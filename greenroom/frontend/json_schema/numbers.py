"""Bounds on numbers. llguidance reads each as a double, and writes out its digits through a 64-bit integer."""

import math
import sys
from typing import Any

from greenroom.frontend.formats.schemas import Schema

BOUNDS = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"
EXACT_INTEGERS = 2**53  # a double holds every integer up to this
LARGEST = 2**63 - 1024  # the last double that fits a 64-bit integer with either sign
MOST_INT64 = 2**63 - 1  # works as an integer's maximum, since llguidance's cast of it saturates
SMALLEST = 1e-40  # each decimal place nests llguidance's regex a level deeper


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def is_exact(value: Any) -> bool:
    """Whether llguidance would write this constant, and not a neighbour of it."""
    if isinstance(value, dict | list):
        return all(map(is_exact, value.values() if isinstance(value, dict) else value))
    if type(value) is not int or abs(value) <= EXACT_INTEGERS or value == MOST_INT64:
        return True
    return abs(value) <= LARGEST and float(value) == value


def bounds_of(schema: Schema, integer: bool, lenient: bool) -> Schema:
    """Bounds that llguidance can take. They admit nothing that the schema's do not, but see `_upper_bound`."""
    low = _upper_bound(schema, "minimum", "exclusiveMinimum", -1, integer, lenient)
    high = _upper_bound(schema, "maximum", "exclusiveMaximum", 1, integer, lenient)
    if low and high and not integer and low[0] + high[0] < 1:
        # llguidance forgets that a whole number is excluded when the other bound is less than 1 away.
        low, high = _inclusive(*low), _inclusive(*high)
    bounds = {}
    if low:
        bounds["exclusiveMinimum" if low[1] else "minimum"] = 0 - low[0]
    if high:
        bounds["exclusiveMaximum" if high[1] else "maximum"] = high[0]
    return bounds


def _upper_bound(
    schema: Schema, inclusive_key: str, exclusive_key: str, sign: int, integer: bool, lenient: bool
) -> tuple[float, bool] | None:
    """The tighter of two bounds, and whether it is exclusive. With a `sign` of -1, a lower bound mirrored.

    One that is too far out is moved in. If lenient it is left out instead, so that no valid number is ruled out.
    """
    given = []
    if is_number(schema.get(inclusive_key)):
        given.append((sign * schema[inclusive_key], schema.get(exclusive_key) is True))  # as draft 4 says "exclusive"
    if is_number(schema.get(exclusive_key)):
        given.append((sign * schema[exclusive_key], True))
    if not given:
        return None
    bound, exclusive = min(given, key=lambda pair: (pair[0], not pair[1]))
    if bound >= sys.float_info.max or (lenient and bound > 2**63):
        return None
    if integer:
        bound, exclusive = math.ceil(bound) - 1 if exclusive else math.floor(bound), False
    if bound >= MOST_INT64 and integer and sign > 0:
        return MOST_INT64, False
    if abs(bound) > EXACT_INTEGERS:
        bound = max(min(bound, LARGEST), -sys.float_info.max)
        # As a fraction's bound it is written with the fewest digits, which may round it outwards.
        return bound if integer and is_exact(bound) else _just_below(bound), False
    if 0 < abs(bound) < SMALLEST:
        return 0 if bound > 0 else -SMALLEST, False
    return bound, exclusive


def _inclusive(bound: float, exclusive: bool) -> tuple[float, bool]:
    if not exclusive or bound != int(bound):
        return bound, exclusive
    return _just_below(bound) if bound else -SMALLEST, False


def _just_below(bound: float) -> float:
    """By a few doubles, since llguidance may read the last digit wrongly."""
    return max(bound - 4 * math.ulp(bound), -sys.float_info.max)
