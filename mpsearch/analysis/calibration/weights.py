"""Chooses the FP8 scale of each output channel of a matrix by the error that its rounding leaves in the product.

Activations have most of their energy in a few directions. All scales between two powers of two are equally fine in FP8,
and some round the weights so that their errors cancel along those directions.
"""

import numpy as np

from mpsearch.records.formats import FORMATS, FP8, FP16, Array

_CANDIDATES = 16
_BLOCK = 1 << 18


def fitted_scales(weight: Array, sketch: Array) -> Array:
    """`weight` has a column for each output channel, and `sketch` stands for the rows that it multiplies.

    The scales are exact in FP16, and none clips.
    """
    form, half = FORMATS[FP8], FORMATS[FP16]
    widenings = np.geomspace(1.001, 2, _CANDIDATES, endpoint=False)
    chosen = []
    for block in np.array_split(weight, min(1 + weight.size // _BLOCK, weight.shape[1]), axis=1):
        block = np.ascontiguousarray(block)
        wanted = np.outer(widenings, np.abs(block).max(axis=0) / form.largest)
        mantissas, exponents = np.frexp(np.maximum(wanted, float(half.limits.smallest_normal)))
        scales = np.ldexp(half.rounded(mantissas), exponents)
        errors = [np.square(sketch @ (form.dequantized(block, row) - block)).sum(axis=0) for row in scales]
        chosen.append(scales[np.argmin(errors, axis=0), np.arange(block.shape[1])])
    return np.concatenate(chosen)
