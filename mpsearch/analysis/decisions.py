"""Decisions: learned values that are rounded or compared, and then set a shape, a length or a trip count.

One that flips changes an output's shape, which no floor forgives, and a few samples rarely show a flip. So each is
judged by its margin: how near its values come to another result. Where unseen inputs can come nearer than FP16's
error, all that feeds the decision stays FP32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto
from scipy.special import stdtrit

from mpsearch.analysis.guards import Guards, what_it_sets
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import COMPARISONS
from mpsearch.records.arrays import Array
from mpsearch.records.reasons import Cause, Reason
from mpsearch.records.signature import Outputs

_LEAST_MARGIN = 0.01
"""Relative to the values' size: the error that the default floor allows an output."""
_CONFIDENCE = 0.99
"""The next sample's margin must be above that with this confidence."""
_CONFIDENCE_IF_CROSSED = 0.999


@dataclass(frozen=True)
class Margin:
    """One decision on one sample."""

    distance: float
    """From the nearest value to another result."""
    size: float
    """The root mean square of the values."""
    results: frozenset[float]


class DecisionWatcher:
    """Shown the FP32 tensors of each sample, it then says which nodes the decisions keep in FP32."""

    def __init__(self, model: Model, guards: Guards) -> None:
        self._model, self._guards = model, guards
        self._margins: dict[int, list[Margin]] = {position: [] for position in guards.decisions}

    def observe(self, tensors: Outputs) -> None:
        for position, margins in self._margins.items():
            node = self._model.nodes[position]
            operands = [tensors.get(name, self._model.constants.get(name)) for name in node.reads]
            if node.writes[0] in tensors and all(item is not None and item.size for item in operands):
                floats = [np.asarray(item, float) for item in operands]
                if (distances := _distances(self._model, node, floats)) is not None:
                    size = max(math.sqrt(np.mean(item**2)) for item in floats)
                    results = frozenset(np.unique(tensors[node.writes[0]])[:2].tolist())
                    margins.append(Margin(float(distances.min()), size, results))

    def held(self) -> dict[int, Reason]:
        """The reason for each node, by position."""
        held: dict[int, Reason] = {}
        for position, margins in self._margins.items():
            if not is_wide(margins):
                node, user = self._model.nodes[position], self._guards.decisions[position]
                cause, margin = (
                    Cause.DECISION if margins else Cause.UNSEEN_DECISION,
                    min((m.distance for m in margins), default=0),
                )
                reason = cause(node=node.name, what=what_it_sets(user), user=user.name, margin=margin)
                held = dict.fromkeys(self._guards.feeding(node), reason) | held
        return held


def is_wide(margins: Sequence[Margin]) -> bool:
    """Whether a prediction bound on the margin of an unseen sample stays clear of FP16's error.

    If the samples give more than one result, values do cross the boundary, and the margin is taken as normal.
    If not, it is taken as log-normal, which cannot reach 0.
    """
    distances = np.array([margin.distance for margin in margins])
    if len(margins) < 2 or not np.isfinite(distances).all() or not distances.all():
        return False
    crossed = len(frozenset.union(*(margin.results for margin in margins))) > 1
    values = distances if crossed else np.log(distances)
    factor = stdtrit(len(values) - 1, _CONFIDENCE_IF_CROSSED if crossed else _CONFIDENCE)
    bound = min(values.mean() - factor * values.std(ddof=1) * math.sqrt(1 + 1 / len(values)), values.min())
    return bool((bound if crossed else math.exp(bound)) > _LEAST_MARGIN * np.median([m.size for m in margins]))


def _distances(model: Model, node: Node, operands: Sequence[Array]) -> Array | None:
    """How far each value is from another result; None for a node whose boundaries are not known."""
    values, distances = operands[0], None
    if node.op_type in COMPARISONS:
        distances = np.abs(values - operands[1])
    elif node.op_type == "Sign" or (node.op_type == "Cast" and model.dtypes[node.writes[0]] == TensorProto.BOOL):
        distances = np.abs(values)
    elif node.op_type in ("Cast", "CastLike", "Ceil", "Floor"):
        distances = np.abs(values - np.round(values))
    elif node.op_type == "Round":
        distances = 0.5 - np.abs(values - np.round(values))
    elif node.op_type in ("ArgMax", "ArgMin") and values.shape[axis := node.attribute("axis", 0)] > 1:
        gaps = np.diff(np.sort(values, axis), axis=axis)
        distances = gaps.take(-1 if node.op_type == "ArgMax" else 0, axis)
    return distances
