"""Finds the channels of a projection that are the keys of attention, and nothing else.

A constant that is taken off such a channel moves all scores of a query alike, which Softmax ignores. That fails if a
key is rotated, scaled by its position, joined to a cache or read by another node, or if the scores are capped.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from mpsearch.backends.onnxruntime.cpu import PartSession
from mpsearch.model.endings import Ending
from mpsearch.model.graph import Model, Node
from mpsearch.model.protos import is_standard, opsets
from mpsearch.records.formats import Array
from mpsearch.records.signature import Outputs, Shape
from mpsearch.rewrite.centring import bias_slot
from mpsearch.similarity.parts import ENDLESS

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_PASSES = ("Cast", "CastLike", "Dropout", "Identity")
_ARRANGES = (*_RESHAPES, *_PASSES, "Expand", "Gather", "Slice", "Split", "Tile", "Transpose")
_SCORES = ("Attention", "Einsum", "MatMul")


@dataclass(frozen=True)
class Keys:
    channels: Array
    """Marks the channels that are keys. It broadcasts to the projection's result."""
    nodes: frozenset[Node]
    """The nodes whose values a shift of those channels changes."""


def projections(model: Model) -> list[Node]:
    """Returns the nodes with weights whose results reach a product of two activations, at most arranged and scaled."""
    found: dict[Node, None] = {}
    for node in model.nodes:
        if node.owner is None and is_standard(node.proto, *_SCORES) and model.runs(node):
            for name in node.reads[:2] if model.derived_from_constants.isdisjoint(node.reads[:2]) else ():
                found |= dict.fromkeys(_projections_of(model, name))
    return list(found)


def _projections_of(model: Model, name: str) -> Iterator[Node]:
    if (node := model.writer.get(name)) is None or model.dtypes.get(name) != TensorProto.FLOAT:
        return
    weights = [item in model.derived_from_constants for item in node.reads[:2]]
    if is_standard(node.proto, "Add", "Conv", "Gemm", "MatMul") and sum(weights) == 1:
        yield from [node] * bool(node.attribute("beta", 1))
    elif is_standard(node.proto, *_ARRANGES, "Div", "Mul"):
        for operand in node.reads[: 1 + (node.op_type == "Mul")]:
            yield from _projections_of(model, operand)


def channel_shapes(model: Model, node: Node, result: Shape) -> list[Shape]:
    """Returns the shapes that a projection's channels may have. An Add's bias can have one for each head."""
    axis = 1 if node.op_type == "Conv" else -2 if node.reads[0] in model.constants and node.op_type != "Add" else -1
    plain = (result[axis], *[1] * (len(result[axis:]) - 1))
    bias = model.constants.get(node.reads[bias_slot(model, node) or 0]) if node.op_type == "Add" else None
    return list(dict.fromkeys([plain] if bias is None or bias.size == 1 else [bias.shape, plain]))


class KeyReader:
    """Follows keys and scores through the graph. `tensors` are those of one FP32 run, and give the shapes."""

    def __init__(self, model: Model, tensors: Outputs) -> None:
        self._model, self._tensors = model, model.constants | tensors

    def keys_of(self, projection: Node, shape: Shape) -> Keys:
        """Sends the numbers of the channels through the nodes that arrange them, and sees where each arrives."""
        start, numbers = projection.writes[0], np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
        nodes, uses = self._arrangement(start)
        ending = Ending((start,), tuple(sorted(nodes, key=lambda node: node.position)), tuple(uses))
        given = {name: self._tensors[name] for name in ending.reads}
        session = PartSession(self._model, ending.nodes, ending.reads, ending.outputs) if nodes else None
        feeds = (given | {start: np.zeros_like(given[start]) + values} for values in (numbers, np.float32(1)))
        numbered, scales = (feed | (session.run(feed) if session else {}) for feed in feeds)
        is_key, is_other, changed = np.zeros(numbers.size + 1, bool), np.zeros(numbers.size + 1, bool), {projection}
        for name, readers in uses.items():
            arrived = np.rint(numbered[name] / np.where(scales[name], scales[name], 1)).astype(int)
            for reader in readers:
                is_alike = (axis for axis in (-1, -2, -3, -4) if _is_constant_along(axis, numbered[name], scales[name]))
                scoring = next(filter(None, (self._scoring(reader, name, axis) for axis in is_alike)), None)
                (is_key if scoring else is_other)[arrived] = True
                changed |= scoring or set()
        return Keys((is_key & ~is_other)[1:].reshape(shape), frozenset(changed | nodes))

    def _arrangement(self, start: str) -> tuple[set[Node], dict[str, list[Node | None]]]:
        """Returns the nodes that arrange or scale a tensor, and the other readers of each of their results."""
        nodes, uses, names = set[Node](), dict[str, list[Node | None]](), [start]
        for name in names:
            for reader in self._readers(name):
                if reader and self._arranges(reader, name):
                    nodes.add(reader)
                    names += filter(self._model.is_float, reader.writes)
                else:
                    uses.setdefault(name, []).append(reader)
        return nodes, uses

    def _readers(self, name: str) -> list[Node | None]:
        """None stands for the caller, or for a node in a body. A node that reads only the shape is left out."""
        model = self._model
        readers = (node for node in model.readers.get(name, ()) if not is_standard(node.proto, "Shape", "Size"))
        found = [node if node.owner is None and model.runs(node) else None for node in readers]
        return found + [None] * (name in model.outputs)

    def _arranges(self, node: Node, name: str) -> bool:
        if is_standard(node.proto, "Div", "Mul"):
            factor = self._factor(node, name)
            return factor is not None and (self._tensors[factor].size == 1 or factor in self._model.constants)
        is_fixed = node.op_type != "Gather" or node.reads[1] in self._model.derived_from_constants
        keeps_type = self._model.dtypes.get(node.writes[0]) == TensorProto.FLOAT
        return is_standard(node.proto, *_ARRANGES) and node.reads[0] == name and is_fixed and keeps_type

    def _factor(self, node: Node, name: str) -> str | None:
        """Returns what a Mul or a Div scales this tensor by, unless it divides by the tensor."""
        first, second = node.reads
        return None if first == second else second if first == name else first if node.op_type == "Mul" else None

    def _scoring(self, node: Node | None, name: str, axis: int) -> set[Node] | None:
        """Returns the nodes from a product up to its Softmax, if that runs along this axis of the product's operand."""
        if node is None or not is_standard(node.proto, *_SCORES) or node.reads.count(name) > 1:
            return None
        slot = node.reads.index(name)
        if node.op_type == "Attention":
            has_cache = any(node.reads[4:]) or any(node.writes[1:])
            return {node} if (slot, axis) == (1, -2) and not has_cache and not node.attribute("softcap") else None
        equation = node.attribute("equation", b"...qd,...dk->...qk").decode().replace(" ", "")
        operands, _, result = equation.partition("->")
        terms = operands.split(",")
        letter = terms.pop(slot)[axis:][:1]
        if letter == "." or letter in "".join(terms) or letter not in result.rpartition(".")[2]:
            return None
        following = self._up_to_softmax(node.writes[0], result.rindex(letter) - len(result))
        return following and {node, *following}

    def _up_to_softmax(self, name: str, axis: int) -> set[Node] | None:
        """Returns the nodes that scores pass, if every path ends in a Softmax along this axis, counted from the end."""
        found, rank, readers = set[Node](), self._tensors[name].ndim, self._readers(name)
        if self._tensors[name].shape[axis] < 2:
            return None
        peaks = [node for node in readers if node and self._is_row_peak(node, name, axis)]
        for node in readers:
            if node is None or not is_standard(node.proto, node.op_type):
                return None
            if node.op_type in ("LogSoftmax", "Softmax"):
                # Before opset 13, it runs over all axes from its own on.
                is_old = opsets(self._model.proto)[""] < 13
                if node.attribute("axis", 1 if is_old else -1) % rank - rank != axis or (is_old and axis != -1):
                    return None
            elif not any(node is peak or peak.writes[0] in node.reads for peak in peaks):
                after = self._axis_after(node, name, axis)
                if not (following := after and self._up_to_softmax(node.writes[0], after)):
                    return None
                found |= following
            found.add(node)
        return found

    def _is_row_peak(self, node: Node, name: str, axis: int) -> bool:
        """Tells whether this is the maximum that a spelled-out Softmax takes off each row."""
        shape = list(self._tensors[name].shape)
        shape[axis] = 1
        if not is_standard(node.proto, "ReduceMax") or self._tensors[peak := node.writes[0]].shape != tuple(shape):
            return False
        return all(item and item.op_type == "Sub" and item.reads == (name, peak) for item in self._readers(peak))

    def _axis_after(self, node: Node, name: str, axis: int) -> int | None:
        """Returns the axis of the keys in a node's result, if what is added to a whole row is still that."""
        before, after = self._tensors[name].shape, self._tensors[node.writes[0]].shape
        others = [self._tensors[item] for item in node.reads if item != name and self._model.is_float(item)]
        match node.op_type:
            case "Transpose":
                order = list(node.attribute("perm", range(len(before))[::-1]))
                return order.index(axis % len(before)) - len(before)
            case "Mul" | "Div":
                passes = bool(self._factor(node, name)) and (others[0].ndim < -axis or others[0].shape[axis] == 1)
            case "Max" | "Where":
                # A mask of -1e4 would weigh differently beside the shifted scores.
                passes = all((item <= -ENDLESS).all() for item in others)
            case op_type if op_type in _RESHAPES:
                passes = before[axis:] == after[axis:]
            case op_type:
                passes = op_type in ("Add", "Sub", "Sum") or (op_type in _PASSES and node.reads[0] == name)
        return axis if passes and self._model.is_float(node.writes[0]) else None


def _is_constant_along(axis: int, *arrays: Array) -> bool:
    return all(array.ndim >= -axis and (array == array.take([0], axis)).all() for array in arrays)
