"""What calibration keeps of a tensor. Its size does not depend on the number of samples."""

import math

import numpy as np
from scipy.special import ndtri

from mpsearch.records.formats import Array, Floats

_DROPPED_BITS = 17
"""A bin holds the FP32 magnitudes that agree in their exponent and in six bits of the mantissa."""
_BINS = 0x7F800000 >> _DROPPED_BITS
_CENTRES = ((2 * np.arange(_BINS, dtype=np.uint32) + 1) << _DROPPED_BITS - 1).view(np.float32).astype(float)
_CENTRES[0] = 0
_MOST_COUNTED = 1 << 16
"""Of a larger tensor, about so many evenly spaced values of each sample are counted, and its peak."""
_SKETCH_ROWS = 128


class Statistics:
    def __init__(self, channel_axis: int | None = None, sketches: bool = False) -> None:
        """With an axis, it also keeps the peak, the mean and the mean square of each channel."""
        self.peak, self.finite, self._count = 0.0, True, 0
        self.channel_peaks: Array | None = None
        self._counts, self.channel_axis = np.zeros(_BINS), channel_axis
        self._channel_peak_sums: Array | float = 0.0
        self._channel_sums: Array | float = 0.0
        self._channel_squares: Array | float = 0.0
        self._rows, self._rng, self._sketches = 0, np.random.default_rng(0), sketches and channel_axis == -1
        self.sketch: Array | None = None
        """With `sketches` and channels last, a few random sums of all rows. It has their second moments, roughly."""
        self._log_peaks = np.zeros(3)
        """The count, the sum and the sum of squares of the logarithms of the samples' peaks."""

    def add(self, values: Array, derived: bool = False) -> None:
        """A `derived` sample must fit the range too, but says nothing of how loud the user's samples are."""
        if not values.size:
            return
        top = abs(float(np.maximum(values.max(), -values.min())))  # The bins have no place for -0.
        if not math.isfinite(top):
            self.finite = False
            return
        self.peak, self._count = max(self.peak, top), self._count + 1
        stride = 1 + values.size // _MOST_COUNTED
        while math.gcd(stride, values.size) > 1:
            stride += 1  # Otherwise it would meet only some channels.
        counted = np.abs(values.ravel()[self._count % stride :: stride])
        self._counts += stride * np.bincount(counted.view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        self._counts[np.float32(top).view(np.uint32) >> _DROPPED_BITS] += stride > 1
        if self.channel_axis is not None:
            axis = self.channel_axis % values.ndim
            blocks = values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)
            peaks = np.maximum(blocks.max(axis=(0, 2)), -blocks.min(axis=(0, 2)))
            self.channel_peaks = peaks if self.channel_peaks is None else np.maximum(self.channel_peaks, peaks)
            self._channel_peak_sums += 0.0 if derived else peaks.astype(float)
            self._channel_sums += np.einsum("ijk->j", blocks).astype(float)
            self._channel_squares += np.einsum("ijk,ijk->j", blocks, blocks, dtype=float)
            self._rows += values.size // len(peaks)
        if top and not derived:
            self._log_peaks += math.log(top) ** np.arange(3)
        if self._sketches:
            rows = values.reshape(-1, values.shape[-1])
            sums = self._rng.standard_normal((_SKETCH_ROWS, len(rows)), np.float32) @ rows
            self.sketch = sums if self.sketch is None else self.sketch + sums

    @property
    def histogram(self) -> tuple[Floats, Floats]:
        """The magnitudes that were seen, in rising order, and the share of the values at each."""
        seen = np.flatnonzero(self._counts)
        return np.minimum(_CENTRES[seen], self.peak), self._counts[seen] / self._counts.sum()

    @property
    def mean_square(self) -> float:
        magnitudes, shares = self.histogram
        return float(shares @ magnitudes**2)

    @property
    def channel_means(self) -> Floats:
        return np.asarray(self._channel_sums / self._rows, float)

    @property
    def channel_mean_squares(self) -> Floats:
        return np.asarray(self._channel_squares / self._rows, float)

    def spread(self, factors: Floats | None = None) -> float:
        """Returns the factor between a loud sample's peak and a usual one's, after any smoothing by `factors`.

        That is two standard deviations, but no more than the loudest sample bears out. Quiet samples widen the
        deviation too, and a range shrunk by it would clip channels that are nearly constant, which no input does.
        """
        if (count := self._log_peaks[0]) < 2:
            return 1.0
        _, mean, square = self._log_peaks / count
        loudest = self.peak / math.exp(mean)
        if factors is not None and self.channel_peaks is not None:
            loudest = np.max(factors * self.channel_peaks) / np.max(factors * self._channel_peak_sums / count)
        # The loudest of a few samples lies under two deviations above the mean, by Blom's approximation.
        reach = min(float(ndtri((count - 0.375) / (count + 0.25))), 2)
        return math.exp(2 * min(math.sqrt(max(square - mean**2, 0)), math.log(max(loudest, 1)) / reach))
