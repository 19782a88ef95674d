"""Matches a detector's rows with FP32's, so that a box may come or go where FP32 has it near a threshold or a tie."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from mpsearch.records.formats import Array
from mpsearch.records.signature import Outputs
from mpsearch.similarity.rows import MOST_ROWS, differences

_FIRM = 1e3
"""This outweighs any distance between two rows."""


@dataclass(frozen=True)
class Detections:
    """All the rows that FP32 gives on one sample when its near ties are tipped, in outputs that share their rows."""

    axes: Mapping[str, int]
    rows: Outputs
    """For each output, an array with one of these rows at each position of its first axis."""
    lists: Array
    """For each row, its place on the axes before that of the rows, which are usually a batch."""
    is_sure: Array
    """Marks the rows that no tipping removes."""

    def matching(self, actual: Outputs) -> Outputs:
        """Returns FP32's row for each of the candidate's. It returns nothing if there are too many or too few."""
        found = {name: _rows(actual[name], axis) for name, axis in self.axes.items()}
        count, *others = {len(rows) for rows in found.values()}
        fit = all(rows.shape[1:] == self.rows[name].shape[1:] for name, rows in found.items())
        if others or not fit or not self.is_sure.sum() <= count <= len(self.lists):
            return {}
        name, axis = next(iter(self.axes.items()))
        cost = _FIRM * (2.0 * (self.lists[:, None] != _lists(actual[name], axis)) - self.is_sure[:, None])
        for name, rows in found.items() if count else ():
            cost += differences(*(item.reshape(len(item), -1).T for item in (self.rows[name], rows))).clip(max=1)
        chosen = scipy.optimize.linear_sum_assignment(cost.T)[1]
        return {name: rows[chosen].reshape(actual[name].shape) for name, rows in self.rows.items()}


def pool_detections(versions: Sequence[Outputs]) -> Iterator[Detections]:
    """Pools the outputs of FP32 and of its tipped runs. Outputs belong together if they always have as many rows."""
    groups: dict[tuple[int, ...], dict[str, int]] = {}
    for name in versions[0]:
        shapes = [np.atleast_1d(item[name]).shape for item in versions]
        # The rows lie along the axis whose size changes, or is 0. In a padded output, that is the longest.
        changing = [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len({*sizes}) > 1 or not sizes[0]]
        if len(changing) < 2 and len(set(map(len, shapes))) == 1:
            axis = changing[0] if changing else int(np.argmax(shapes[0]))
            groups.setdefault(tuple(math.prod(shape[: axis + 1]) for shape in shapes), {})[name] = axis
    for counts, axes in groups.items():
        if max(counts) <= MOST_ROWS:
            yield _pooled(versions, axes)


def _pooled(versions: Sequence[Outputs], axes: Mapping[str, int]) -> Detections:
    """A row that repeats, as padding does, is in the pool as often as any version has it."""
    rows = {name: np.concatenate([_rows(item[name], axis) for item in versions]) for name, axis in axes.items()}
    name, axis = next(iter(axes.items()))
    lists, places, votes, start = [_lists(item[name], axis) for item in versions], {}, Counter[object](), 0
    for numbers in lists:
        repeats = Counter[object]()
        for place, number in enumerate(numbers.tolist(), start):
            repeats[row := (number, *(values[place].tobytes() for values in rows.values()))] += 1
            places[key := (row, repeats[row])] = place
            votes[key] += 1
        start += len(numbers)
    kept, is_sure = list(places.values()), np.array([votes[key] == len(versions) for key in places], bool)
    return Detections(axes, {name: item[kept] for name, item in rows.items()}, np.concatenate(lists)[kept], is_sure)


def _rows(values: Array, axis: int) -> Array:
    shape = np.atleast_1d(values).shape
    return values.reshape(math.prod(shape[: axis + 1]), *shape[axis + 1 :])


def _lists(values: Array, axis: int) -> Array:
    shape = np.atleast_1d(values).shape
    return np.repeat(np.arange(math.prod(shape[:axis])), math.prod(shape[axis : axis + 1]))
