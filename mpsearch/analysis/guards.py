"""Floats that become indices, shapes or scales.

FP16 holds whole numbers only up to 2048. Samples seldom show the damage, as it begins at sizes and positions
that they may not reach, so these nodes stay FP32 without an experiment.
"""

from onnx import TensorProto

from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import Kind
from mpsearch.model.protos import is_standard

_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64)
_POSITION_SLOTS = {"Resize": (1, 2), "Upsample": (1,), "Range": (0, 1, 2), "OneHot": (0, 1)}


def guarded_nodes(model: Model) -> dict[int, str]:
    """The reason for each guarded node, by position.

    The walk back from each use stops at learned features: whether those survive FP16 is for experiments to say.
    """
    learned = _learned_tensors(model)
    guarded: dict[int, str] = {}
    seen: set[str] = set()
    for user in model.nodes:
        pending = [name for name in _position_reads(model, user) if model.is_float(name)]
        if pending and user.flexible and user.op_type in ("Range", "CastLike"):
            guarded[user.position] = "computes positions, which FP16 holds only up to 2048"
        while pending:
            name = pending.pop()
            if name in seen or name in learned or not (writer := model.writer.get(name)):
                continue
            seen.add(name)
            if writer.flexible:
                guarded[writer.position] = f"computes an index, a shape or a scale for '{user.name}'"
            pending += filter(model.is_float, writer.reads)
    return guarded


def _position_reads(model: Model, node: Node) -> list[str]:
    if is_standard(node.proto, "Cast", "CastLike"):
        return [node.reads[0]] if model.dtypes.get(node.writes[0]) in _INDEX_TYPES else []
    slots = _POSITION_SLOTS.get(node.op_type, ()) if not node.proto.domain else ()
    return [node.reads[slot] for slot in slots if slot < len(node.reads)]


def _learned_tensors(model: Model) -> set[str]:
    learned: set[str] = set()
    for node in model.nodes:
        if node.kind is Kind.HEAVY or learned.intersection(node.reads):
            learned.update(filter(model.is_float, node.writes))
    return learned
