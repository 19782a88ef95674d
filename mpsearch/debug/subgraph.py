"""Cuts a few nodes out of a model, as a model of their own that is fed the reference's values."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper, numpy_helper

from mpsearch.model.graph import Model, Node
from mpsearch.model.load import assemble
from mpsearch.records.assignment import Array, Assignment
from mpsearch.records.signature import Outputs, Sample

_MOST_SHAPE_VALUES = 8


@dataclass(frozen=True)
class Case:
    model: Model
    inputs: Sample
    expected: Outputs

    def assignment(self, whole: Model, assignment: Assignment) -> Assignment:
        """The part of the whole model's assignment that falls in this case."""
        fp16 = assignment.fp16
        mine = (
            n.position for n in self.model.nodes if n.name in whole.by_name and fp16[whole.by_name[n.name].position]
        )
        return Assignment.of(self.model.mask(mine) & self.model.flexible, assignment.saturate)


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
        model, chosen = self.model, set(positions)
        while (
            extra := {
                model.writer[name].position
                for position in chosen
                for name in self.reads(position)
                if name not in tensors and name in model.writer
            }
            - chosen
        ):
            chosen |= extra
        nodes = [model.nodes[position].proto for position in sorted(chosen)]
        written = {name for node in nodes for name in node.output}
        needed = dict.fromkeys(
            name for position in sorted(chosen) for name in self.reads(position) if name not in written
        )
        initializers = [tensor for tensor in model.proto.graph.initializer if tensor.name in needed]
        inputs = {name: tensors[name] for name in needed if name not in model.constants}
        for name, values in list(inputs.items()):
            # Engines want shapes as constants.
            if values.dtype.kind == "i" and values.ndim <= 1 and values.size <= _MOST_SHAPE_VALUES:
                initializers.append(numpy_helper.from_array(inputs.pop(name), name))

        def declare(name: str) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, model.dtypes[name], tensors[name].shape)

        graph = helper.make_graph(nodes, "fault", [*map(declare, inputs)], [*map(declare, outputs)], initializers)
        proto = helper.make_model(graph, opset_imports=model.proto.opset_import, ir_version=model.proto.ir_version)
        return Case(assemble(proto, model.constants, model.files), inputs, {name: tensors[name] for name in outputs})
