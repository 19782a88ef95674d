"""Bisection over topological ranges, which descends from an assignment that passes."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mpsearch.records.formats import Array, Floats, Mask


def halve(positions: Array, groups: Array, weight: Floats) -> list[Array]:
    """Two topological ranges of about equal weight. A group is cut only when nothing else is left."""
    ordered = positions[np.lexsort((positions, groups[positions]))]
    cuts = np.flatnonzero(np.diff(groups[ordered])) + 1
    if not len(cuts):
        cuts = np.arange(1, len(ordered))
    if not len(cuts):
        return []
    total = np.cumsum(weight[ordered])
    return np.split(ordered, [cuts[np.abs(total[cuts - 1] - total[-1] / 2).argmin()]])


def next_steps(
    good: Mask, target: Mask, failures: Sequence[Mask], groups: Array, weight: Floats, least: float = 0.0
) -> Iterator[Mask]:
    """`good` plus one more range of `target`, the heaviest range first, down to ranges that weigh `least`.

    A range is halved once a known failure lies within it and `good`. Since everything outside both stays FP32,
    no fault can hide another. The steps depend on the arguments alone, so any process can take the next one.
    """
    tick = itertools.count()
    pending: list[tuple[float, int, Array]] = []

    def push(positions: Array) -> None:
        rest = positions[~good[positions]]
        if len(rest) and weight[rest].sum() >= least:
            heapq.heappush(pending, (-weight[rest].sum(), next(tick), positions))

    unexplained = [failure & ~good for failure in failures]
    push(np.flatnonzero(target))
    while pending:
        positions = heapq.heappop(pending)[2]
        step = good.copy()
        step[positions] = True
        if any(rest.any() and not (rest & ~step).any() for rest in unexplained):
            for half in halve(positions, groups, weight):
                push(half)
        else:
            yield step


def descend(
    passes: Callable[[Mask], bool],
    good: Mask,
    target: Mask,
    groups: Array,
    weight: Floats,
    most_steps: int,
    least: float = 0.0,
) -> Mask:
    """Returns as much of `target`, which is known to fail, as passes when added to `good`."""
    failures = [target]
    for _ in range(most_steps):
        step = next(next_steps(good, target, failures, groups, weight, least), None)
        if step is None:
            break
        if passes(step):
            good = step
        else:
            failures.append(step)
    return good
