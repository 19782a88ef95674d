"""The study's parameters for one move.

A parameter per node would be far too slow. The space has a place on the ladder, a choice per op type and per
localized range, and one node to flip; the exact assignment travels with each trial as an attribute.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import FP16, Mask
from mpsearch.records.measurement import Origin
from mpsearch.records.study import Fault
from mpsearch.search.problem import Problem
from mpsearch.search.tradeoff import Rung
from mpsearch.store.study import Candidate

_AS_PLANNED = "as planned"
_MOST_OP_TYPES = 24
_MOST_RANGES = 16


class Space:
    def __init__(self, problem: Problem, faults: Sequence[Fault] = ()) -> None:
        self._problem, model, self._target = problem, problem.model, problem.move.target.value
        # Optuna refuses other choices under a name that a study already has, so each move has names of its own.
        suffix = "" if problem.move.target is FP16 else f" to {self._target}"
        self._unmoved = "floats" if problem.move.quantizes else "fp32"
        self._reach_name, self._flip_name = f"share of the gain{suffix}", f"flip node{suffix}"
        op_types = np.array([node.op_type for node in model.nodes])
        by_gain = sorted(np.unique(op_types[problem.free]), key=lambda op: -problem.cost.gain[op_types == op].sum())
        self._sets = {f"op type {op}{suffix}": (op_types == op) & problem.free for op in by_gain[:_MOST_OP_TYPES]}
        for numbers in np.array_split(np.arange(len(faults)), min(len(faults), _MOST_RANGES) or 1):
            if nodes := sorted(node for number in numbers for node in faults[number].nodes):
                kinds = ", ".join(sorted({faults[number].kind for number in numbers}))
                first, last = model.nodes[nodes[0]].index, model.nodes[nodes[-1]].index
                self._sets[f"range {first}:{last + 1} ({kinds}){suffix}"] = model.mask(nodes)
        self.distributions: dict[str, BaseDistribution] = {
            self._reach_name: FloatDistribution(0, 1),
            **dict.fromkeys(self._sets, CategoricalDistribution((_AS_PLANNED, self._unmoved, self._target))),
            self._flip_name: IntDistribution(-1, model.nodes[-1].index),
        }
        self._position_of = {node.index: node.position for node in reversed(model.nodes)}
        self._whole_gain = np.maximum(problem.cost.gain, 0)[model.flexible & problem.offered].sum() or 1

    def candidate(
        self, assignment: Assignment, origin: Origin, parameters: Mapping[str, Any] | None = None
    ) -> Candidate:
        eligible = assignment == self._problem.permitted(assignment)
        return Candidate(assignment, origin, eligible, parameters or self.encode(assignment), self.distributions)

    def encode(self, assignment: Assignment) -> dict[str, Any]:
        """Returns the parameters that describe an assignment best."""
        moved = self._problem.move.moved(assignment)
        choices = {
            name: self._target if moved[members].all() else _AS_PLANNED if moved[members].any() else self._unmoved
            for name, members in self._sets.items()
        }
        return {self._reach_name: self._reach(moved), **choices, self._flip_name: -1}

    def decode(self, parameters: Mapping[str, Any], ladder: Sequence[Rung]) -> Mask:
        moved = min(ladder, key=lambda rung: abs(self._reach(rung.moved) - parameters[self._reach_name])).moved.copy()
        for name, members in self._sets.items():
            if parameters[name] != _AS_PLANNED:
                moved[members] = parameters[name] == self._target
        if (position := self._position_of.get(parameters[self._flip_name])) is not None:
            moved[position] ^= True
        return self._problem.legal(moved)

    def _reach(self, moved: Mask) -> float:
        return float(min(np.maximum(self._problem.cost.gain, 0)[moved].sum() / self._whole_gain, 1))
