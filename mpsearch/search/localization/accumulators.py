"""Finds which running sums may overflow, and which accumulators must be FP32."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from mpsearch.model.bisection import descend
from mpsearch.model.graph import Model, Node
from mpsearch.model.magnitudes import peak
from mpsearch.model.sums import Product
from mpsearch.observe.reference import Peak, Reference
from mpsearch.records.formats import FORMATS, FP16, Mask
from mpsearch.records.reasons import Cause, Reason
from mpsearch.records.study import Widening
from mpsearch.search.problem import Problem
from mpsearch.similarity.parts import ENDLESS


def sums_to_watch(model: Model, reference: Reference, headroom: float) -> Mask:
    """Returns the nodes whose running sum may overflow on these samples, going by the size of their operands."""
    limit = FORMATS[FP16].largest / headroom
    return model.mask(position for position in model.sums if sum_bound(model, model.nodes[position], reference) > limit)


def sum_bound(model: Model, node: Node, reference: Reference) -> float:
    """Returns a magnitude that the node's running sum cannot exceed on these samples."""
    total, shapes = model.sums[node.position], reference.shapes

    def largest(name: str) -> float:
        if name in model.constants:
            return peak(model.constants[name])
        return reference.peaks[name].magnitude if name in reference.peaks else math.inf

    if node.writes[0] not in shapes:
        return math.inf
    shape = shapes.get(node.reads[0]) or np.shape(model.constants.get(node.reads[0], 0))
    if not isinstance(total, Product):
        terms = math.prod(shape) / (math.prod(shapes[node.writes[0]]) or 1)
        terms = max(shape, default=1) if node.op_type in ("CumSum", "LpNormalization") else terms
        terms = math.prod(node.attribute("kernel_shape", [terms]))
        return float(min(largest(node.reads[0]), ENDLESS) ** min(total.power, 8) * terms)
    weight = model.constants.get(node.reads[1])
    if weight is not None and not total.can_widen:
        others = tuple(axis for axis in range(weight.ndim) if axis != (node.op_type != "Conv"))
        return largest(node.reads[0]) * peak(np.abs(weight).sum(others))
    if total.axes is None:
        return math.inf
    if weight is not None and not total.more_axes:
        return largest(node.reads[0]) * peak(np.abs(weight).sum(total.axes[1]))
    depth = math.prod(shape[axis] for axis in (total.axes[0], *total.more_axes))
    return largest(node.reads[0]) * largest(node.reads[1]) * depth * total.taps


def overflow_reasons(cause: Cause, peaks: Mapping[int, Peak], nodes: Mask, headroom: float) -> dict[int, Reason]:
    """Gives the reason for each of `nodes` that has one of these peaks."""
    limit = FORMATS[FP16].largest
    return {at: cause(peak=top.magnitude, headroom=headroom, limit=limit) for at, top in peaks.items() if nodes[at]}


def fewest_wide(
    problem: Problem, moved: Mask, overflowing: Mask, passes: Callable[[Mask], bool], most_steps: int
) -> Mask:
    """Returns the accumulators that `moved`, which passes with all of them wide, needs wide.

    `passes` takes the wide ones. Nodes that play the same part in repeated blocks are tried together first.
    """
    candidates = moved & problem.model.can_widen
    for wide in [overflowing & ~candidates, overflowing] if (overflowing & candidates).any() else [overflowing]:
        if passes(wide):
            return wide
    rest, price = candidates & ~overflowing, problem.prices.wide

    def passes_narrow(narrow: Mask) -> bool:
        return passes((overflowing | rest) & ~narrow)

    weight = price / (price[rest].sum() or 1) + 1 / len(price)
    return (overflowing | rest) & ~descend(passes_narrow, problem.model.mask(), rest, problem.twins, weight, most_steps)


def widenings(wide: Mask, overflows: Mapping[int, Reason], other: Reason) -> Iterator[Widening]:
    """Groups the nodes by reason. One that does not overflow has the `other`."""
    groups: dict[Reason, list[int]] = {}
    for position in np.flatnonzero(wide).tolist():
        groups.setdefault(overflows.get(position, other), []).append(position)
    for reason, nodes in groups.items():
        yield Widening(nodes=tuple(nodes), cause=reason.cause.name, reason=reason.text)
