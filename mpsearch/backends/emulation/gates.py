"""Builds the emulator's graph: the FP32 model, with a gate before each operand that can round it.

The state of all gates is an input, so one ONNX Runtime session serves every assignment.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from mpsearch.model.builder import GraphBuilder
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import Kind
from mpsearch.model.protos import Namer, bodies, is_standard, opsets, replace_nodes
from mpsearch.records.formats import FORMATS, PRECISIONS, SPLITTER, Array, Mask, Precision, round_to_tf32
from mpsearch.rewrite.lowering import Lowering, Plan

FLAGS, ROWS, HEADROOM, TF32 = "flags", "rows", "headroom", "tf32"
_FACTORS = {"LSTM": (0, 1, 2), "GRU": (0, 1, 2), "RNN": (0, 1, 2), "Attention": (0, 1, 2)}
"""The operands that a heavy node multiplies, where those are not the first two."""


class GatedModel:
    """Rounds the operands of the `gated` nodes to any of `precisions`.

    A tensor that is `stressed` in a format is first multiplied by the headroom.
    """

    def __init__(
        self,
        model: Model,
        lowering: Lowering,
        proto: onnx.ModelProto,
        precisions: Sequence[Precision],
        stressed: Mapping[Precision, Collection[str]],
        gated: Mask,
        name: Namer,
    ) -> None:
        """Adds the gates to `proto`, a copy of the model's whose large weights are inputs."""
        self._model, self._lowering, self._precisions, self._stressed = model, lowering, precisions, stressed
        self._name = name
        # The last entries answer for `FIXED_FP16` and `FIXED`.
        self._has_gates = np.append(gated, [True, False])
        self._inputs = {key: self._name(f"emulator.{key}") for key in (FLAGS, ROWS, HEADROOM, TF32)}
        self._fed = {info.name for info in proto.graph.input}
        # A value is rounded by its writer and then by its reader. These stages hold every such pair in that order.
        self._stages = [*precisions[:0:-1], *precisions]
        self._flags: list[str] = []
        self._activation_reads: list[int] = []
        self._constant_reads: list[int] = []
        self._tables: dict[str, str] = {}
        self._graph = GraphBuilder(name, constants := dict[str, TensorProto]())
        self.weight_reads: dict[str, tuple[str, int]] = {}
        """Each read of a large weight is an input. This gives its weight and the number of the read."""
        self.is_factor = np.zeros(len(lowering.readers), bool)
        """Marks the reads that TF32 rounds."""
        self._add_to(proto)
        proto.graph.initializer.extend(constants.values())

    def switches(self, plan: Plan, saturate: bool, headroom: float, tf32: bool) -> dict[str, Array]:
        """Returns the inputs that set the gates. Each ends with a spare element, so that none is empty."""
        reads, codes = self._activation_reads, np.array([PRECISIONS.index(stage) for stage in self._stages])
        written, read = plan.stored[self._lowering.read_tensors[reads], None], plan.read[reads, None]
        side = np.arange(len(codes)) - len(codes) // 2
        flags = ((written == codes) & (side <= 0)) | ((read == codes) & (read != written) & (side >= 0))
        rows = np.zeros(len(PRECISIONS), np.int64)
        rows[codes[side >= 0]] = 2 * side[side >= 0] + 1 + saturate
        read = plan.read[self._constant_reads]
        rows = np.where(tf32 & self.is_factor[self._constant_reads] & (read == 0), len(codes) + 2, rows[read])
        return {
            self._inputs[FLAGS]: np.append(flags, False),
            self._inputs[ROWS]: np.append(rows, 0),
            self._inputs[TF32]: np.array(SPLITTER if tf32 else 1, np.float32),
            self._inputs[HEADROOM]: np.array(headroom, np.float32),
        }

    def _add_to(self, proto: onnx.ModelProto) -> None:
        graph, declare = proto.graph, helper.make_tensor_value_info
        nodes = self._gated(graph)
        flags = [*self._flags, self._name("emulator.spare")]
        if "" not in opsets(proto):
            proto.opset_import.append(helper.make_opsetid("", 17))
        count: dict[str, Any] = {"num_outputs": len(flags)} if opsets(proto)[""] >= 18 else {}
        replace_nodes(graph, [helper.make_node("Split", [self._inputs[FLAGS]], flags, **count), *nodes])
        graph.input.append(declare(self._inputs[FLAGS], TensorProto.BOOL, [len(flags)]))
        graph.input.append(declare(self._inputs[ROWS], TensorProto.INT64, [len(self._constant_reads) + 1]))
        graph.input.extend(declare(self._inputs[key], TensorProto.FLOAT, []) for key in (HEADROOM, TF32))
        for name, (weight, _) in self.weight_reads.items():
            graph.input.append(declare(name, TensorProto.FLOAT, self._model.constants[weight].shape))

    def _gated(self, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        nodes: list[onnx.NodeProto] = []
        for proto in graph.node:
            node, slots = self._model.by_name[proto.name], itertools.count(len(proto.input))
            proto.input[:] = [self._read(node, slot, nodes) for slot in range(len(proto.input))]
            for body in bodies(proto):
                inner = self._gated(body)
                for info in body.output:
                    info.name = self._read(node, next(slots), inner)
                replace_nodes(body, inner)
            nodes.append(proto)
        return nodes

    def _read(self, node: Node, slot: int, nodes: list[onnx.NodeProto]) -> str:
        """Appends the gate of one operand to `nodes`, and returns the name to read in its place."""
        name, lowering = node.reads[slot], self._lowering
        read = lowering.read_index.get((node.position, slot))
        if read is None or is_standard(node.proto, "Shape", "Size"):
            return name
        if not (
            self._has_gates[lowering.readers[read]] or self._has_gates[lowering.writers[lowering.tensor_index[name]]]
        ):
            return name
        result = self._name(f"{name}.{node.position}.{slot}")
        self.is_factor[read] = factor = node.kind is Kind.HEAVY and slot in _FACTORS.get(node.op_type, (0, 1))
        if name not in self._model.constants:
            self._activation_reads.append(read)
            outputs = [*(self._name(result) for _ in self._stages[1:]), result]
            for precision, source, output in zip(self._stages, [name, *outputs], outputs, strict=False):
                stressed = name in self._stressed.get(precision, ())
                nodes.append(self._gate(source, output, precision, stressed, factor and output == result))
        elif name in self._fed:
            self.weight_reads[result] = name, read
            if slot >= len(node.proto.input):
                # A body cannot return an outer value as it is.
                name, result = result, self._name(result)
                nodes.append(helper.make_node("Identity", [name], [result]))
        else:
            nodes += self._pick_constant(name, read, result)
        return result

    def _pick_constant(self, name: str, read: int, result: str) -> list[onnx.NodeProto]:
        """A small constant is a row of a table: exact, rounded and saturated for each format, and in TF32."""
        if name not in self._tables:
            rows = [values := self._model.constants[name]]
            for precision in self._precisions:
                rows += [self._model.constant_in(name, precision, item).astype(np.float32) for item in (False, True)]
            self._tables[name] = self._graph.constant(np.stack([*rows, round_to_tf32(values)]))
        graph = self._graph.inner()
        row = graph.op("Gather", self._inputs[ROWS], np.array(len(self._constant_reads), np.int64))
        self._constant_reads.append(read)
        return [*graph.proto.node, helper.make_node("Gather", [self._tables[name], row], [result])]

    def _gate(self, name: str, result: str, precision: Precision, stressed: bool, factor: bool) -> onnx.NodeProto:
        """The gate is an If, because on large tensors that is six times as fast as a Where."""

        def narrow(graph: GraphBuilder) -> str:
            values = graph.op("Mul", name, self._inputs[HEADROOM]) if stressed else name
            values = graph.op("Cast", graph.op("Cast", values, to=FORMATS[precision].onnx_type), to=TensorProto.FLOAT)
            return graph.op("Div", values, self._inputs[HEADROOM]) if stressed else values

        def full(graph: GraphBuilder) -> str:
            if not factor:
                return graph.op("Identity", name)
            return graph.op("Sub", scaled := graph.op("Mul", name, self._inputs[TF32]), graph.op("Sub", scaled, name))

        self._flags.append(flag := self._name(f"{result}.flag"))
        branches = self._graph.branch("narrow", narrow), self._graph.branch("full", full)
        return helper.make_node("If", [flag], [result], then_branch=branches[0], else_branch=branches[1])
