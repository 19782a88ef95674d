"""Guards keep the floats that count, or that set an index, a shape or a trip count, in FP32.

FP16 holds whole numbers only up to 2048. Samples seldom show the damage, as it begins at sizes and positions
that they may not reach, so such nodes stay FP32 without an experiment.

Where learned features set a shape, the walk back ends at a decision, which `choices` judges.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property

from onnx import TensorProto

from mpsearch.model.flow import reachable, reversed_links, value_sources
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import COMPARISONS, ROUNDINGS, Kind
from mpsearch.model.protos import bodies, is_standard
from mpsearch.records.reasons import Cause, Reason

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


class Guards:
    """Finds the nodes to guard in a model whose `outputs` are compared."""

    def __init__(self, model: Model, outputs: Iterable[str]) -> None:
        self._model, self._sources = model, value_sources(model)
        self._users = reversed_links(self._sources)
        self._held: dict[int, Reason] = {}
        self.decisions: set[int] = set()
        """The nodes that turn learned features into a shape or a trip count."""
        self._guard_positions()
        self._guard_shapes(outputs)
        self._guard_counts()
        self._guard_class_offsets()

    @property
    def held(self) -> dict[int, Reason]:
        """The reason for each guarded node, by position."""
        return {position: reason for position, reason in self._held.items() if self._model.nodes[position].flexible}

    @cached_property
    def learned(self) -> set[str]:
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
            if name in seen or name in self.learned or name not in model.writer:
                continue
            if floats_only and not model.is_float(name):
                continue
            seen.add(name)
            writer = model.writer[name]
            pending += self._sources[name]
            if self.learned.intersection(self._sources[name]):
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
            reason = Cause.SHAPE(what="the trip count" if user.op_type == "Loop" else "a shape", user=user.name)
            decisions = [*self._guard_back(reads, seen, reason, floats_only=False)]
            if self.learned.intersection(reads):
                decisions.append(user)
            elif any(user.reads[slot] in reads for slot in user.flexible_reads) and not bodies(user.proto):
                self._held.setdefault(user.position, reason)
            self.decisions.update(node.position for node in decisions)

    def _guard_counts(self) -> None:
        """Comparisons of counts, such as those that make a mask from positions and lengths."""
        model, seen = self._model, set[str]()
        starts = [bodies(node.proto)[0].input[0].name for node in model.nodes if is_standard(node.proto, "Loop")]
        starts += [n.writes[0] for n in model.nodes if n.op_type in _COUNTERS and n.writes[0] not in self.learned]
        counts = reachable(
            starts, self._users, lambda name: name not in self.learned and model.dtypes.get(name) != TensorProto.BOOL
        )
        for user in (node for node in model.nodes if node.op_type in COMPARISONS and node.flexible):
            if counts.intersection(user.reads) and not self.learned.intersection(user.reads):
                reason = Cause.COUNT(user=user.name)
                for node in (user, *self._guard_back(user.reads, seen, reason, floats_only=True)):
                    self._held.setdefault(node.position, reason)

    def _guard_class_offsets(self) -> None:
        """Boxes are moved far apart by their class, so that one NMS serves all. Samples may lack the far classes."""
        model = self._model

        def is_late(name: str) -> bool:
            return model.is_float(name) and name in model.writer and model.writer[name].kind is not Kind.HEAVY

        for user in (node for node in model.nodes if is_standard(node.proto, "NonMaxSuppression")):
            before = set(filter(is_late, reachable(user.reads[:1], self._sources, is_late)))
            casts = (name for name in before if model.writer[name].op_type in ("Cast", "CastLike"))
            classes = (name for name in casts if model.dtypes.get(model.writer[name].reads[0]) in _INDEX_TYPES)
            for name in reachable(classes, self._users, before.__contains__):
                self._held.setdefault(model.writer[name].position, Cause.CLASS_OFFSET(user=user.name))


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
