"""Arithmetic that works alike on integers and on numpy columns, without importing numpy.

A family's rules are written once with it. They then check one config in a server, and a whole space in the tuner.
"""

from collections.abc import Iterable
from typing import Any

Number = Any  # a number, or a numpy array of them


def ceil_div(value: Number, divisor: Number) -> Number:
    return -(-value // divisor)


def round_up(value: Number, multiple: Number) -> Number:
    return ceil_div(value, multiple) * multiple


def round_down(value: Number, multiple: Number) -> Number:
    return value // multiple * multiple


def where(condition: Number, then: Number, otherwise: Number) -> Number:
    return otherwise + (then - otherwise) * condition


def least(first: Number, *others: Number) -> Number:
    for other in others:
        first = where(other < first, other, first)
    return first


def most(first: Number, *others: Number) -> Number:
    for other in others:
        first = where(other > first, other, first)
    return first


def largest_within(limit: Number, ascending: Iterable[int]) -> Number:
    """The largest choice that does not pass `limit`; the first, if all do."""
    best, *choices = ascending
    for choice in choices:
        best = where(choice <= limit, choice, best)
    return best
