"""What a search may change, and what it is after."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mpsearch.cost.prices import MoveCost, Prices
from mpsearch.cost.quantization import poor_shapes
from mpsearch.cost.work import Work
from mpsearch.model.graph import Model
from mpsearch.model.groups import find_groups, find_twins
from mpsearch.model.sums import Reduction
from mpsearch.records.assignment import Assignment, Move
from mpsearch.records.formats import FORMATS, FP16, QUANTIZED, Array, Mask, Precision
from mpsearch.records.measurement import Goals
from mpsearch.records.options import Accumulate
from mpsearch.records.reasons import Cause, Reason


@dataclass(frozen=True, eq=False)
class Problem:
    """One move of a search. Its masks mark the nodes that move."""

    model: Model
    work: Work
    prices: Prices
    """The prices of the objective."""
    goals: Goals
    precisions: tuple[Precision, ...]
    """The formats of the whole search."""
    accumulate: Accumulate
    held: dict[int, Reason]
    """The flexible nodes that a pin or a guard keeps in FP32."""
    pinned_fp16: Mask
    move: Move
    offered: Mask
    """The nodes that this move is meant for."""
    run_seconds: float
    """About how long two cores take to emulate one sample."""
    near_decisions: Mapping[int, Reason] = field(default_factory=dict)
    """The nodes that a guard keeps out of 8 bits."""

    @cached_property
    def cost(self) -> MoveCost:
        return self.prices.of_move(self.move)

    @cached_property
    def forced(self) -> Mask:
        return self.pinned_fp16 & (self.move.target is FP16)

    @cached_property
    def free(self) -> Mask:
        return self.offered & self._may_take[self.move.target] & self.move.movable

    @cached_property
    def _may_take(self) -> dict[Precision, Mask]:
        model, op_types = self.model, [node.op_type for node in self.model.nodes]
        unpinned = ~model.mask(self.held) & ~self.pinned_fp16
        return {
            precision: unpinned
            & model.supporting(precision)
            & ~np.isin(op_types, FORMATS[precision].refused_op_types)
            & ~model.mask(self.near_decisions if precision in QUANTIZED else ())
            for precision in self.precisions[1:]
        }

    @cached_property
    def withheld(self) -> dict[int, Reason]:
        """Why nodes that have scales are not offered this move to 8 bits."""
        if not self.move.quantizes:
            return {}
        reasons = {**dict(poor_shapes(self.model, self.work, self.move.target)), **self.near_decisions}
        reasons |= dict.fromkeys(np.flatnonzero(self.pinned_fp16).tolist(), Cause.PINNED_FP16())
        return {at: reason for at, reason in reasons.items() if at in self.model.scales_of[self.move.target]}

    @cached_property
    def groups(self) -> Array:
        return find_groups(self.model)

    @cached_property
    def twins(self) -> Array:
        return find_twins(self.model)

    def legal(self, moved: Mask) -> Mask:
        """Returns the mask with every pin and guard honoured."""
        return (moved & self.free) | self.forced

    def permitted(self, assignment: Assignment) -> Assignment:
        """Returns any assignment with every pin and guard honoured, and only the formats of this search."""
        kept = np.any([assignment.where(precision) & nodes for precision, nodes in self._may_take.items()], axis=0)
        legal = replace(assignment, saturate=True).only(kept | (self.pinned_fp16 & assignment.where(FP16)))
        legal = legal.with_precision(self.pinned_fp16 & ~legal.where(FP16), FP16)
        needed = np.any([legal.where(p) & always_wide(self.model, p, self.accumulate) for p in self._may_take], axis=0)
        fp32_floats = legal.quantized & (legal.wide | (FP16 not in self.precisions))
        return legal.with_wide(needed | fp32_floats | (legal.wide & (self.accumulate == "auto")))

    def widening(self, nodes: Mask) -> "Problem":
        """Returns the problem in which `nodes` keep an FP32 accumulator, beside those that always do."""
        if self.move.quantizes:
            return self
        wide = nodes | always_wide(self.model, self.move.target, self.accumulate)
        return self if np.array_equal(wide, self.move.wide) else replace(self, move=replace(self.move, wide=wide))

    def pinning(self, nodes: Mask) -> "Problem":
        """Returns the problem in which `nodes` must be FP16 too."""
        return replace(self, pinned_fp16=self.pinned_fp16 | nodes) if self.move.target is FP16 and nodes.any() else self

    def runs_in(self, seconds: float, extra: float = 0.0) -> int:
        """About how many emulated runs two cores do in that time, if each takes `extra` seconds more than usual.

        Budgets are counted in these and not by the clock, so that a seed gives one result on every machine.
        """
        return int(seconds / (self.run_seconds + extra))


def always_wide(model: Model, precision: Precision, accumulate: Accumulate) -> Mask:
    """Returns the nodes that get an FP32 accumulator with no experiment.

    Only FP16 accumulators are emulated. Tensor cores have no others, but nothing says so of a reduction's kernel.
    """
    if precision is FP16:
        return model.can_widen & (accumulate == "fp32")
    reductions = model.mask(position for position, total in model.sums.items() if isinstance(total, Reduction))
    return reductions & (precision not in QUANTIZED)
