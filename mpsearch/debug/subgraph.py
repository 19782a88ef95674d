"""Cuts a few nodes out of a model, as a model of their own that is fed the reference's values.

graphsurgeon makes the cut. The nodes are then copied from the original, because its export loses empty attributes and
the types of sequences. onnx-ir's `extract` would need a copy of the whole model in its own form, weights included.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from mpsearch.data.shapes import MOST_SHAPE_VALUES
from mpsearch.model.graph import Model, Node
from mpsearch.model.load import assemble
from mpsearch.model.placement import still_fitting
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import Array, quantized_among
from mpsearch.records.signature import Outputs, Sample


@dataclass(frozen=True)
class Case:
    model: Model
    inputs: Sample
    expected: Outputs

    def assignment(self, whole: Model, assignment: Assignment) -> Assignment:
        """The part of the whole model's assignment that falls in this case."""
        codes = (
            assignment.codes[whole.by_name[n.name].position] if n.name in whole.by_name else 0 for n in self.model.nodes
        )
        wide = {whole.nodes[position].name for position in np.flatnonzero(assignment.wide)}
        own = Assignment(bytes(codes), assignment.saturate).only(self.model.flexible)
        for precision in quantized_among(own.precisions):
            own = own.only(~own.where(precision) | self.model.supporting(precision))
        return own.with_wide(self.model.mask(node.position for node in self.model.nodes if node.name in wide))


class Cutter:
    """Works on nodes outside bodies; an If, Loop or Scan goes with all that is in it."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.members: dict[int, list[Node]] = {}
        """For each outer node, itself and the nodes of its bodies."""
        self.outer: dict[int, int] = {}
        for node in model.nodes:
            self.outer[node.position] = node.position if node.owner is None else self.outer[node.owner]
            self.members.setdefault(self.outer[node.position], []).append(node)

    def reads(self, position: int) -> list[str]:
        """What an outer node needs from outside itself."""
        own = {name for node in self.members[position] for name in node.writes}
        return [
            *dict.fromkeys(name for node in self.members[position] for name in node.reads if name and name not in own)
        ]

    def ancestors(self, tensors: Iterable[str], among: Collection[int] | None = None) -> list[int]:
        """The outer nodes that `tensors` come from, nearest first."""
        found: dict[int, None] = {}
        names = list(tensors)
        for name in names:
            writer = self.model.writer.get(name)
            if writer and writer.position not in found and (among is None or writer.position in among):
                found[writer.position] = None
                names += self.reads(writer.position)
        return list(found)

    def cut(self, positions: Iterable[int], outputs: Sequence[str], tensors: Mapping[str, Array]) -> Case:
        """Shapes are fixed to those in `tensors`. Values that are no tensors bring their writers along."""
        model, chosen, wires = self.model, set(positions), cache(gs.Variable)
        cut = gs.Graph(outputs=[*map(wires, outputs)])
        for position in self.members:
            node = model.nodes[position]
            if written := [name for name in node.proto.output if name and (position in chosen or name not in tensors)]:
                ends = [*map(wires, self.reads(position))], [*map(wires, written)]
                cut.nodes.append(gs.Node(node.op_type, node.name, None, *ends))
        nodes = [model.by_name[node.name].proto for node in cut.cleanup().nodes]
        own = {name for node in nodes for name in node.output}
        needed = dict.fromkeys(wire.name for node in cut.nodes for wire in node.inputs if wire.name not in own)
        initializers = [tensor for tensor in model.proto.graph.initializer if tensor.name in needed]
        inputs = {name: tensors[name] for name in needed if name not in model.constants}
        for name, values in list(inputs.items()):
            # Engines want shapes as constants.
            if values.dtype.kind == "i" and values.ndim <= 1 and values.size <= MOST_SHAPE_VALUES:
                initializers.append(numpy_helper.from_array(inputs.pop(name), name))

        def declare(name: str) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, model.dtypes[name], tensors[name].shape)

        graph = helper.make_graph(nodes, "fault", [*map(declare, inputs)], [*map(declare, outputs)], initializers)
        proto = helper.make_model(graph, opset_imports=model.proto.opset_import, ir_version=model.proto.ir_version)
        part = assemble(proto, model.constants, model.files)
        part = replace(part, scales=tuple(still_fitting(part, model.scales)), clamp_to=model.clamp_to)
        return Case(part, inputs, {name: tensors[name] for name in outputs})
