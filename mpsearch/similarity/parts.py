"""The default metric on one output: the relative L2 error of its worst part and row, with its fillers set aside."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import fdtri

from mpsearch.records.formats import Array, Floats
from mpsearch.records.manifest import Filler, OutputKind, Part
from mpsearch.similarity.metrics import BROKEN, Comparison, relative_l2

ALL_BUT_ZERO = 0.01
"""A part this much smaller than on the median sample is judged against its usual size."""
_CHANCE = 1e-3
"""One row in so many has its error by chance alone, where all elements have the same noise."""
_MOST_BY_CHANCE = 4.0
"""Chance gives no larger factor even in a row of one element, since no error is divided by less than a usual one."""
_SMALL_BY_CHANCE = 2.0
"""Where a row's elements move together, chance makes some rows this much smaller, with the usual noise."""
_LEAST_LEVELS = 64
"""Rounded numbers are judged as if they were at least this large, so that one level in a dark image is small."""
_ENDLESS = 1e8
"""A constant filler of this size stands for infinity, so its exact value does not matter."""
_STILL_ENDLESS = 1e4
"""What such a filler must still reach. Many models mask with -1e4 to begin with."""


def select(values: Array, part: Part) -> Array:
    """The part's elements; none if the output has another layout on this sample."""
    if part.axis is None:
        return values
    if part.axis >= values.ndim or (values.shape[part.axis] % part.period and not part.growth):
        return values.ravel()[:0]
    size = values.shape[part.axis]
    chosen = np.zeros(size if part.growth else part.period, bool)
    for start, end in np.rint(part.spans + np.multiply(part.growth or 0, size - part.period)).clip(0).astype(int):
        chosen[start:end] = True
    return values.compress(np.resize(chosen, size), part.axis)


def find_fillers(values: Array, fillers: Sequence[Filler]) -> Array:
    """Where `values` holds a filler, or is not finite."""
    found: Array = ~np.isfinite(values)
    for filler in fillers:
        found = found | (np.abs(values - filler.value) <= filler.tolerance * abs(filler.value))
    return found


def compare_parts(
    kind: OutputKind,
    reference: Array,
    actual: Array,
    used_rows: Sequence[Array] = (),
    batch_axis: int | None = None,
    unread: Array | None = None,
) -> Comparison:
    """Compares two arrays, which must have one shape and at least one element.

    `used_rows` marks the positions of the inputs that are not padding. Padding must not thin out their error.
    Nor may the other rows along `batch_axis` thin out that of one. `unread` elements need only be finite, or fillers.
    """
    guessed = [] if kind.ranking else _paddings(reference.shape, used_rows, batch_axis)
    views = [np.zeros((), bool), *guessed] if unread is None else [unread]
    if kind.kind == "labels":
        return _compare_labels(kind, reference, actual, views)
    want, got = np.asarray(reference, float), np.asarray(actual, float)
    filled, errors = find_fillers(want, kind.fillers), [0.0]
    if filled.any():
        fillers = want[filled], got[filled]
        want, got = np.where(filled, 0, want), np.where(filled, 0, got)
        errors.append(_filler_error(kind, *fillers, float(np.abs(want).max())))
    if not np.isfinite(got).all() or not np.isfinite(errors).all():
        return BROKEN
    difference = got - want
    batch_axis = batch_axis if batch_axis is not None and batch_axis < want.ndim else None
    for padded in views:
        used, wrong = (np.where(padded, 0, values) if padded.any() else values for values in (want, difference))
        errors += _part_errors(kind, used, wrong, filled | padded, batch_axis, used_rows)
    error = min(max(errors), 1.0)
    return Comparison(1 - error, error**2)


def padded_elements(shape: tuple[int, ...], used: Array, axis: int, batch_axis: int) -> Array | None:
    """Marks an output's padded elements. Returns None unless it has the rows and the positions of `used`."""
    rows, size = used.shape
    if shape[axis : axis + 1] != (size,) or (rows > 1 and (axis == batch_axis or shape[batch_axis:][:1] != (rows,))):
        return None
    aligned = [size if at == axis else rows if at == batch_axis else 1 for at in range(len(shape))]
    return np.broadcast_to(~(used if batch_axis < axis else used.T).reshape(aligned), shape)


def _paddings(shape: tuple[int, ...], used_rows: Sequence[Array], batch_axis: int | None) -> Iterator[Array]:
    """Takes the first axis that fits each input for its positions. A wrong guess only makes the metric stricter."""
    for used in used_rows:
        fitting = (padded_elements(shape, used, axis, batch_axis or 0) for axis in range(len(shape)))
        if (padded := next((item for item in fitting if item is not None), None)) is not None:
            yield padded


def _part_errors(
    kind: OutputKind,
    want: Floats,
    difference: Floats,
    left_out: Array,
    batch_axis: int | None,
    used_rows: Sequence[Array],
) -> Iterator[float]:
    """Yields each part's error on the whole and on its worst row. Both arrays are zero where elements are left out."""
    for part in kind.parts or [Part()]:
        chosen = [select(values, part) for values in (want, difference, ~left_out)]
        axis = batch_axis if chosen[0].size and part.axis != batch_axis else None
        squares = np.array([_squares_by_row(values, axis) for values in chosen])
        # Nobody reads a row that is all padding, so it counts only in the whole.
        is_read = np.ones(squares.shape[1], bool)
        for used in (used for used in used_rows if len(used) == len(is_read)):
            is_read &= used.any(1)
        norms, errors, roots = np.sqrt(np.column_stack([squares.sum(1), squares[:, is_read]]))
        errors[1:] /= _by_chance(squares[2, is_read])
        usual = part.typical * roots
        scales = np.maximum(np.where(norms < ALL_BUT_ZERO * usual, usual, norms), part.least_norm)
        scales[1:] = np.maximum(scales, np.minimum(usual, _SMALL_BY_CHANCE * norms))[1:]
        scales = np.maximum(scales, _LEAST_LEVELS * roots * (kind.kind == "levels"))
        yield float((errors / np.where(scales, scales, 1)).max())


def _by_chance(elements: Floats) -> Floats:
    """Returns the factor by which the relative error of a row with so many elements may exceed the whole's by chance.

    It is a ratio of two sums of squares. Without this allowance, every large batch of short rows would have a bad one.
    """
    sizes, of_row = np.unique(np.maximum(elements, 1), return_inverse=True)
    return np.asarray(np.minimum(np.sqrt(fdtri(sizes, sizes, 1 - _CHANCE)), _MOST_BY_CHANCE)[of_row])


def _squares_by_row(values: Array, axis: int | None) -> Floats:
    """With no axis, all values are one row."""
    rows = (
        values.reshape(1, values.size) if axis is None else np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    )
    return np.asarray(
        np.count_nonzero(rows, axis=1) if rows.dtype == bool else np.einsum("ij,ij->i", rows, rows), float
    )


def _filler_error(kind: OutputKind, want: Floats, got: Floats, largest_result: float) -> float:
    """Fillers hide no other error, but they must still be fillers."""
    endless = np.isinf(want)
    for filler in kind.fillers:
        if abs(filler.value) >= _ENDLESS and not filler.tolerance:
            endless |= want == filler.value
    if not (got[endless] * np.sign(want[endless]) >= max(_STILL_ENDLESS, 4 * largest_result)).all():
        return 1.0
    ordinary = ~endless & ~np.isnan(want)
    return relative_l2(want[ordinary], got[ordinary])


def _compare_labels(kind: OutputKind, reference: Array, actual: Array, left_out: Sequence[Array]) -> Comparison:
    equal = np.asarray(reference == actual)
    counted = ~(equal & find_fillers(reference, kind.fillers)) if kind.fillers else np.ones_like(equal)
    views = [equal[counted & ~padded] for padded in left_out]
    share = min(float(view.mean()) if view.size else 1.0 for view in views)
    return Comparison(share, (1 - share) ** 2, max(min(view.size for view in views), 1))
