"""Finds the common offset of an output, beside which its errors would look small."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpsearch.model.endings import CHOICES
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import Kind
from mpsearch.observe.parts import SCALE_RATIO
from mpsearch.records.formats import Array
from mpsearch.records.manifest import Part
from mpsearch.records.signature import Outputs
from mpsearch.similarity.parts import LEAST_OFFSET, signal_of

_WITH_REASON, _WITHOUT_REASON = LEAST_OFFSET, SCALE_RATIO
"""An offset counts if it makes a part this many times larger, with and without a reason in the graph."""
_LEAST_CLASSES = 1000
"""A product with this many features scores classes or tokens for a Softmax. One with fewer may be a forecast."""
_LEAST_POSITIONS = 16
"""Fewer values than this may be alike by chance, unless the graph gives a reason."""
_READOUTS = ("Einsum", "Gemm", "LogSoftmax", "MatMul")
_LINEAR = ("Add", "Cast", "Div", "Mul", "Sub", "Sum", "Where")
_PICKS = (*CHOICES, "GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK")
"""The best scores of several lists are alike by nature."""


class SharedAxes(NamedTuple):
    """The elements along these axes of an output may share an offset."""

    axes: tuple[int, ...]
    least_ratio: float
    classes: bool = False


def shared_axes(
    model: Model, learned: Collection[str], output: str, tensors: Outputs, batch_axis: int
) -> list[SharedAxes]:
    """Follows an output back to its last products. Logits share an offset along the features of theirs.

    No other axis is tried behind a product: along its rows, alike inputs give alike results, and that is no offset.
    """
    rank = tensors[output].ndim
    whole = SharedAxes(tuple(axis for axis in range(rank) if axis != batch_axis or rank == 1), _WITHOUT_REASON)
    found, seen = set[SharedAxes](), {output}
    # For each tensor: the output's axis that each of its own becomes, and whether the way there is linear.
    pending: list[tuple[str, dict[int, int], bool]] = [(output, {axis - rank: axis for axis in range(rank)}, True)]
    for name, axes, linear in pending:
        node, ratio = model.writer.get(name), _WITH_REASON if linear else _WITHOUT_REASON
        operands = [x for x in node.reads if x in learned and x in tensors and model.is_float(x)] if node else []
        if node and node.op_type in _READOUTS:
            axis = _from_end(node.attribute("axis", -1), tensors[name].ndim)
            is_row = axis in axes and tensors[name].shape[axis] > 1
            classes = is_row and linear and tensors[name].shape[axis] >= _LEAST_CLASSES
            found.add(SharedAxes((axes[axis],), ratio, classes) if is_row else whole)
        elif node and "Conv" in node.op_type:
            found.add(whole)
        elif node and node.op_type in _PICKS:
            continue
        elif node is None or node.kind is Kind.HEAVY or not operands:
            found.add(SharedAxes(whole.axes[-1:], _WITHOUT_REASON))
        else:
            for operand in (item for item in operands if item not in seen):
                kept = _kept_axes(node, axes, tensors[operand].shape, tensors[name].shape)
                if node.op_type in ("Add", "Sub") and len(kept) < len(axes):
                    found.add(SharedAxes(tuple(sorted({*axes.values()} - {*kept.values(), batch_axis})), ratio))
                seen.add(operand)
                is_linear = node.op_type in _LINEAR or node.kind not in (Kind.POINTWISE, Kind.REDUCE)
                pending.append((operand, kept, linear and is_linear))
    sizes = {item: math.prod(tensors[output].shape[axis] for axis in item.axes) for item in found}
    return sorted(
        item for item in found if sizes[item] >= (2 if item.least_ratio == _WITH_REASON else _LEAST_POSITIONS)
    )


def _from_end(axis: int, rank: int) -> int:
    return axis - rank if axis >= 0 else axis


def _kept_axes(node: Node, axes: dict[int, int], before: tuple[int, ...], after: tuple[int, ...]) -> dict[int, int]:
    if node.op_type == "Transpose":
        order = node.attribute("perm", range(len(before))[::-1])
        return {order[axis] - len(before): final for axis, final in axes.items()}
    resizes = node.op_type in ("Concat", "Gather", "Pad", "Slice", "Split") and len(before) == len(after)
    return {a: final for a, final in axes.items() if -a <= len(before) and (resizes or before[a] == after[a])}


def without_offset(
    part: Part,
    arrays: Sequence[Array],
    levels: Sequence[Array | None],
    filled: Sequence[Array],
    shared: Sequence[SharedAxes],
) -> Iterator[Part]:
    """Yields the part with its offset taken off, if that is large. The arrays are zero where they are `filled`."""

    def sizes(item: Part) -> Array:
        return np.array([np.linalg.norm(signal_of(item, *each)) for each in zip(arrays, levels, filled, strict=True)])

    def ratios(item: Part) -> Array:
        after = sizes(item)
        return np.asarray(np.divide(before, after, out=np.ones(len(after)), where=after > 0))

    found, before = part, sizes(part)
    # The graph names a level, so one sample is enough to show that it matters.
    has_level = any(level is not None for level in levels)
    if has_level and ratios(levelled := part.model_copy(update={"level": True})).max() >= _WITH_REASON:
        found, before = levelled, sizes(levelled)
    elif all(
        values.min(initial=0) >= 0 and values.max(initial=0) <= 1
        for values in map(signal_of, [part] * len(arrays), arrays)
    ):
        return
    # A few positions that make a part are alike by chance, or were picked for their like size.
    is_long = len(part.spans) == 1 and part.spans[0][1] - part.spans[0][0] >= _LEAST_POSITIONS
    usable = (item for item in shared if is_long or part.axis not in item.axes)
    centred = {
        found.model_copy(update={"centred": item.axes, "classes": item.classes and not found.level}): item.least_ratio
        for item in usable
    }
    excess = {item: np.median(ratios(item)) / least for item, least in centred.items()}
    if max(excess.values(), default=0) >= 1:
        found = max(excess, key=excess.__getitem__)
    if found is not part:
        yield found
