"""The default metric on one output: the relative L2 error of its worst part and row, with its fillers set aside."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import fdtri

from mpsearch.records.formats import Array, Floats
from mpsearch.records.manifest import Filler, OutputKind, Part
from mpsearch.similarity.metrics import BROKEN, Comparison, dot, relative_l2

ALL_BUT_ZERO = 0.01
"""A part this much smaller than on the median sample is judged against its usual size."""
LEAST_OFFSET = 2.0
"""A smaller offset is left in. The scores of many classes keep that allowance, since only the best few are read."""
_CHANCE = 1e-3
"""One row in so many has its error by chance alone, where all elements have the same noise."""
_MOST_BY_CHANCE = 4.0
"""Chance gives no larger factor even in a row of one element, since no error is divided by less than a usual one."""
_SMALL_BY_CHANCE = 2.0
"""Where a row's elements move together, chance makes some rows this much smaller, with the usual noise."""
_LEAST_LEVELS = 64
"""Rounded numbers are judged as if they were at least this large, so that one level in a dark image is small."""
PADDED_WEIGHT = 0.1
"""By default, the error at padded positions counts this much. Few models read those, and most rare errors lie there."""
ENDLESS = 1e8
"""A constant filler of this size stands for infinity, so its exact value does not matter."""
STILL_ENDLESS = 1e4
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


def signal_of(part: Part, values: Array, level: Array | None = None, left_out: Array | None = None) -> Array:
    """Returns the part's elements, less the offset that it names. Those `left_out` must be zero, and stay so."""
    if not (part.level or part.centred):
        return select(values, part)
    counted = select(np.broadcast_to(True if left_out is None else ~left_out, values.shape), part)
    signal = select(values - level if part.level and level is not None else values, part) * counted
    if part.centred and max(part.centred) < signal.ndim:
        counts = counted.sum(part.centred, keepdims=True)
        # A lone element has no others to share an offset with.
        signal = signal - counted * signal.sum(part.centred, float, keepdims=True) / np.where(
            counts > 1, counts, np.inf
        )
    return signal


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
    padded: Array | None = None,
    padded_weight: float = 0.0,
    level: Array | None = None,
) -> Comparison:
    """Compares two arrays, which must have one shape and at least one element.

    `used_rows` marks the positions of the inputs that are not padding. Padding must not thin out their error.
    Nor may the other rows along `batch_axis` thin out that of one. Elements that are known to be `padded` must be
    finite, or fillers, and their plain error counts with `padded_weight`.
    """
    guessed = [] if kind.ranking else _paddings(reference.shape, used_rows, batch_axis)
    views = [np.zeros((), bool), *guessed] if padded is None else [padded]
    if kind.kind == "labels":
        changed = 0.0 if padded is None else float(np.mean(reference[padded] != actual[padded]))
        return _compare_labels(kind, reference, actual, views, padded_weight * changed)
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
    errors += [] if padded is None else [padded_weight * relative_l2(want[padded], got[padded])]
    for left_out in views:
        used, wrong = (np.where(left_out, 0, values) if left_out.any() else values for values in (want, difference))
        errors += _part_errors(kind, used, wrong, filled | left_out, batch_axis, used_rows, level)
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
    level: Array | None,
) -> Iterator[float]:
    """Yields each part's error on the whole and on its worst row. Both arrays are zero where elements are left out."""
    for part in kind.parts or [Part()]:
        wrong = signal_of(part, difference, None, left_out) / LEAST_OFFSET if part.classes else select(difference, part)
        chosen = [signal_of(part, want, level, left_out), wrong, select(~left_out, part)]
        norm, error, root = (math.sqrt(_squares(values.reshape(1, values.size))[0]) for values in chosen)
        yield error / (float(_scales(kind, part, norm, root)) or 1)
        if batch_axis is not None and chosen[0].size and part.axis != batch_axis:
            rows = (np.moveaxis(values, batch_axis, 0).reshape(values.shape[batch_axis], -1) for values in chosen)
            yield _worst_row(kind, part, np.array(list(map(_squares, rows))), used_rows)


def _scales(kind: OutputKind, part: Part, norms: Floats | float, roots: Floats | float) -> Floats:
    """Returns what errors are divided by. `roots` are the square roots of the numbers of elements."""
    usual, least = part.typical * roots, _LEAST_LEVELS * roots * (kind.kind == "levels")
    return np.maximum(np.where(norms < ALL_BUT_ZERO * usual, usual, norms), np.maximum(part.least_norm, least))


def _worst_row(kind: OutputKind, part: Part, squares: Floats, used_rows: Sequence[Array]) -> float:
    """`squares` holds for each row the sums of the squared values and errors, and the number of elements."""
    # Nobody reads a row that is all padding, so it counts only in the whole.
    is_read = np.ones(squares.shape[1], bool)
    for used in (used for used in used_rows if len(used) == len(is_read)):
        is_read &= used.any(1)
    norms, errors, roots = np.sqrt(squares[:, is_read])
    scales = np.maximum(_scales(kind, part, norms, roots), np.minimum(part.typical * roots, _SMALL_BY_CHANCE * norms))
    return float((errors / _by_chance(squares[2, is_read]) / np.where(scales, scales, 1)).max(initial=0))


def _by_chance(elements: Floats) -> Floats:
    """Returns the factor by which the relative error of a row with so many elements may exceed the whole's by chance.

    It is a ratio of two sums of squares. Without this allowance, every large batch of short rows would have a bad one.
    """
    sizes, of_row = np.unique(np.maximum(elements, 1), return_inverse=True)
    return np.asarray(np.minimum(np.sqrt(fdtri(sizes, sizes, 1 - _CHANCE)), _MOST_BY_CHANCE)[of_row])


def _squares(rows: Array) -> Array:
    return np.asarray(rows.sum(1) if rows.dtype == bool else dot(rows, rows))


def _filler_error(kind: OutputKind, want: Floats, got: Floats, largest_result: float) -> float:
    """Fillers hide no other error, but they must still be fillers."""
    endless = np.isinf(want)
    for filler in kind.fillers:
        if abs(filler.value) >= ENDLESS and not filler.tolerance:
            endless |= want == filler.value
    if not (got[endless] * np.sign(want[endless]) >= max(STILL_ENDLESS, 4 * largest_result)).all():
        return 1.0
    ordinary = ~endless & ~np.isnan(want)
    return relative_l2(want[ordinary], got[ordinary])


def _compare_labels(
    kind: OutputKind, reference: Array, actual: Array, left_out: Sequence[Array], least_error: float
) -> Comparison:
    equal = np.asarray(reference == actual)
    counted = ~(equal & find_fillers(reference, kind.fillers)) if kind.fillers else np.ones_like(equal)
    views = [equal[counted & ~padded] for padded in left_out]
    share = min([1 - least_error, *(float(view.mean()) for view in views if view.size)])
    return Comparison(share, (1 - share) ** 2, max(min(view.size for view in views), 1))
