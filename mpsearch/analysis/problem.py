"""What a search may change, and what it is after."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpsearch.analysis.groups import find_groups, find_twins
from mpsearch.cost.prices import MoveCost, Prices
from mpsearch.cost.work import Work, cpu_seconds
from mpsearch.model.graph import Model
from mpsearch.records.assignment import Assignment, Move
from mpsearch.records.formats import FORMATS, FP16, Array, Mask, Precision
from mpsearch.records.measurement import Goals
from mpsearch.records.reasons import Reason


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
    held: dict[int, Reason]
    """The flexible nodes that a pin or a guard keeps in FP32."""
    pinned_fp16: Mask
    move: Move
    offered: Mask
    """The nodes that this move is meant for."""

    @cached_property
    def cost(self) -> MoveCost:
        return self.prices.of_move(self.move)

    @cached_property
    def forced(self) -> Mask:
        return self.pinned_fp16 & (self.move.target is FP16)

    @cached_property
    def free(self) -> Mask:
        return self.offered & self._may_take[self.move.target] & ~self.move.base.narrowed

    @cached_property
    def _may_take(self) -> dict[Precision, Mask]:
        model, op_types = self.model, [node.op_type for node in self.model.nodes]
        unpinned = ~model.mask(self.held) & ~self.pinned_fp16
        return {
            precision: unpinned & model.supporting(precision) & ~np.isin(op_types, FORMATS[precision].refused_op_types)
            for precision in self.precisions[1:]
        }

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
        return Assignment(assignment.only(kept).with_precision(self.pinned_fp16, FP16).codes)

    def runs_in(self, seconds: float, extra: float = 0.0) -> int:
        """About how many emulated runs two cores do in that time, if each takes `extra` seconds more than usual.

        Budgets are counted in these and not by the clock, so that a seed gives one result on every machine.
        """
        weights = sum(array.size for array in self.model.constants.values())
        arithmetic = cpu_seconds(self.work.multiply_adds, self.work.activations) + weights * 4e-10
        return int(seconds / (arithmetic + 2e-5 * self.work.calls.sum() + 1e-3 + extra))
