"""The study's parameters, and the sampler that proposes values for them.

A parameter per node would be far too slow. The space has a place on the ladder, a choice per op type and per
localized range, and one node to flip; the exact assignment travels with each trial as an attribute.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from mpsearch.analysis.problem import Problem
from mpsearch.analysis.tradeoff import Rung
from mpsearch.records.assignment import Assignment, Mask
from mpsearch.records.findings import Fault
from mpsearch.records.front import Origin
from mpsearch.search.store import Candidate

REACH, FLIP, MIXED = "share of the gain", "flip node", "as planned"
_MOST_OP_TYPES, _MOST_RANGES = 24, 16


class Space:
    def __init__(self, problem: Problem, faults: Sequence[Fault] = ()) -> None:
        self._problem, model = problem, problem.model
        op_types = np.array([node.op_type for node in model.nodes])
        by_gain = sorted(np.unique(op_types[problem.free]), key=lambda op: -problem.cost.gain[op_types == op].sum())
        self._sets = {f"op type {op}": (op_types == op) & problem.free for op in by_gain[:_MOST_OP_TYPES]}
        for numbers in np.array_split(np.arange(len(faults)), min(len(faults), _MOST_RANGES) or 1):
            if nodes := sorted(node for number in numbers for node in faults[number].nodes):
                kinds = ", ".join(sorted({faults[number].kind for number in numbers}))
                first, last = model.nodes[nodes[0]].index, model.nodes[nodes[-1]].index
                self._sets[f"range {first}:{last + 1} ({kinds})"] = model.mask(nodes)
        self.distributions: dict[str, BaseDistribution] = {
            REACH: FloatDistribution(0, 1),
            **dict.fromkeys(self._sets, CategoricalDistribution((MIXED, "fp32", "fp16"))),
            FLIP: IntDistribution(-1, model.nodes[-1].index),
        }
        self._position_of = {node.index: node.position for node in reversed(model.nodes)}
        self._whole_gain = np.maximum(problem.cost.gain, 0)[model.flexible].sum() or 1

    def candidate(
        self, assignment: Assignment, origin: Origin, parameters: Mapping[str, Any] | None = None
    ) -> Candidate:
        eligible = assignment.saturate and self._problem.allows(assignment.fp16)
        return Candidate(assignment, origin, eligible, parameters or self.encode(assignment.fp16), self.distributions)

    def encode(self, fp16: Mask) -> dict[str, Any]:
        """The parameters that describe an assignment best."""
        choices = {
            name: "fp16" if fp16[members].all() else MIXED if fp16[members].any() else "fp32"
            for name, members in self._sets.items()
        }
        return {REACH: self._reach(fp16), **choices, FLIP: -1}

    def decode(self, parameters: Mapping[str, Any], ladder: Sequence[Rung]) -> Mask:
        fp16 = min(ladder, key=lambda rung: abs(self._reach(rung.fp16) - parameters[REACH])).fp16.copy()
        for name, members in self._sets.items():
            if parameters[name] != MIXED:
                fp16[members] = parameters[name] == "fp16"
        if (position := self._position_of.get(parameters[FLIP])) is not None:
            fp16[position] ^= True
        return self._problem.legal(fp16)

    def _reach(self, fp16: Mask) -> float:
        return float(min(np.maximum(self._problem.cost.gain, 0)[fp16].sum() / self._whole_gain, 1))


class Sampler:
    """Optuna's TPE, in a study of its own in memory, so that proposals that are not worth a build leave no trial."""

    def __init__(self, space: Space, seed: int) -> None:
        self._space = space
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=2, multivariate=True)
        self._study = optuna.create_study(directions=["maximize"] * 2, sampler=sampler)

    def learn(self, parameters: Mapping[str, Any], speed: float, similarity: float, load: float) -> None:
        self._study.add_trial(
            optuna.trial.create_trial(
                params=dict(parameters),
                distributions=self._space.distributions,
                values=[speed, similarity],
                constraints={"load": min(load - 1, 1e6)},
            )
        )

    def ask(self) -> dict[str, Any]:
        trial = self._study.ask(self._space.distributions)
        # Its result, if it gets one, comes back through `learn`.
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return trial.params
