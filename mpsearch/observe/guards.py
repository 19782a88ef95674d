"""Guards keep the floats that count, or that set an index, a shape or a trip count, in FP32.

FP16 holds whole numbers only up to 2048. Samples seldom show the damage, as it begins at sizes and positions
that they may not reach, so such nodes stay FP32 without an experiment.

Where learned features set a shape, the walk back ends at a decision: a node that rounds or compares them. One that
flips changes an output's shape, and a few samples rarely show a flip. So each is judged by its margin, which is how
near its values come to another result. If unseen inputs can come nearer than FP16's error, all that feeds it is held.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import TensorProto
from scipy.special import stdtrit

from mpsearch.model.flow import reachable, reversed_links, value_sources
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import COMPARISONS, ROUNDINGS, Kind
from mpsearch.model.protos import bodies, is_standard
from mpsearch.records.formats import Array
from mpsearch.records.reasons import Cause, Reason
from mpsearch.records.signature import Outputs

_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64)
_POSITION_SLOTS = {"Resize": (1, 2), "Upsample": (1,), "Range": (0, 1, 2), "OneHot": (0, 1)}
_SHAPE_SLOTS = {
    **dict.fromkeys(("ConstantOfShape", "NonZero", "Unique"), (0,)),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK", "Upsample"), (1,)),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 4),
}
"""The inputs whose values set the shape of the result."""
_COUNTERS = ("CumSum", "NonZero", "Range", "ReduceSum", "Shape", "Size")
_LEAST_MARGIN = 0.01
"""A margin must be this share of the values' size, which is the error that the default floor allows."""
_CONFIDENCE = 0.99
"""The next sample's margin must be above that with this confidence."""
_CONFIDENCE_IF_CROSSED = 0.999


class Guards:
    """Finds the nodes to guard in a model whose `outputs` are compared."""

    def __init__(self, model: Model, outputs: Iterable[str]) -> None:
        self._model, self._sources = model, value_sources(model)
        self._users = reversed_links(self._sources)
        self._held: dict[int, Reason] = {}
        self.decisions: dict[int, Node] = {}
        """For each node that turns learned features into a shape or a trip count, the node that uses that."""
        self._guard_positions()
        self._guard_shapes(outputs)
        self._guard_counts()

    @property
    def held(self) -> dict[int, Reason]:
        """The reason for each guarded node, by position."""
        return {position: reason for position, reason in self._held.items() if self._model.nodes[position].flexible}

    def feeding(self, decision: Node) -> list[int]:
        """The positions of the decision and of all flexible nodes whose rounding can move it."""
        model = self._model
        writers = (model.writer[name] for name in reachable(decision.reads, self._sources) if name in model.writer)
        return sorted({node.position for node in (decision, *writers) if node.flexible})

    def near_decisions(self) -> dict[int, Reason]:
        """Returns the nodes that feed any decision, each with the reason why 8 bits are too few for it."""
        decisions = (self._model.nodes[position] for position in self.decisions)
        return {position: Cause.FEEDS_DECISION(node=node.name) for node in decisions for position in self.feeding(node)}

    @cached_property
    def _learned(self) -> set[str]:
        """Floats that come from a product with weights, with no rounding to whole numbers since."""
        model = self._model

        def stays_learned(name: str) -> bool:
            return model.is_float(name) and model.writer[name].op_type not in ROUNDINGS

        products = (name for node in model.nodes if node.kind is Kind.HEAVY for name in node.writes)
        return reachable(filter(model.is_float, products), self._users, stays_learned)

    def _guard_back(self, names: Iterable[str], seen: set[str], reason: Reason, floats_only: bool) -> Iterator[Node]:
        """Guards what computes `names`, back to learned features, and yields the nodes that read those."""
        model, pending = self._model, list(names)
        while pending:
            name = pending.pop()
            if name in seen or name in self._learned or name not in model.writer:
                continue
            if floats_only and not model.is_float(name):
                continue
            seen.add(name)
            writer = model.writer[name]
            pending += self._sources[name]
            if self._learned.intersection(self._sources[name]):
                yield writer
            elif model.is_float(name) or not bodies(writer.proto):
                self._held.setdefault(writer.position, reason)

    def _guard_positions(self) -> None:
        model, seen = self._model, set[str]()
        for user in model.nodes:
            reads = [name for name in _position_reads(model, user) if model.is_float(name)]
            if reads and user.op_type in ("Range", "CastLike"):
                self._held[user.position] = Cause.POSITIONS()
            reason = Cause.INDEX(user=user.name)
            for rounding in self._guard_back(reads, seen, reason, floats_only=True):
                self._held.setdefault(rounding.position, reason)

    def _guard_shapes(self, outputs: Iterable[str]) -> None:
        model, seen = self._model, set[str]()
        # A scatter's result has the shape of its data, however many elements are written into it.
        links = {n: node.reads[: 1 if "Scatter" in node.op_type else None] for n, node in model.writer.items()}
        relevant = reachable(outputs, links)
        for user in (node for node in model.nodes if relevant.intersection(node.writes)):
            reads = _shape_reads(user)
            reason = Cause.SHAPE(what=what_it_sets(user), user=user.name)
            decisions = [*self._guard_back(reads, seen, reason, floats_only=False)]
            if self._learned.intersection(reads):
                decisions.append(user)
            elif any(user.reads[slot] in reads for slot in user.flexible_reads) and not bodies(user.proto):
                self._held.setdefault(user.position, reason)
            for decision in decisions:
                self.decisions.setdefault(decision.position, user)

    def _guard_counts(self) -> None:
        """Comparisons of counts, such as those that make a mask from positions and lengths."""
        model, seen = self._model, set[str]()
        starts = [bodies(node.proto)[0].input[0].name for node in model.nodes if is_standard(node.proto, "Loop")]
        starts += [n.writes[0] for n in model.nodes if n.op_type in _COUNTERS and n.writes[0] not in self._learned]
        counts = reachable(
            starts, self._users, lambda name: name not in self._learned and model.dtypes.get(name) != TensorProto.BOOL
        )
        for user in (node for node in model.nodes if node.op_type in COMPARISONS and node.flexible):
            if counts.intersection(user.reads) and not self._learned.intersection(user.reads):
                reason = Cause.COUNT(user=user.name)
                for node in (user, *self._guard_back(user.reads, seen, reason, floats_only=True)):
                    self._held.setdefault(node.position, reason)


def what_it_sets(user: Node) -> str:
    return "the trip count" if user.op_type == "Loop" else "a shape"


def _in_slots(node: Node, table: dict[str, tuple[int, ...]]) -> list[str]:
    slots = table.get(node.op_type, ()) if is_standard(node.proto, node.op_type) else ()
    return [node.reads[slot] for slot in slots if slot < len(node.reads)]


def _position_reads(model: Model, node: Node) -> list[str]:
    if is_standard(node.proto, "Cast", "CastLike"):
        return [node.reads[0]] if model.dtypes.get(node.writes[0]) in _INDEX_TYPES else []
    return _in_slots(node, _POSITION_SLOTS)


def _shape_reads(node: Node) -> list[str]:
    if is_standard(node.proto, "Loop"):
        return [*node.proto.input[:2], bodies(node.proto)[0].output[0].name]
    if is_standard(node.proto, "If"):
        first, second = ([info.type.tensor_type.shape for info in body.output] for body in bodies(node.proto))
        declared = all(shape.dim and all(dim.dim_value or dim.dim_param for dim in shape.dim) for shape in first)
        return [] if declared and first == second else [node.reads[0]]
    return _in_slots(node, _SHAPE_SLOTS)


@dataclass(frozen=True)
class Margin:
    """The margin of one decision on one sample."""

    distance: float
    """How far the nearest value is from another result."""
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
                cause = Cause.DECISION if margins else Cause.UNSEEN_DECISION
                margin = min((m.distance for m in margins), default=0)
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
