"""Finds the values that do not fit a format."""

import numpy as np

from mpsearch.records.formats import FORMATS, FP16, Array, Precision

_VANISHING_SHARE = 0.01
"""Any large weight has a few elements that round to 0. That is ordinary rounding; more is a range problem."""


def peak(values: Array) -> float:
    """The largest finite magnitude."""
    if not values.size:
        return 0.0
    largest = max(float(values.max()), -float(values.min()))
    return largest if np.isfinite(largest) else float(np.abs(values[np.isfinite(values)]).max(initial=0))


def range_problem(values: Array, precision: Precision = FP16) -> str | None:
    """Says how a constant leaves a format's range, as the end of a sentence about it. Returns None if it fits."""
    limit, least = FORMATS[precision].largest, FORMATS[precision].smallest / 2
    if (largest := peak(values)) > limit:
        return f"reaches {largest:.3g}, above the {precision.name} maximum of {limit:g}"
    nonzero = np.count_nonzero(values)
    vanishing = np.count_nonzero((values <= least) & (values >= -least)) - (values.size - nonzero)
    if vanishing > _VANISHING_SHARE * nonzero:
        return f"goes down to {np.abs(values[values != 0]).min():.3g}, which is 0 in {precision.name}"
    return None
