"""Honest FP16 on the CPU, with one ONNX Runtime session for every assignment.

ONNX Runtime computes an FP16 graph in FP32 without rounding between nodes, which hides overflow. Here the graph
stays FP32, and each operand passes a gate that rounds it to FP16 if its writer or its reader is FP16. The state of
all gates is an input. What happens inside a node, such as FP16 accumulation, and fusion are not emulated.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mpsearch.backends.cpu import CpuSession, fed_weights
from mpsearch.model.graph import Model, Node
from mpsearch.model.operands import takes_any_type
from mpsearch.model.protos import Namer, bodies, is_standard
from mpsearch.model.rounding import rounded
from mpsearch.model.schemas import opsets
from mpsearch.records.assignment import Array, Assignment
from mpsearch.records.signature import Outputs, Sample

_NOBODY = -1


class Emulator:
    """`stressed` tensors overflow early when `run` is given headroom. `exposed` tensors are returned too."""

    def __init__(
        self,
        model: Model,
        custom_ops: Sequence[Path] = (),
        stressed: Collection[str] = (),
        exposed: Sequence[str] = (),
    ) -> None:
        self.model, self._stressed = model, stressed
        self._name = Namer([*model.dtypes, *model.by_name])
        self._flags, self._modes, self._headroom = (self._name(f"emulator.{n}") for n in ("flags", "modes", "headroom"))
        self._gates: dict[str, tuple[int, int]] = {}
        """The flag of each gate, with the writer and the reader that set it."""
        self._small_readers: list[int] = []
        self._tables: dict[str, str] = {}
        self._initializers: list[TensorProto] = []
        self._large_reads: dict[str, tuple[str, int]] = {}
        """An input per read of a large weight, with the weight and the reader."""
        self._rounded: dict[tuple[str, bool], Array] = {}
        proto, self._weights = fed_weights(model, exposed)
        self._add_gates(proto)
        self._session = CpuSession(model, proto, custom_ops)
        self._gate_parties = np.array([*self._gates.values(), (_NOBODY, _NOBODY)])

    def run(self, assignment: Assignment, sample: Sample, headroom: float = 1.0) -> Outputs:
        """Raises CandidateError if the run fails, as when a rounded index is out of bounds."""
        fp16 = np.append(assignment.fp16, False)
        feeds = {
            **self._weights,
            **sample,
            self._flags: fp16[self._gate_parties].any(axis=1),
            self._modes: fp16[[*self._small_readers, _NOBODY]] * np.int64(2 if assignment.saturate else 1),
            self._headroom: np.array(headroom, np.float32),
        }
        for name, (weight, reader) in self._large_reads.items():
            feeds[name] = self._rounded_weight(weight, assignment.saturate) if fp16[reader] else self._weights[weight]
        outputs = self._session.run(feeds)
        for name in outputs.keys() & self.model.half_writer.keys():
            if fp16[self.model.half_writer[name]]:
                scale = headroom if name in self._stressed else 1.0
                with np.errstate(over="ignore"):
                    outputs[name] = np.asarray(rounded(outputs[name] * scale) / scale)
        return outputs

    def _rounded_weight(self, name: str, saturate: bool) -> Array:
        key = name, saturate and name in self.model.out_of_range
        if key not in self._rounded:
            self._rounded[key] = rounded(self._weights[name], key[1])
        return self._rounded[key]

    def _add_gates(self, proto: onnx.ModelProto) -> None:
        graph = proto.graph
        nodes = self._gated(graph)
        flags = [*self._gates, self._name("emulator.spare")]
        if "" not in opsets(proto):
            proto.opset_import.append(helper.make_opsetid("", 17))
        count = {"num_outputs": len(flags)} if opsets(proto)[""] >= 18 else {}
        _replace_nodes(graph, [helper.make_node("Split", [self._flags], flags, **count), *nodes])  # type: ignore[arg-type]
        graph.initializer.extend(self._initializers)
        graph.input.extend(
            [
                helper.make_tensor_value_info(self._flags, TensorProto.BOOL, [len(flags)]),
                helper.make_tensor_value_info(self._modes, TensorProto.INT64, [len(self._small_readers) + 1]),
                helper.make_tensor_value_info(self._headroom, TensorProto.FLOAT, []),
                *(
                    helper.make_tensor_value_info(name, TensorProto.FLOAT, self._weights[weight].shape)
                    for name, (weight, _) in self._large_reads.items()
                ),
            ]
        )

    def _gated(self, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        nodes: list[onnx.NodeProto] = []
        for proto in graph.node:
            node = self.model.by_name[proto.name]
            proto.input[:] = [self._read(node, slot, nodes) for slot in range(len(proto.input))]
            slot = len(proto.input)
            for body in bodies(proto):
                inner = self._gated(body)
                for info in body.output:
                    info.name = self._read(node, slot, inner)
                    slot += 1
                _replace_nodes(body, inner)
            nodes.append(proto)
        return nodes

    def _read(self, node: Node, slot: int, nodes: list[onnx.NodeProto]) -> str:
        """Appends the gate of one operand to `nodes`, and returns the name to read in its place."""
        name = node.reads[slot]
        reader = node.position if slot in node.half_reads else _NOBODY
        writer = self.model.half_writer.get(name, _NOBODY)
        if reader == writer == _NOBODY or (takes_any_type(node.proto) and not is_standard(node.proto, "Cast")):
            return name
        result = self._name(f"{name}.{node.position}.{slot}")
        if name in self._weights:
            self._large_reads[result] = name, reader
            if slot < len(node.proto.input):
                return result
            # A body cannot return an outer value as it is.
            name, result = result, self._name(result)
            nodes.append(helper.make_node("Identity", [name], [result]))
        elif name in self.model.constants:
            nodes += self._pick_constant(name, reader, result)
        else:
            flag = self._name(f"{result}.flag")
            self._gates[flag] = writer, reader
            nodes.append(self._gate(name, flag, result))
        return result

    def _pick_constant(self, name: str, reader: int, result: str) -> list[onnx.NodeProto]:
        """A small constant is one of three rows of a table: exact, rounded, or saturated."""
        if name not in self._tables:
            values = self.model.constants[name]
            rows = np.stack([values, rounded(values), rounded(values, name in self.model.out_of_range)])
            self._tables[name] = self._name(f"{name}.table")
            self._initializers.append(numpy_helper.from_array(rows, self._tables[name]))
        index, mode = self._name(f"{result}.index"), self._name(f"{result}.mode")
        self._initializers.append(numpy_helper.from_array(np.array(len(self._small_readers), np.int64), index))
        self._small_readers.append(reader)
        return [
            helper.make_node("Gather", [self._modes, index], [mode]),
            helper.make_node("Gather", [self._tables[name], mode], [result]),
        ]

    def _gate(self, name: str, flag: str, result: str) -> onnx.NodeProto:
        """An If, because on large tensors it is six times as fast as a Where."""

        def branch(label: str, steps: Sequence[tuple[str, int | None]]) -> onnx.GraphProto:
            graph, current = onnx.GraphProto(name=label), name
            for op_type, to in steps:
                reads = [current, self._headroom] if op_type in ("Mul", "Div") else [current]
                current = self._name(f"{result}.{label}{len(graph.node)}")
                step = graph.node.add(op_type=op_type, input=reads, output=[current])
                if to:
                    step.attribute.add(name="to", i=to, type=onnx.AttributeProto.INT)
            graph.output.add(name=current).type.tensor_type.elem_type = TensorProto.FLOAT
            return graph

        steps: list[tuple[str, int | None]] = [("Cast", TensorProto.FLOAT16), ("Cast", TensorProto.FLOAT)]
        if name in self._stressed:
            steps = [("Mul", None), *steps, ("Div", None)]
        return helper.make_node(
            "If", [flag], [result], then_branch=branch("half", steps), else_branch=branch("full", [("Identity", None)])
        )


def _replace_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    del graph.node[:]
    graph.node.extend(nodes)
