"""Finds how an output is made up: its concatenated pieces, its positions of another scale, its ranking and rounding."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.special import chdtri

from mpsearch.model.graph import Model, Node
from mpsearch.records.formats import Array
from mpsearch.records.manifest import Part
from mpsearch.records.signature import Outputs

_RESHAPES = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_KEEP_PLACES = frozenset({"Add", "Clip", "Div", "Max", "Min", "Mul", "Relu", "Round", "Sub", "Where"})
_MOVES = (_RESHAPES - {"Cast"}) | {"Concat", "DepthToSpace", "Expand", "Gather", "Resize", "Slice", "Transpose"}
_MOST_STEPS = 256
"""Nodes visited on the way back from one output."""
SCALE_RATIO = 8.0
"""Values this many times larger than others can hide those others' errors."""
_CHANCE = 1e-3
"""The chance that a position of ordinary size looks small, on the few values that the samples give."""
_NEGLIGIBLE = 1e-7
"""Positions this much smaller than the largest are below FP32's own precision."""
_LEAST_SHARE = 1 / 16
"""Small positions that are scattered and fewer than this are dead channels of an embedding, and no part."""
_MOST_PARTS = 16
_MOST_SPANS = 128
_MOST_SMALLEST = 8
"""The chance of a gap is known only near zero, where the smallest few positions lie."""
_MOST_ROWS = 512
"""So many rows show how alike they are."""


def piece_numbers(model: Model, output: str, tensors: Outputs) -> Array:
    """For each element of the output, the number of the concatenated piece that it comes from."""
    steps = itertools.count()

    def trace(name: str) -> Array:
        step, node, shape = next(steps), model.writer.get(name), tensors[name].shape
        reads = [read for read in node.reads if read in tensors] if node and step < _MOST_STEPS else []
        numbers: Array = np.broadcast_to(np.int16(step), shape)
        if not node or not reads:
            return numbers
        if node.op_type == "Concat":
            constants = {
                n: np.broadcast_to(np.int16(step), model.constants[n].shape) for n in node.reads if n not in reads
            }
            return np.concatenate(
                [trace(n) if n in reads else constants[n] for n in node.reads], node.attribute("axis")
            )
        if node.op_type in _KEEP_PLACES:
            whole = [read for read in reads if tensors[read].shape == shape and model.is_float(read)]
            return trace(whole[0]) if len(whole) == 1 else numbers
        if reads[0] != node.reads[0]:
            return numbers
        if node.op_type in _RESHAPES:
            return trace(reads[0]).reshape(shape)
        if node.op_type == "Transpose":
            return trace(reads[0]).transpose(node.attribute("perm"))
        if node.op_type == "Gather":
            indices = tensors.get(node.reads[1], model.constants.get(node.reads[1]))
            return np.asarray(trace(reads[0]).take(np.asarray(indices), node.attribute("axis", 0)))
        return numbers

    return trace(output)


def rankers(model: Model, output: str, sources: Mapping[str, list[str]]) -> Iterator[Node]:
    """The TopK nodes that the output is computed from, nearest first."""
    names, seen = [output], {output}
    for name in names:
        if (node := model.writer.get(name)) and node.op_type == "TopK":
            yield node
        names += [source for source in sources.get(name, ()) if source not in seen]
        seen.update(sources.get(name, ()))


def rounds_a_float(model: Model, output: str) -> bool:
    """Whether an integer output is a computed float cut to a narrow range, as pixels and audio are, and no label."""
    path, name = list[Node](), output
    while (node := model.writer.get(name)) and node.op_type in _MOVES | {"Cast", "Clip", "Round"}:
        path.append(node)
        name = node.reads[0]
    if node is not None and node.op_type == "QuantizeLinear":
        return True
    narrow = model.element_size(output) <= 2 or any(
        step and step.op_type in ("Clip", "Max", "Min") for step in (*path, node)
    )
    return narrow and node is not None and model.is_float(name)


def find_parts(arrays: Sequence[Array], pieces: Sequence[Array], by_scale: bool) -> Iterator[Part]:
    """`arrays` are the output's values. `pieces` number its elements by piece, on samples of different shapes."""
    if len({array.ndim for array in (*arrays, *pieces)}) > 1:
        return
    for axis in range(arrays[0].ndim):
        sizes = {array.shape[axis] for array in arrays}
        groupings = [_group_pieces(numbers, axis) for numbers in pieces]
        if groupings:
            yield from list(_parts(groupings[0], axis, sizes)) or _growing_parts(groupings, axis)
        if by_scale and len(sizes) == 1:
            yield from _parts(_group_scales(arrays, axis), axis, sizes)


def _growing_parts(groupings: Sequence[Array], axis: int) -> Iterator[Part]:
    """Pieces along an axis that varies, if their ends move in step with its size."""
    ends = {len(groups): np.flatnonzero(np.diff(groups, prepend=-1, append=-1)) for groups in groupings}
    counts = {len(item) - 1 for item in ends.values()}
    if len(ends) < 2 or len(counts) > 1 or not 1 < counts.pop() <= _MOST_PARTS:
        return
    first, second, *others = ends
    growth = (ends[second] - ends[first]) / (second - first)
    if all(np.allclose(ends[first] + growth * (size - first), ends[size]) for size in others):
        for span, moves in zip(*(itertools.pairwise(item.tolist()) for item in (ends[first], growth)), strict=True):
            yield Part(axis=axis, period=first, spans=(span,), growth=(moves,))


def _group_pieces(pieces: Array, axis: int) -> Array:
    """A number per position along the axis, equal for positions that hold the same pieces."""
    by_position = np.moveaxis(pieces, axis, 0).reshape(pieces.shape[axis], -1)
    ends = np.stack([by_position.min(1), by_position.max(1)], 1)
    groups: Array = np.unique(ends, axis=0, return_inverse=True)[1].ravel()
    return groups


def _group_scales(arrays: Sequence[Array], axis: int) -> Array:
    """A number per position along the axis, equal for positions of about one scale; -1 for those of no part.

    Positions that hold only fractions share a scale however small they are, as probabilities do.
    """
    size, others = arrays[0].shape[axis], tuple(at for at in range(arrays[0].ndim) if at != axis)
    count = sum(array.size for array in arrays) // size
    scale = np.sqrt(sum(np.square(array, dtype=float).sum(others) for array in arrays) / np.float64(count))
    fractions = np.all([(array.min(others) >= 0) & (array.max(others) <= 1) for array in arrays], axis=0)
    fractions &= scale > 0
    scale[fractions] = scale[fractions].max(initial=0)
    most = scale / np.sqrt(chdtri(count, 1 - _CHANCE / size) / count)
    groups, rest = np.full(size, -1), scale > _NEGLIGIBLE * scale.max()

    @functools.cache
    def rows() -> Array:
        every = (np.moveaxis(array, axis, -1).reshape(-1, size) for array in arrays)
        return np.concatenate([_at_most(_MOST_ROWS // len(arrays), item) for item in every], dtype=float)

    for number in itertools.count():
        if not rest.any():
            break
        members = rest & (most * SCALE_RATIO >= scale[rest].max())
        if (rest & ~members).any():
            # The cut goes into the widest gap, and not through the middle of positions that are alike.
            steps = np.append(np.sort(scale[members])[::-1], scale[rest & ~members].max())
            members &= scale >= steps[np.argmax(steps[:-1] / steps[1:])]
        at_an_end = len(spans := _spans(members)) == 1 and (spans[0][0] == 0 or spans[0][1] == size)
        if not number or ((members.mean() >= _LEAST_SHARE or at_an_end) and _are_apart(rows(), scale, members)):
            groups[members] = number
        rest &= ~members
    return groups


def _are_apart(rows: Array, scale: Array, members: Array) -> bool:
    """Tells whether chance cannot explain the gap above these positions, in their sizes or else in their spreads.

    Inputs that are much alike give nearly one row again and again, in which some values are small by chance. Of
    positions with d independent values each, the k smallest lie G times below all others with a chance of G^(-k d).
    """
    larger = scale > scale[members].max()
    if not larger.any():
        return True
    varying, smallest = rows - rows.mean(axis=0), min((~larger).sum(), _MOST_SMALLEST)
    for values, sizes in ((rows, scale), (varying, np.linalg.norm(varying, axis=0))):
        gap = sizes[larger].min() / below if (below := sizes[members].max()) else 0
        if gap > 1 and smallest * _independent_rows(values) * np.log(gap) > np.log(len(scale) / _CHANCE):
            return True
    return False


def _independent_rows(rows: Array) -> float:
    """Two columns of d independent values have a squared cosine of 1 / d on average."""
    columns = _at_most(_MOST_ROWS, rows.T[rows.any(axis=0)])
    columns = columns / np.linalg.norm(columns, axis=1, keepdims=True)
    squares = np.square(columns @ columns.T)[~np.eye(len(columns), dtype=bool)]
    return float(1 / max(squares.mean(), 1 / len(rows))) if squares.size else 1.0


def _at_most(count: int, rows: Array) -> Array:
    return rows[:: -(-len(rows) // count) or 1]


def _spans(members: Array) -> tuple[tuple[int, int], ...]:
    edges = np.flatnonzero(np.diff(members, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def _parts(groups: Array, axis: int, sizes: set[int]) -> Iterator[Part]:
    """`sizes` are those that the axis has in the samples. A pattern that repeats also fits an axis that varies."""
    numbers, size = np.unique(groups[groups >= 0]), len(groups)
    if not 1 < len(numbers) <= _MOST_PARTS:
        return
    divisors = np.flatnonzero(size % np.arange(1, size + 1) == 0) + 1
    period = next(int(step) for step in divisors if np.array_equal(groups[step:], groups[: size - step]))
    if sizes == {size} or (period < size and not any(other % period for other in sizes)):
        for number in numbers:
            if len(spans := _spans(groups[:period] == number)) <= _MOST_SPANS:
                yield Part(axis=axis, period=period, spans=spans)
