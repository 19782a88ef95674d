"""What a search may change, and what it is after."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpsearch.analysis.groups import find_groups, find_twins
from mpsearch.backends.cost import Cost
from mpsearch.model.graph import Model
from mpsearch.model.work import Work, cpu_seconds
from mpsearch.records.assignment import Array, Mask
from mpsearch.records.front import Goals


@dataclass(frozen=True, eq=False)
class Problem:
    model: Model
    work: Work
    cost: Cost
    """Of the objective."""
    goals: Goals
    held: dict[int, str]
    """Flexible nodes that stay FP32 because of a pin or a guard, each with its reason."""
    forced: Mask
    """Nodes pinned to FP16."""

    @cached_property
    def free(self) -> Mask:
        return self.model.flexible & ~self.model.mask(self.held) & ~self.forced

    @cached_property
    def groups(self) -> Array:
        return find_groups(self.model)

    @cached_property
    def twins(self) -> Array:
        return find_twins(self.model)

    def legal(self, fp16: Mask) -> Mask:
        """`fp16`, with every pin and guard honoured."""
        return (fp16 & self.free) | self.forced

    def allows(self, fp16: Mask) -> bool:
        return np.array_equal(fp16, self.legal(fp16))

    def runs_in(self, seconds: float, extra: float = 0.0) -> int:
        """About how many emulated runs two cores do in that time, if each takes `extra` seconds more than usual.

        Budgets are counted in these and not by the clock, so that a seed gives one result on every machine.
        """
        weights = sum(array.size for array in self.model.constants.values())
        arithmetic = cpu_seconds(self.work.multiply_adds, self.work.activations) + weights * 4e-10
        return int(seconds / (arithmetic + 2e-5 * self.work.calls.sum() + 1e-3 + extra))
