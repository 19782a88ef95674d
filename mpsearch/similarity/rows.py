"""Matches the rows of outputs that a TopK ordered, so that swapping rows whose scores nearly tie is no error."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy

from mpsearch.records.formats import Array, Floats, is_float
from mpsearch.records.measurement import USUAL_ERROR
from mpsearch.records.signature import Outputs

MOST_ROWS = 4096
"""Matching takes memory in the square of this."""
NEAR_TIE = USUAL_ERROR
"""Scores this close, relative to their size or their range, may change places."""
_MOST_DROPPED = 0.03
"""The share of the rows that may lose their place to a runner-up."""
_SAME_ROW = 0.01**2
"""The mean squared relative difference up to which two rows are taken for one."""


@dataclass(frozen=True)
class Ranked:
    """What a TopK saw in FP32, for each list that it ranked."""

    scores: Floats
    """For each list, the scores of the chosen rows."""
    runner_up: Floats
    """The best score that was not chosen; NaN if all were."""
    tolerance: Floats
    """Scores closer than this nearly tie."""


def observe_ranking(given: Array, chosen: Array, axis: int, largest: bool) -> Ranked | None:
    """Reads a TopK's input and its values. Returns None if it chose nothing or too much."""
    count = chosen.shape[axis]
    if not chosen.size or count > MOST_ROWS or not is_float(given.dtype):
        return None
    everything, scores = (
        np.moveaxis(item, axis, -1).reshape(chosen.size // count, -1) * (1.0 if largest else -1.0)
        for item in (given, chosen)
    )
    runner_up = np.full(len(scores), np.nan)
    if count < everything.shape[1]:
        runner_up = -np.partition(-everything, count, axis=1)[:, count]
    with np.errstate(all="ignore"):
        size = np.fmin(np.median(np.abs(scores), axis=1), np.ptp(everything, axis=1))
    return Ranked(scores, runner_up, NEAR_TIE * np.nan_to_num(size, posinf=0))


def fits(shape: tuple[int, ...], axis: int, ranked: Ranked) -> bool:
    """Whether `axis` can hold the ranked rows, with the lists on the leading axes."""
    lists, count = ranked.scores.shape
    leading = {math.prod(shape[:end]) for end in range(axis + 1)}
    return axis < len(shape) and shape[axis] == count and lists in leading and math.prod(shape) > 0


def align(ranked: Ranked, axes: Mapping[str, int], reference: Outputs, actual: Outputs) -> Outputs:
    """The outputs in `axes`, with their rows in the reference's order. One order serves them all.

    A row that lost the last places to a runner-up is replaced by the reference's own.
    """
    lists, count = ranked.scores.shape
    axes = {
        name: axis
        for name, axis in axes.items()
        if reference[name].shape == actual[name].shape and fits(reference[name].shape, axis, ranked)
    }
    want, got = (
        {name: np.moveaxis(arrays[name], axis, -1).reshape(lists, -1, count).copy() for name, axis in axes.items()}
        for arrays in (reference, actual)
    )
    for index in range(lists if axes else 0):
        cost = sum(differences(want[name][index], got[name][index]) for name in axes)
        order, dropped = _match(np.asarray(cost) / len(axes), ranked, index)
        for name in axes:
            got[name][index] = np.where(dropped, want[name][index], got[name][index][:, order])
    return {
        name: np.moveaxis(got[name].reshape(np.moveaxis(actual[name], axis, -1).shape), -1, axis)
        for name, axis in axes.items()
    }


def differences(want: Array, got: Array) -> Floats:
    """Returns the distance from each row of the reference to each of the candidate. Both are features by rows."""
    if not is_float(want.dtype) and want.dtype.itemsize > 2:
        return np.asarray(sum(a[:, None] != b for a, b in zip(want, got, strict=True)) / len(want))
    want, got = (np.nan_to_num(item.astype(float), posinf=0, neginf=0) for item in (want, got))
    scale = np.sqrt(np.mean(want**2, axis=1, keepdims=True))
    scale = np.maximum(scale, 1e-4 * scale.max() or 1)
    want, got = want / scale, got / scale
    squares: Floats = ((want**2).sum(0)[:, None] + (got**2).sum(0) - 2 * want.T @ got) / len(want)
    return squares


def _match(cost: Floats, ranked: Ranked, index: int) -> tuple[Array, Array]:
    """The candidate's row for each of the reference's, and which of the reference's dropped out."""
    scores, tolerance = ranked.scores[index], ranked.tolerance[index]
    with np.errstate(invalid="ignore"):
        near = (np.abs(scores[:, None] - scores) <= tolerance) | (scores[:, None] == scores)
        last = (scores - ranked.runner_up[index] <= tolerance) | (scores == ranked.runner_up[index])
    # Only the very last may go, though exact ties, which no precision orders, count as one.
    last &= np.isin(scores, np.unique(scores)[: math.ceil(_MOST_DROPPED * len(scores))])
    # A row that may drop out takes whatever is left, which is the runner-up that came in.
    capped = np.where(last[:, None], np.minimum(cost, _SAME_ROW), np.minimum(cost, 1))
    allowed = near | np.eye(len(scores), dtype=bool)
    order = scipy.optimize.linear_sum_assignment(np.where(allowed, capped, np.inf))[1]
    return order, last & (cost[np.arange(len(order)), order] > _SAME_ROW)
