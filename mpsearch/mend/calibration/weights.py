"""Chooses the scale of each output channel of a weight by the error that its rounding leaves in the product.

Activations have most of their energy in a few directions. Of several scales that are about equally fine, some round
the weights so that their errors cancel along those directions. The scales are exact in FP16, and none clips.
"""

import math
from collections.abc import Callable

import numpy as np

from mpsearch.records.formats import FORMATS, FP8, FP16, Array, Floats, Precision

_MATRIX_WIDENINGS = np.geomspace(1.001, 2, 16, endpoint=False)
"""In FP8, all scales between two powers of two are equally fine."""
_FILTER_WIDENINGS = np.geomspace(1.001, 1.05, 8)
_BLOCK = 1 << 18


def fitted_matrix_scales(weight: Array, sketch: Array) -> Array:
    """For FP8. `weight` has a column for each output channel, and `sketch` stands for the rows that it multiplies."""
    return _fitted(weight.T, FP8, _MATRIX_WIDENINGS, lambda errors, _: np.square(errors @ sketch.T).sum(axis=1))


def fitted_filter_scales(weight: Array, channel_means: Floats, precision: Precision) -> Array:
    """For a convolution. Rounding errors times the input's means shift a whole channel, which no pooling evens out."""
    window = math.prod(weight.shape[2:])
    means = np.repeat(channel_means.astype(np.float32), window).reshape(-1, weight.shape[1] * window)
    groups = np.arange(len(weight)) * len(means) // len(weight)

    def shifts(errors: Array, channels: Array) -> Array:
        sums: Array = np.einsum("ij,ij->i", errors, means if len(means) == 1 else means[groups[channels]])
        return sums**2

    return _fitted(weight.reshape(len(weight), -1), precision, _FILTER_WIDENINGS, shifts)


def _fitted(rows: Array, precision: Precision, widenings: Floats, harm: Callable[[Array, Array], Array]) -> Array:
    """`rows` has one for each output channel. `harm` judges the rounding errors of some rows, given their numbers."""
    form, half = FORMATS[precision], FORMATS[FP16]
    chosen = []
    for channels in np.array_split(np.arange(len(rows)), min(1 + rows.size // _BLOCK, len(rows))):
        block = np.ascontiguousarray(rows[channels])
        wanted = np.outer(widenings, np.abs(block).max(axis=1) / form.largest)
        mantissas, exponents = np.frexp(np.maximum(wanted, float(half.limits.smallest_normal)))
        scales = np.ldexp(half.rounded(mantissas), exponents)
        harms = [harm(form.dequantized(block, row[:, None]) - block, channels) for row in scales]
        chosen.append(scales[np.argmin(harms, axis=0), np.arange(len(block))])
    return np.concatenate(chosen)
