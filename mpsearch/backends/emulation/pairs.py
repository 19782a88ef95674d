"""Adds a gate for each Q/DQ pair to the emulator's graph. The product behind it is exact, as an integer one is."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from mpsearch.model.builder import GraphBuilder
from mpsearch.model.graph import Model
from mpsearch.model.protos import Namer, opsets, replace_nodes
from mpsearch.records.formats import FORMATS, FP32, INT8, Array, Mask, Precision
from mpsearch.rewrite.pairs import Pair, slots_of

_RUNTIME_DOMAIN = "com.microsoft"
"""Its QuantizeLinear is there at every opset."""


def possible_pairs(model: Model, precisions: Sequence[Precision], nodes: Mask) -> list[Pair]:
    return [
        Pair(model, model.nodes[position], slot, precision, FP32)
        for precision in precisions
        for position in np.flatnonzero(model.supporting(precision) & nodes).tolist()
        for slot in slots_of(model, position, precision)
    ]


class PairGates:
    def __init__(self, proto: onnx.ModelProto, pairs: Sequence[Pair], name: Namer) -> None:
        """`proto` already has its other operand gates, and reads each weight of `pairs` from an input of its own."""
        self._graph, self._name, self._opset = proto.graph, name, opsets(proto)[""]
        self._constants: dict[str, TensorProto] = {}
        self._flags, self._scales = name("emulator.pairs"), name("emulator.scales")
        self._numbers: dict[tuple[int, int, Precision], int] = {}
        self.weight_inputs: dict[tuple[int, int], str] = {}
        """The input that takes each weight, by the position of its reader and by slot."""
        if not pairs:
            return
        by_reader: dict[str, list[Pair]] = {}
        for pair in pairs:
            by_reader.setdefault(pair.node.name, []).append(pair)
        nodes: list[onnx.NodeProto] = []
        for reader in self._graph.node:
            for pair in by_reader.get(reader.name, ()):
                if pair.is_weight:
                    self.weight_inputs[pair.node.position, pair.slot] = reader.input[pair.slot]
                else:
                    nodes += self._gate(pair, reader.input[pair.slot])
                    reader.input[pair.slot] = nodes[-1].output[0]
            nodes.append(reader)
        replace_nodes(self._graph, nodes)
        self._graph.initializer.extend(self._constants.values())
        for key, kind in ((self._flags, TensorProto.BOOL), (self._scales, TensorProto.FLOAT)):
            self._graph.input.append(helper.make_tensor_value_info(key, kind, [len(self._numbers)]))
        if _RUNTIME_DOMAIN not in opsets(proto):
            proto.opset_import.append(helper.make_opsetid(_RUNTIME_DOMAIN, 1))

    def switches(self, pairs: Sequence[Pair], headroom: float) -> dict[str, Array]:
        """With headroom, each tensor clips as it would on a loud sample."""
        flags, scales = np.zeros(len(self._numbers), bool), np.ones(len(self._numbers), np.float32)
        for pair in pairs:
            if pair.recorded and not pair.is_weight:
                number = self._numbers[pair.node.position, pair.slot, pair.precision]
                flags[number], scales[number] = True, pair.scale / min(pair.recorded.spread, headroom)
        return {self._flags: flags, self._scales: scales} if self._numbers or self.weight_inputs else {}

    def _gate(self, pair: Pair, source: str) -> Sequence[onnx.NodeProto]:
        graph, index = GraphBuilder(self._name, self._constants), np.array(len(self._numbers), np.int64)
        self._numbers[pair.node.position, pair.slot, pair.precision] = len(self._numbers)
        paired = graph.branch("paired", lambda inner: self._paired(inner, pair, source, index))
        plain = graph.branch("plain", lambda inner: inner.op("Identity", source))
        graph.op("If", graph.op("Gather", self._flags, index), then_branch=paired, else_branch=plain)
        return list(graph.proto.node)

    def _paired(self, graph: GraphBuilder, pair: Pair, source: str, index: Array) -> str:
        def clip(name: str, least: float, most: float) -> str:
            return op("Clip", name, least, most) if self._opset >= 11 else op("Clip", name, min=least, max=most)

        scale = (op := graph.op)("Gather", self._scales, index)
        source = op("Mul", source, np.asarray(pair.factors, np.float32)) if pair.smoothing else source
        if pair.precision is INT8:
            codes = op("QuantizeLinear", source, scale, zero := np.zeros((), np.int8), domain=_RUNTIME_DOMAIN)
            return op("DequantizeLinear", codes, scale, zero, domain=_RUNTIME_DOMAIN)
        # Adding a much larger number pushes out the bits that FP8 lacks, at any opset and faster than a Cast.
        largest, limits = FORMATS[pair.precision].largest, FORMATS[pair.precision].limits
        values = clip(op("Div", source, scale), -largest, largest)
        size = clip(op("Abs", values), 1.5 * float(limits.smallest_normal), largest)
        large = op("Mul", size, 2.0 ** (FORMATS[FP32].limits.nmant - limits.nmant))
        return op("Mul", op("Sub", op("Add", values, large), large), scale)
