"""Applies an assignment: the model becomes strongly typed, with a Cast only where two precisions meet.

A tensor is stored in the precision of its writer, and cast once, beside the writer, for all readers that want
the other one. The graph's inputs and outputs keep their names and types.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper, numpy_helper

from mpsearch.model import weights
from mpsearch.model.graph import Model, Node
from mpsearch.model.operands import takes_any_type
from mpsearch.model.protos import Namer, bodies, clone, is_standard
from mpsearch.model.rounding import to_half
from mpsearch.records.assignment import Array, Assignment

REASON_KEY = "mpsearch.reason"


def write_mixed(
    model: Model,
    assignment: Assignment,
    path: Path,
    reasons: Mapping[str, str] | None = None,
    marks: Sequence[str] = (),
) -> None:
    """Writes the mixed model. `reasons` annotates nodes by name; `marks` are inner tensors to add as outputs."""
    rewrite = _Rewrite(model, assignment, reasons or {}, marks)
    weights.save(rewrite.run(), rewrite.weight, path)


class _Rewrite:
    def __init__(self, model: Model, assignment: Assignment, reasons: Mapping[str, str], marks: Sequence[str]) -> None:
        self.model, self.saturate, self.reasons = model, assignment.saturate, reasons
        self.fp16 = assignment.fp16 & model.flexible
        self.marks = [name for name in marks if name not in model.outputs]
        self.node_name, value_name = Namer(model.by_name), Namer([*model.dtypes, *model.writer])
        self.half = {name for name, position in model.half_writer.items() if self.fp16[position]}
        exported = {*model.outputs, *self.marks}
        wanted: dict[str, set[bool]] = {name: {False} for name in (*exported, *model.overridable)}
        for node in model.nodes:
            for slot, name in enumerate(node.reads):
                wanted.setdefault(name, set()).add(self._reads_half(node, slot))
        # A weight that only FP16 nodes read is stored in FP16, under its own name.
        self.half |= {name for name in model.constants if wanted.get(name) == {True}}
        self.stored = {name: value_name(f"{name}_fp16") for name in sorted(self.half & exported)}
        self.converted = {
            name: name if name in self.stored else value_name(f"{name}_fp32" if name in self.half else f"{name}_fp16")
            for name in sorted(wanted)
            if (name not in self.half) in wanted[name]
        }
        self.half_weights: dict[str, str] = {}
        """The source of each FP16 initializer."""

    def run(self) -> onnx.ModelProto:
        proto = clone(self.model.proto)
        proto.graph.output.extend(helper.make_tensor_value_info(n, self.model.dtypes[n], None) for n in self.marks)
        self._rewrite_graph(proto.graph)
        return proto

    def weight(self, name: str) -> Array:
        """Rounds a large weight only as it is written, so that one at a time is in memory."""
        return self._half_values(self.half_weights[name]) if name in self.half_weights else self.model.constants[name]

    def _half_values(self, source: str) -> Array:
        return to_half(self.model.constants[source], self.saturate and source in self.model.out_of_range)

    def _reads_half(self, node: Node, slot: int) -> bool:
        if takes_any_type(node.proto):
            return node.reads[slot] in self.half
        return slot in node.half_reads and bool(self.fp16[node.position])

    def _read_name(self, node: Node, slot: int) -> str:
        name = node.reads[slot]
        as_stored = self._reads_half(node, slot) == (name in self.half)
        return self.stored.get(name, name) if as_stored else self.converted[name]

    def _rewrite_graph(self, graph: onnx.GraphProto) -> None:
        self._rewrite_weights(graph)
        nodes = [self._restore(wired) for wired in gs.export_onnx(self._wire(graph), do_type_check=False).graph.node]
        del graph.node[:]
        graph.node.extend(nodes)

    def _wire(self, graph: onnx.GraphProto) -> gs.Graph:
        """One scope's connections, Casts included. Graphsurgeon drops some attributes, so it is given none."""
        variables: dict[str, gs.Variable] = {}
        wiring = gs.Graph(name=graph.name)

        def add(op_type: str, name: str, reads: Sequence[str], writes: Sequence[str], **attributes: int) -> None:
            inputs, outputs = (
                [variables.setdefault(item, gs.Variable(item)) if item else gs.Variable.empty() for item in names]
                for names in (reads, writes)
            )
            wiring.nodes.append(gs.Node(op_type, name, attributes, inputs, outputs))

        def add_casts(names: Sequence[str]) -> None:
            for name in names:
                if name in self.converted:
                    to = TensorProto.FLOAT if name in self.half else TensorProto.FLOAT16
                    label = self.node_name(f"{name}_to_{'fp32' if name in self.half else 'fp16'}")
                    add("Cast", label, [self.stored.get(name, name)], [self.converted[name]], to=to)

        add_casts([info.name for info in graph.input])
        for proto in graph.node:
            node = self.model.by_name[proto.name]
            reads = [self._read_name(node, slot) for slot in range(len(proto.input))]
            add(node.op_type, node.name, reads, [self.stored.get(name, name) for name in proto.output])
            add_casts(proto.output)
        return wiring

    def _restore(self, wired: onnx.NodeProto) -> onnx.NodeProto:
        """The original node, with all that it carried, on its new connections."""
        if wired.name not in self.model.by_name:
            return wired
        node = self.model.by_name[wired.name]
        proto = onnx.NodeProto()
        proto.CopyFrom(node.proto)
        proto.input[:], proto.output[:] = wired.input, wired.output
        self._retype(node, proto)
        slot = len(proto.input)
        for body in bodies(proto):
            self._rewrite_graph(body)
            for info in body.input:
                _declare(info, info.name in self.half)
            for info in body.output:
                info.name = self._read_name(node, slot)
                _declare(info, self._reads_half(node, slot))
                slot += 1
        if reason := self.reasons.get(node.name):
            kept = [entry for entry in proto.metadata_props if entry.key != REASON_KEY]
            del proto.metadata_props[:]
            proto.metadata_props.extend([*kept, onnx.StringStringEntryProto(key=REASON_KEY, value=reason)])
            proto.doc_string = proto.doc_string or f"FP32: {reason}"
        return proto

    def _retype(self, node: Node, proto: onnx.NodeProto) -> None:
        """Mends the two operators whose output type is an attribute."""
        half = self.fp16[node.position]
        if is_standard(proto, "Cast"):
            source = TensorProto.FLOAT16 if node.reads[0] in self.half else self.model.dtypes.get(node.reads[0])
            target = TensorProto.FLOAT16 if half else node.attribute("to")
            if source == target and self.model.is_float(node.reads[0]):
                proto.op_type = "Identity"
                del proto.attribute[:]
            for item in proto.attribute:
                if item.name == "to":
                    item.i = target
        elif half and is_standard(proto, "ConstantOfShape"):
            value = node.attribute("value")
            fill = np.zeros(1) if value is None else numpy_helper.to_array(value)
            del proto.attribute[:]
            proto.attribute.append(helper.make_attribute("value", numpy_helper.from_array(to_half(fill))))

    def _rewrite_weights(self, graph: onnx.GraphProto) -> None:
        for tensor in list(graph.initializer):
            source = tensor.name
            if source in self.converted and source not in self.model.overridable:
                tensor = graph.initializer.add(name=self.converted[source], dims=tensor.dims)
            elif source not in self.half:
                continue
            tensor.data_type = TensorProto.FLOAT16
            self.half_weights[tensor.name] = source
            if self.model.constants[source].size >= weights.LARGE:
                weights.make_stub(tensor, tensor.name)
            else:
                tensor.ClearField("float_data")
                tensor.raw_data = self._half_values(source).tobytes()


def _declare(info: onnx.ValueInfoProto, half: bool) -> None:
    if half and info.type.tensor_type.elem_type:
        info.type.tensor_type.elem_type = TensorProto.FLOAT16
