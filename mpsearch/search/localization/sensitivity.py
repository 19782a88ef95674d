"""Learns where rounding hurts, from a shadow run and from probes.

A shadow run sets every tensor of a candidate beside its FP32 value. A probe runs one set of nodes in the narrow format
and all others in FP32. Sets are halved where much is to gain and the noise is near or above what the gain is worth.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from mpsearch.model.bisection import halve
from mpsearch.model.graph import Model
from mpsearch.model.groups import split_by
from mpsearch.model.kinds import KEEPS_VALUES
from mpsearch.records.formats import FORMATS, Array, Floats, Mask, Precision, is_float
from mpsearch.records.signature import Outputs
from mpsearch.search.localization.noise import NoiseModel, Observation
from mpsearch.search.problem import Problem
from mpsearch.search.screen import Screen
from mpsearch.system.progress import Progress

_BLOCK_LEVELS = 3
_MOST_OP_TYPES = 8
_MOST_SUSPECTS = 6
_FAULT_WORTH = 0.02
"""A set that fails on its own is halved as if it held this share of the gain, to name the nodes at fault."""
_JUMP = 4.0
_NOTABLE_ERROR = 2e-3
_NOTABLE_SHARE = 0.05


@dataclass
class Sensitivity:
    problem: Problem
    screen: Screen
    noise: NoiseModel
    progress: Progress
    observations: list[Observation] = field(default_factory=list)

    def observe(self, moved: Mask, noise: float) -> None:
        self.observations.append((moved, noise))

    def refit(self, sweeps: int = 30) -> None:
        self.noise = self.noise.fit(self.observations, sweeps)

    def explore(self, allowed: Mask, suspects: Iterable[int], allowed_noise: float, budget: int) -> None:
        """Spends up to `budget` probes: on blocks, op types and `suspects` first, then on halves."""
        problem, last = self.problem, len(self.observations) + budget
        positions = np.flatnonzero(allowed & problem.free)
        if not len(positions):
            return
        gain = np.maximum(problem.cost.gain, 0) * allowed
        gain = 0.95 * gain / (gain.sum() or 1) + 0.05 * allowed / len(positions)
        pending = [positions]
        for _ in range(_BLOCK_LEVELS):
            pending = [half for part in pending for half in halve(part, problem.groups, gain + 1 / len(gain)) or [part]]
        op_types = np.unique([node.op_type for node in problem.model.nodes], return_inverse=True)[1]
        by_type = sorted(split_by(positions, op_types), key=lambda part: -gain[part].sum())
        near = [self._with_writers(suspect, allowed) for suspect in list(suspects)[:_MOST_SUSPECTS]]
        pending += [part for part in near if len(part)]
        for part in [*pending, *by_type[:_MOST_OP_TYPES]][:budget]:
            self._probe(part)
        self.refit()
        tried_twins: set[int] = set()
        while len(self.observations) < last and (pending := [part for part in pending if len(part) > 1]):
            per_node = self.noise.per_node() * allowed
            price = _price(gain, per_node, min(allowed_noise, per_node.sum() / 2))
            worth = [
                min(max(gain[part].sum(), _FAULT_WORTH * (amount > allowed_noise)), price * amount)
                for part in pending
                for amount in [per_node[part].sum()]
            ]
            halves = halve(pending.pop(int(np.argmax(worth))), problem.groups, gain)
            for half in halves:
                pending.append(half)
                at_fault = self._probe(half) > allowed_noise and len(np.unique(problem.groups[half])) == 1
                if at_fault and not tried_twins.issuperset(problem.twins[half]):
                    # What fails in one repeated block is tried in all its twins at once.
                    tried_twins.update(problem.twins[half])
                    twins = np.setdiff1d(positions[np.isin(problem.twins[positions], problem.twins[half])], half)
                    if len(twins):
                        self._probe(twins)
                        pending.append(twins)
            self.refit(sweeps=6)
        self.refit()

    def _with_writers(self, position: int, allowed: Mask) -> Array:
        """A node that amplifies error, with the two steps before it, whose rounding it amplifies."""
        model, found = self.problem.model, {position}
        for _ in range(2):
            found |= {
                model.writer[name].position for at in found for name in model.nodes[at].reads if name in model.writer
            }
        return np.flatnonzero(model.mask(found) & allowed & self.problem.free)

    def _probe(self, positions: Array) -> float:
        moved = self.problem.legal(self.problem.model.mask(positions))
        noise = self.screen.scorer.on(self.problem.move.alone(moved), self.screen.cases[:2], tf32=False).noise
        self.observe(moved, noise)
        self.progress.advance()
        return noise


def _price(gain: Floats, noise: Floats, budget: float) -> float:
    """The gain per noise of the last node that fits the budget, when the best are taken first."""
    yields = gain / np.maximum(noise, 1e-20)
    order = np.argsort(-yields, kind="stable")
    return float(yields[order[min(int(np.searchsorted(np.cumsum(noise[order]), budget)), len(order) - 1)]])


@dataclass(frozen=True)
class Evidence:
    jumps: dict[int, float]
    """How many times larger each node's error is than that of its inputs, by position and largest first."""
    underflows: dict[str, float]
    """The share of each tensor's non-zero values that are too small for the format."""


def underflow_limit(precision: Precision) -> float:
    """Returns the magnitude below which a format keeps under five bits."""
    return 16 * FORMATS[precision].smallest


def _underflowing_share(values: Array, limit: float) -> float:
    if not is_float(values.dtype):
        return 0.0
    nonzero = np.count_nonzero(values)
    return float((np.count_nonzero(np.abs(values) < limit) - (values.size - nonzero)) / (nonzero or 1))


def find_underflows(model: Model, reference: Mapping[str, Array], precision: Precision) -> dict[str, float]:
    """Probabilities are left out: their small values are meant to vanish beside the large ones."""
    probabilities: set[str] = set()
    for node in model.nodes:
        if node.op_type in ("Softmax", "Sigmoid") or (node.op_type in KEEPS_VALUES and probabilities & set(node.reads)):
            probabilities.update(node.writes)
    limit, names = underflow_limit(precision), [n for n in reference if n in model.touching and n not in probabilities]
    shares = {name: _underflowing_share(reference[name], limit) for name in names}
    return {name: share for name, share in shares.items() if share >= _NOTABLE_SHARE}


def weigh_evidence(model: Model, reference: Outputs, actual: Outputs, precision: Precision) -> Evidence:
    errors = {name: _error(reference[name], values) for name, values in actual.items() if name in reference}
    jumps = {}
    for node in model.nodes:
        after = max((errors.get(name, 0) for name in node.proto.output), default=0)
        before = max((errors.get(name, 0) for name in node.proto.input), default=0)
        if after > max(_NOTABLE_ERROR, _JUMP * before):
            jumps[node.position] = after / max(before, _NOTABLE_ERROR / _JUMP)
    return Evidence(
        dict(sorted(jumps.items(), key=lambda item: -item[1])), find_underflows(model, reference, precision)
    )


def _error(reference: Array, actual: Array) -> float:
    """Relative L2 over the values of ordinary size, so that an attention mask does not drown the scores."""
    if reference.shape != actual.shape:
        return 1.0
    if not is_float(reference.dtype):
        return float(np.mean(reference != actual)) if reference.size else 0.0
    ordinary = np.abs(reference) < 1e9
    want, got = (reference, actual) if ordinary.all() else (reference[ordinary], actual[ordinary])
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm((got - want).ravel()) / (np.linalg.norm(want.ravel()) or 1))
    return min(error, 1.0) if np.isfinite(error) else 1.0
