"""Logged values, kept as sums so that the mean over workers with uneven shares is exact."""

from collections.abc import Iterable

Sums = dict[str, tuple[float, int]]  # by name: the sum of some elements, and how many they are


def added(parts: Iterable[Sums]) -> Sums:
    totals: Sums = {}
    for name, (total, count) in (item for part in parts for item in part.items()):
        before = totals.get(name, (0.0, 0))
        totals[name] = before[0] + total, before[1] + count
    return totals


def means(parts: Iterable[Sums]) -> dict[str, float]:
    return {name: total / count for name, (total, count) in added(parts).items() if count}
