"""Moves the outliers of an activation's channels into the weights that multiply it (SmoothQuant, Xiao et al. 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpsearch.mend.calibration.statistics import Statistics
from mpsearch.records.formats import FORMATS, INT8, Array, Floats

_STRENGTHS = (0.3, 0.45, 0.6, 0.75)
_WORTHWHILE = 0.7
"""It costs a Mul, so it must leave less than this share of the squared error."""
_WORTH_A_KERNEL = 0.25
"""Between convolutions, the Mul also keeps the first one from writing 8 bits."""
_WIDEST = 64.0
"""No factor is further than this from the median one."""


@dataclass(frozen=True)
class Smoothing:
    factors: Floats
    """With them, the tensor's peak is about what it was."""
    limit: float
    squared_error: float
    """The error of the smoothed tensor, as the weights see it."""


def smooth(seen: Statistics, weights: Sequence[Array], squared_error: float) -> Smoothing | None:
    """Each weight has a row for each channel, and a convolution's window on its last axes.

    `squared_error` is that of the tensor with no smoothing.
    """
    if seen.channel_peaks is None or not weights:
        return None
    windows, largest = [weight.reshape(*weight.shape[:2], -1) for weight in weights], FORMATS[INT8].largest
    sizes = np.concatenate([np.abs(window).max(axis=2) for window in windows], axis=1)
    terms = np.concatenate([np.full(window.shape[1], window.shape[2]) for window in windows])
    row_squares = np.sum([np.einsum("ijk,ijk->i", window, window, dtype=float) for window in windows], axis=0)
    row_peaks = sizes.max(axis=1)
    # A channel that was quiet on the samples need not be on others.
    peaks = np.maximum(seen.channel_peaks, np.median(seen.channel_peaks)).astype(float)
    if not (peaks.min() > 0 and np.median(row_peaks) > 0):
        return None

    def of_weights(factors: Floats) -> float:
        steps = (sizes / factors[:, None].astype(np.float32)).max(axis=0).astype(float) / largest
        return float(seen.channel_mean_squares @ factors**2 * (terms @ steps**2) / 12)

    def candidate(strength: float) -> tuple[float, Smoothing]:
        factors = np.maximum(row_peaks, np.median(row_peaks) / _WIDEST) ** (1 - strength) / peaks**strength
        factors = np.clip(factors, np.median(factors) / _WIDEST, np.median(factors) * _WIDEST)
        mantissas, exponents = np.frexp(factors * seen.peak / (factors * peaks).max())
        factors = np.ldexp(np.rint(mantissas * 16) / 16, exponents)  # These are exact in every float type.
        limit = float((factors * peaks).max())
        of_input = (limit / largest) ** 2 / 12 * float(row_squares @ factors**-2)
        return of_input + of_weights(factors), Smoothing(factors, limit, of_input / row_squares.sum())

    error, best = min(map(candidate, _STRENGTHS), key=lambda item: item[0])
    plain = squared_error * row_squares.sum() + of_weights(np.ones(len(peaks)))
    return best if error < (_WORTHWHILE if seen.channel_axis == -1 else _WORTH_A_KERNEL) * plain else None
