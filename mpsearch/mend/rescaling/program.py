"""An integer program: linear equations, a convex cost for each variable, and a fixed price for each step that is taken.

A fixed price would need a binary variable per step, which no solver finishes on a long model. So steps are chosen by
linear programs that weigh each step by its last size, and only the variables that those move are then made whole.
"""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import scipy
from scipy import sparse

from mpsearch.model.groups import label_components
from mpsearch.records.formats import Array, Floats
from mpsearch.records.manifest import LARGEST_EXPONENT

_ROUNDS = 4
_MOST_REMOVALS = 8
_TIE_BREAK = 0.01
_USUAL_STEP = 6
"""The size that the first round expects of a step."""
_MOST_NODES = 200
"""Branch and bound is limited by its nodes and not by the clock, so that each run gives the same answer."""
_CHANGE = 0.02
"""Moving every variable by 1 costs this much, so that it only breaks ties."""
_UNIT = 1e3
"""Costs are multiplied by this, which keeps the least of them above the solver's tolerance."""
_ZERO = 1e-6


@dataclass(frozen=True)
class Hinge:
    """Costs `slope` for each unit by which a variable is above `at`, or with a negative slope, below it."""

    variable: int
    at: int
    slope: float
    all_or_nothing: bool = False
    """Coming closer is of no use. If it cannot be met, it is given up."""


@dataclass
class Program:
    """All zeros must be a solution."""

    lower: list[int] = field(default_factory=list)
    upper: list[int] = field(default_factory=list)
    equations: list[Mapping[int, int]] = field(default_factory=list)
    hinges: list[Hinge] = field(default_factory=list)
    prices: dict[int, float] = field(default_factory=dict)
    """What each step costs if it is not 0."""

    def variable(self) -> int:
        self.lower.append(-LARGEST_EXPONENT)
        self.upper.append(LARGEST_EXPONENT)
        return len(self.lower) - 1

    def bound(self, variable: int, lower: int = -LARGEST_EXPONENT, upper: int = LARGEST_EXPONENT) -> None:
        self.lower[variable] = max(self.lower[variable], min(lower, 0))
        self.upper[variable] = min(self.upper[variable], max(upper, 0))

    def step(self, start: int, end: int, price: float, lower: int, upper: int) -> int:
        """Lets `end` differ from `start`, within these bounds and at this price. Returns the difference's variable."""
        self.bound(step := self.variable(), lower, upper)
        self.equations.append({start: 1, step: 1, end: -1})
        self.prices[step] = price
        return step

    def solve(self) -> Array:
        """Returns a whole number for each variable."""
        merged = _Merged(self)
        steps, prices = merged.index[list(self.prices)], np.array(list(self.prices.values()))
        hinges, slopes = self.hinges, np.zeros(merged.size)
        slopes[steps] = prices / _USUAL_STEP
        segments, values = merged.segments(hinges), np.zeros(merged.size)
        for done in range(_ROUNDS):
            before, values = values, merged.minimum(segments, slopes)[0]
            kept = [h for h in hinges if not h.all_or_nothing or values[merged.index[h.variable]] <= h.at + _ZERO]
            if len(kept) < len(hinges):
                hinges, segments = kept, merged.segments(kept)
            elif np.allclose(before, values) or (not done and np.allclose(values[steps], 0)):
                break
            slopes[steps] = prices / np.maximum(np.abs(values[steps]), 1)
        moved = np.abs(values) > _ZERO

        def attempt(allowed: Array) -> tuple[Floats, float]:
            found, cost = merged.minimum(segments, slopes * _TIE_BREAK, allowed)
            return found, cost + prices[np.abs(found[steps]) > _ZERO].sum()

        # Two steps of half the size look as cheap as one to a linear program, so the smallest are tried without.
        best = attempt(moved)
        for step in sorted(steps[moved[steps]], key=lambda step: abs(values[step]))[:_MOST_REMOVALS]:
            if (found := attempt(fewer := moved & (np.arange(merged.size) != step)))[1] < best[1]:
                moved, best = fewer, found
        whole: Array = np.rint(best[0]).astype(int)[merged.index]
        return whole

    def parts(self, values: Array) -> Array:
        """Labels the variables. Those of one label can be set to 0 together, and leave a solution."""
        return label_components(len(values), ([at for at in item if values[at]] for item in self.equations))


class _Merged:
    """The program with one variable for each class that its equations make equal."""

    def __init__(self, program: Program) -> None:
        def is_equality(equation: Mapping[int, int]) -> bool:
            return len(equation) == 2 and not sum(equation.values())

        labels = label_components(len(program.lower), map(list, filter(is_equality, program.equations)))
        self.index = np.unique(labels, return_inverse=True)[1]
        self.size = int(self.index.max()) + 1
        self._members = np.bincount(self.index) / len(self.index)
        self._lower, self._upper = np.full(self.size, -LARGEST_EXPONENT), np.full(self.size, LARGEST_EXPONENT)
        np.maximum.at(self._lower, self.index, program.lower)
        np.minimum.at(self._upper, self.index, program.upper)
        rest = list(itertools.filterfalse(is_equality, program.equations))
        terms = [(row, self.index[at], k) for row, equation in enumerate(rest) for at, k in equation.items()]
        rows, columns, coefficients = np.array(terms, int).reshape(-1, 3).T
        self._matrix = sparse.csc_array((coefficients, (rows, columns)), shape=(len(rest) + 1, self.size), dtype=float)

    def segments(self, hinges: list[Hinge]) -> Floats:
        """Cuts each range at its hinges and at 0. Returns rows of variables, directions, lengths and slopes."""
        bends: list[Counter[tuple[int, bool]]] = [Counter() for _ in range(self.size)]
        for hinge in hinges:
            bends[self.index[hinge.variable]][hinge.at, hinge.slope > 0] += hinge.slope
        found = []
        for variable, (low, high) in enumerate(zip(self._lower.tolist(), self._upper.tolist(), strict=True)):
            own = bends[variable]
            for start, end in itertools.pairwise(sorted({low, 0, high, *(at for at, _ in own if low < at < high)})):
                slope = sum(k for (at, above), k in own.items() if (start >= at if above else end <= at))
                found.append((variable, direction := 1 if start >= 0 else -1, end - start, direction * slope))
        return np.array(found, float).reshape(-1, 4).T

    def minimum(self, segments: Floats, step_slopes: Floats, whole: Array | None = None) -> tuple[Floats, float]:
        """Returns the values and their cost. If `whole` is given, only those that it marks move, by whole numbers."""
        variables, directions, lengths, slopes = (
            segments if whole is None else segments[:, whole[segments[0].astype(int)]]
        )
        if not len(variables):
            return np.zeros(self.size), 0.0
        owners = variables.astype(int)
        sums = sparse.csc_array((directions, (owners, np.arange(len(owners)))), shape=(self.size, len(owners)))
        found = scipy.optimize.milp(
            _UNIT * (slopes + (step_slopes + _CHANGE * self._members)[owners]),
            constraints=scipy.optimize.LinearConstraint(self._matrix @ sums, 0, 0),
            bounds=scipy.optimize.Bounds(0, lengths),
            integrality=int(whole is not None),
            options={"node_limit": _MOST_NODES, "mip_rel_gap": 0},
        )
        return (np.zeros(self.size), 0.0) if found.x is None else (sums @ found.x, found.fun / _UNIT)
