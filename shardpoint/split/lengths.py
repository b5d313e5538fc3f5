"""Arithmetic on the lengths of axes, which may not be known until the step runs."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

_names = itertools.count(1)


@dataclass(frozen=True)
class Symbolic:
    """Stands for a product of a number and of unknown lengths. A negative name is that of a batch's size."""

    factor: int
    names: tuple[int, ...]


Length = int | Symbolic
Number = Length | None  # None is a number of which nothing is known


def unknown() -> Symbolic:
    return Symbolic(1, (next(_names),))


def batch_size() -> Symbolic:
    """Gives a length that is at least 2, since a batch is split only if it has a row for each replica."""
    return Symbolic(1, (-next(_names),))


def _parts(length: Length) -> tuple[int, tuple[int, ...]]:
    return (length.factor, length.names) if isinstance(length, Symbolic) else (length, ())


def _length(factor: int, names: Iterable[int]) -> Length:
    ordered = tuple(sorted(names))
    return Symbolic(factor, ordered) if factor and ordered else factor


def times(a: Number, b: Number) -> Number:
    if a is None or b is None:
        return None
    (x, of_a), (y, of_b) = _parts(a), _parts(b)
    return _length(x * y, of_a + of_b)


def product(numbers: Iterable[Number]) -> Number:
    total: Number = 1
    for number in numbers:
        total = times(total, number)
    return total


def over(a: Number, b: Number) -> Number:
    """Gives the quotient only if it is certain to be whole."""
    if a is None or not b:
        return None
    (x, of_a), (y, of_b) = _parts(a), _parts(b)
    if x % y or Counter(of_b) - Counter(of_a):
        return None
    return _length(x // y, (Counter(of_a) - Counter(of_b)).elements())


def plus(a: Number, b: Number) -> Number:
    if a is None or b is None:
        return None
    (x, of_a), (y, of_b) = _parts(a), _parts(b)
    return _length(x + y, of_a or of_b) if of_a == of_b or not x or not y else None


def minus(a: Number, b: Number) -> Number:
    return plus(a, times(-1, b))


def grows_with_batch(length: Number) -> bool:
    return isinstance(length, Symbolic) and length.names[0] < 0


def is_never_one(length: Length) -> bool:
    """Tells whether an axis of this length is certain not to be broadcast."""
    return _parts(length)[0] != 1 or grows_with_batch(length)
