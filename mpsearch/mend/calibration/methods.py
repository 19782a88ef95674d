"""The ways to choose a tensor's range: the magnitude at which its Q/DQ pair begins to clip."""

from collections.abc import Callable

import numpy as np
from scipy.special import rel_entr

from mpsearch.mend.calibration.statistics import Statistics
from mpsearch.records.formats import FORMATS, INT8, Precision
from mpsearch.records.manifest import ScaleMethod
from mpsearch.records.options import CalibrationMethod

_PERCENTILE = 0.9999
_ENTROPY_BINS = 2048
_LEVELS = 128


def _percentile(seen: Statistics) -> float:
    magnitudes, shares = seen.histogram
    return float(magnitudes[np.searchsorted(np.cumsum(shares), _PERCENTILE)]) or seen.peak


def _entropy(seen: Statistics) -> float:
    """Returns the range at which 128 levels lose the least, by Kullback-Leibler divergence. Zeros lose nothing."""
    magnitudes, shares = seen.histogram
    edges = np.linspace(0, seen.peak, _ENTROPY_BINS + 1)
    below = np.interp(edges, magnitudes, np.cumsum(shares))
    exact = np.diff(below)

    def divergence(end: int) -> float:
        kept, level = exact[:end], np.arange(end) * _LEVELS // end
        clipped = np.append(kept[:-1], below[-1] - below[end - 1])
        coarse = (np.bincount(level, kept) / np.maximum(np.bincount(level, kept > 0), 1))[level] * (clipped > 0)
        if not coarse.any():
            return np.inf
        return float(rel_entr(clipped / clipped.sum(), np.maximum(coarse / coarse.sum(), 1e-12)).sum())

    return float(edges[min(range(_ENTROPY_BINS, _LEVELS - 1, -_LEVELS // 4), key=divergence)])


METHODS: dict[ScaleMethod, Callable[[Statistics], float]] = {
    "max": lambda seen: seen.peak,
    "percentile": _percentile,
    "entropy": _entropy,
}


def squared_error(seen: Statistics, precision: Precision, limit: float, louder: float = 1.0) -> float:
    """Returns the mean square of what rounding and clipping change, if values may be `louder` by this factor."""
    form, (magnitudes, shares) = FORMATS[precision], seen.histogram
    scale, magnitudes = limit / form.largest, magnitudes * louder
    # The histogram is too coarse to show where in its step a value lies, so each is taken to lie anywhere.
    steps = scale
    if precision is not INT8:
        steps = np.maximum(2.0 ** (np.frexp(magnitudes / scale)[1] - 1 - form.limits.nmant), form.smallest) * scale
    rounding = np.minimum(magnitudes**2, steps**2 / 12)
    return float(shares @ np.where(magnitudes > limit, (magnitudes - limit) ** 2, rounding))


def choose_range(
    seen: Statistics, precision: Precision, method: CalibrationMethod, headroom: float
) -> tuple[ScaleMethod, float]:
    """By default INT8 takes the method with the least error. FP8 has range to spare, and so gets the headroom."""
    if method != "auto":
        return method, METHODS[method](seen)
    if precision is not INT8:
        return "max", seen.peak * headroom
    ranges, louder = ((name, find(seen)) for name, find in METHODS.items()), min(seen.spread(), headroom)
    return min(ranges, key=lambda item: squared_error(seen, precision, item[1], louder))
