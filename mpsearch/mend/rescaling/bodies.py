"""Measures the tensors inside If, Loop and Scan, which a run cannot return.

Each body reduces its tensors to a vector of figures. An If returns that vector, and a loop carries its maximum.
"""

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from mpsearch.backends.onnxruntime.cpu import CpuSession, fed_weights
from mpsearch.model.builder import GraphBuilder
from mpsearch.model.graph import Model
from mpsearch.model.protos import Namer, bodies, is_standard, opsets
from mpsearch.records.signature import Sample
from mpsearch.similarity.parts import ENDLESS

FILLER = -ENDLESS
"""A value below this may be a mask's filler."""
_FIGURES = 5
"""A flag for having run, and the four of `spans.statistics`."""


class BodySession:
    def __init__(self, model: Model, custom_ops: Sequence[Path]) -> None:
        proto, self._weights = fed_weights(model)
        self._model, self._name, self._opset = model, Namer(model.dtypes), opsets(proto).get("", 0)
        self._constants: dict[str, TensorProto] = {}
        self._result, self._tensors = self._measure(proto.graph, own=False)
        proto.graph.output.add(name=self._result)
        proto.graph.initializer.extend(self._constants.values())
        self._session = CpuSession(model, proto, custom_ops, in_order=True)

    def run(self, sample: Sample) -> dict[str, Sequence[float]]:
        """Returns the figures of each tensor in a body that ran."""
        rows = self._session.run({**self._weights, **sample})[self._result].reshape(-1, _FIGURES).tolist()
        return {name: row[1:] for name, row in zip(self._tensors, rows, strict=True) if name and row[0]}

    def _measure(self, graph: onnx.GraphProto, own: bool = True) -> tuple[str, list[str]]:
        """Adds nodes to `graph`. Returns the vector, and the tensors that it is about. A spare one keeps it filled."""
        builder = GraphBuilder(self._name, self._constants)
        vectors, tensors = [self._zeros(builder, 1)], [""]
        written = [*(info.name for info in graph.input), *(name for node in graph.node for name in node.output)]
        for name in written if own else ():
            if self._model.dtypes.get(name) == TensorProto.FLOAT:
                vectors += self._figures(builder, name)
                tensors.append(name)
        for node in graph.node:
            if is_standard(node, "If", "Loop", "Scan") and self._model.runs(self._model.by_name[node.name]):
                vectors.append(vector := self._name.numbered())
                tensors += self._through_if(node, vector) if node.op_type == "If" else self._through_loop(node, vector)
        # Where also turns the NaN that an empty tensor gives into 0.
        joined = builder.op("Concat", *vectors, axis=0)
        result = builder.op("Where", builder.op("Greater", joined, 0.0), joined, 0.0)
        graph.node.extend(builder.proto.node)
        return result, tensors

    def _through_if(self, node: onnx.NodeProto, vector: str) -> list[str]:
        measured = [self._measure(body) for body in bodies(node)]
        for body, (own, _) in zip(bodies(node), measured, strict=True):
            builder = GraphBuilder(self._name, self._constants)
            parts = [name if name == own else self._zeros(builder, len(tensors)) for name, tensors in measured]
            body.output.append(_vector(builder.op("Concat", *parts, axis=0)))
            body.node.extend(builder.proto.node)
        node.output.append(vector)
        return [name for _, tensors in measured for name in tensors]

    def _through_loop(self, node: onnx.NodeProto, vector: str) -> list[str]:
        """The vector becomes the first value that is carried."""
        (body,), skipped = bodies(node), 2 if node.op_type == "Loop" else 0
        (own, tensors), builder = self._measure(body), GraphBuilder(self._name, self._constants)
        body.input.insert(skipped, _vector(before := self._name.numbered()))
        body.output.insert(skipped // 2, _vector(builder.op("Max", before, own)))
        body.node.extend(builder.proto.node)
        node.input.extend([""] * (skipped - len(node.input)))
        node.input.insert(skipped, self._zeros(builder, len(tensors)))
        node.output.insert(0, vector)
        return tensors

    def _zeros(self, builder: GraphBuilder, tensors: int) -> str:
        return builder.constant((0.0,) * (tensors * _FIGURES))

    def _figures(self, builder: GraphBuilder, name: str) -> list[str]:
        op = builder.op

        def largest(values: str) -> str:
            return op("Reshape", op("ReduceMax", values), [1])

        def inverse(levels: str) -> str:
            return op("Where", op("Greater", levels, 0.0), op("Reciprocal", levels), 0.0)

        kept = op("Where", op("Greater", name, FILLER), name, builder.constant((0.0,)))
        squares = op("Mul", kept, kept)
        means = op("ReduceMean", squares, [-1]) if self._opset >= 18 else op("ReduceMean", squares, axes=[-1])
        levels = op("Sqrt", means)
        figures = op("Neg", name), op("Abs", kept), inverse(levels), inverse(op("ReduceMean", levels))
        return [builder.constant((1.0,)), *map(largest, figures)]


def _vector(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])
