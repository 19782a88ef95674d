"""How near the values that a choice reads come to a tie, at which its result changes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto
from scipy.special import stdtrit

from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import COMPARISONS
from mpsearch.records.formats import Array, Floats
from mpsearch.records.measurement import USUAL_ERROR

SELECTIONS = ("ArgMax", "ArgMin", "Hardmax", "TopK")
_CONFIDENCE = 0.999
"""With this confidence, the next sample must stay clear of a tie."""


@dataclass(frozen=True)
class Ties:
    """The nearest ties of one choice on one sample."""

    tensor: str
    shape: tuple[int, ...]
    nearest: list[tuple[int, float]]
    """Elements of `tensor`, each with what must be added to it for a tie. One of each kind of tie, from either side."""
    distance: float
    size: float
    """The root mean square of the values."""
    results: frozenset[float]


def find_ties(model: Model, node: Node, slot: int, operands: Sequence[Array], result: Array) -> Ties | None:
    """Returns None for a node whose ties are not known. `slot` is the operand that could move."""
    values, nearest, distance = np.asarray(operands[slot], float), [], math.inf
    with np.errstate(invalid="ignore"):
        if not (kinds := list(_gaps(model, node, values, operands[1 - slot :][:1], result))):
            return None
    for gaps in kinds:
        elements = np.broadcast_to(np.arange(values.size).reshape(values.shape), gaps.shape)
        distance = min(distance, np.abs(gaps).min(initial=math.inf, where=np.isfinite(gaps)))
        for side in (gaps, -gaps):
            if np.isfinite((ahead := np.where(side > 0, side, np.inf)).flat[at := ahead.argmin()]):
                nearest.append((int(elements.flat[at]), float(gaps.flat[at])))
    size = math.sqrt(np.mean(np.nan_to_num(values, posinf=0, neginf=0) ** 2))
    return Ties(node.reads[slot], values.shape, nearest, distance, size, frozenset(np.unique(result)[:2].tolist()))


def _gaps(model: Model, node: Node, values: Floats, others: Sequence[Array], result: Array) -> Iterator[Floats]:
    """Yields for each kind of tie how far each value is from one, or NaN."""
    to_truth = node.op_type in ("Cast", "CastLike") and model.dtypes[node.writes[0]] == TensorProto.BOOL
    if node.op_type in COMPARISONS:
        yield np.asarray(others[0] - values)
    elif node.op_type in ("NonZero", "Sign") or to_truth:
        yield np.asarray(-values)
    elif node.op_type in ("Cast", "CastLike"):
        yield np.asarray(np.copysign(np.maximum(np.round(np.abs(values)), 1), values) - values)
    elif node.op_type in ("Ceil", "Floor", "Round"):
        yield np.asarray((np.floor(values) + 0.5 if node.op_type == "Round" else np.round(values)) - values)
    elif node.op_type in SELECTIONS:
        axis = node.attribute("axis", 0 if node.op_type.startswith("Arg") else -1)
        count = result.shape[axis] if node.op_type == "TopK" else 1
        order = np.argsort(-values if node.attribute("largest", node.op_type != "ArgMin") else values, axis)
        steps = -np.diff(np.take_along_axis(values, order, axis), axis=axis)
        # The runner-up may pass the last that is chosen, and those that are chosen may pass each other.
        for places in (np.arange(count, min(count + 1, values.shape[axis])), np.arange(1, count)):
            gaps = np.full(values.shape, np.nan)
            np.put_along_axis(gaps, order.take(places, axis), steps.take(places - 1, axis), axis)
            yield gaps


def is_out_of_reach(seen: Sequence[Ties]) -> bool:
    """Tells whether a prediction bound on an unseen sample's distance from a tie stays clear of FP16's error.

    If the samples give more than one result, values do cross a tie, and the distance is taken as normal.
    If not, it is taken as log-normal, which cannot reach 0.
    """
    distances = np.array([item.distance for item in seen])
    if len(seen) < 2 or not np.isfinite(distances).all() or not distances.all():
        return False
    crossed = len(frozenset.union(*(item.results for item in seen))) > 1
    values = distances if crossed else np.log(distances)
    spread = stdtrit(len(values) - 1, _CONFIDENCE) * values.std(ddof=1) * math.sqrt(1 + 1 / len(values))
    bound = min(values.mean() - spread, values.min())
    return bool((bound if crossed else math.exp(bound)) > USUAL_ERROR * np.median([item.size for item in seen]))
