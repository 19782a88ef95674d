"""Constants in FP16: which do not fit, and how they are rounded."""

import numpy as np

from mpsearch.records.assignment import FP16_MAX, FP16_MIN, Array

_VANISHING_SHARE = 0.01
"""Any large weight has a few elements that round to 0. That is ordinary rounding; more is a range problem."""


def peak(values: Array) -> float:
    """The largest finite magnitude."""
    if not values.size:
        return 0.0
    largest = max(float(values.max()), -float(values.min()))
    return largest if np.isfinite(largest) else float(np.abs(values[np.isfinite(values)]).max(initial=0))


def range_problem(values: Array) -> str | None:
    """How a constant leaves the FP16 range, as the end of a sentence about it; None if it fits."""
    if (largest := peak(values)) > FP16_MAX:
        return f"reaches {largest:.3g}, above the FP16 maximum of 65504"
    nonzero = np.count_nonzero(values)
    vanishing = np.count_nonzero((values <= FP16_MIN / 2) & (values >= -FP16_MIN / 2)) - (values.size - nonzero)
    if vanishing > _VANISHING_SHARE * nonzero:
        return f"goes down to {np.abs(values[values != 0]).min():.3g}, which is 0 in FP16"
    return None


def to_half(values: Array, saturate: bool = False) -> Array:
    """Rounds to FP16. With `saturate`, a finite value stays finite and a non-zero one stays non-zero."""
    if saturate:
        clamped = np.copysign(np.clip(np.abs(values), FP16_MIN, FP16_MAX), values)
        values = np.where(np.isfinite(values) & (values != 0), clamped, values)
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(np.float16)


def rounded(values: Array, saturate: bool = False) -> Array:
    """The FP32 values that FP16 would hold."""
    return to_half(values, saturate).astype(np.float32)
