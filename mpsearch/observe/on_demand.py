"""Computes single tensors of a model when they are asked for, by running just the nodes that they come from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper

from mpsearch.backends.onnxruntime.cpu import PlainSession
from mpsearch.model.graph import Model
from mpsearch.model.protos import NOT_A_TENSOR, all_graphs, bodies
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import Array
from mpsearch.records.signature import Outputs, Sample


def operands_of(node: onnx.NodeProto) -> list[str]:
    """Returns the node's inputs, and the outer tensors that its bodies read."""
    graphs = [graph for body in bodies(node) for graph in all_graphs(body)]
    inner = {item.name for graph in graphs for item in (*graph.input, *graph.initializer)}
    inner |= {name for graph in graphs for item in graph.node for name in item.output}
    read = (*node.input, *(name for graph in graphs for item in graph.node for name in item.input))
    return [name for name in dict.fromkeys(read) if name and name not in inner]


class OnDemand:
    """Its methods raise CandidateError if the nodes do not run."""

    def __init__(self, model: Model, sample: Callable[[], Sample], custom_ops: Sequence[Path]) -> None:
        self._model, self._sample, self._custom_ops = model, sample, custom_ops
        self._initializers = {item.name: item for graph in all_graphs(model.proto.graph) for item in graph.initializer}
        self._writers: dict[str, tuple[int, onnx.NodeProto]] = {}
        self.known: dict[str, Array] = dict(model.constants)
        self.used_sample = False

    def add(self, node: onnx.NodeProto) -> None:
        """Nodes are added in an order in which they can run."""
        self._writers |= dict.fromkeys(node.output, (len(self._writers), node))

    def of(self, name: str) -> Array:
        self.fetch([name])
        return self.known[name]

    def fetch(self, names: Iterable[str]) -> bool:
        """Makes these tensors known, and tells whether any was not."""
        missing = [name for name in names if name not in self.known]
        if nodes := self._ancestors(missing):
            self.known |= self._evaluate(nodes, missing, {})
        return bool(missing)

    def run(self, node: onnx.NodeProto, stand_ins: Mapping[str, Array]) -> Outputs:
        """Returns the node's results. They are kept only if no operand had a stand-in."""
        earlier = self._ancestors(name for name in operands_of(node) if name not in stand_ins)
        found = self._evaluate([*earlier, node], node.output, stand_ins)
        results = {name: found.pop(name) for name in node.output if name in found}
        self.known |= {} if stand_ins else found | results
        return results

    def _ancestors(self, names: Iterable[str]) -> list[onnx.NodeProto]:
        found, pending = {}, list(names)
        while pending:
            if (name := pending.pop()) in self.known:
                continue
            if name not in self._writers:
                self.known, self.used_sample = {**({} if self.used_sample else self._sample()), **self.known}, True
                if name not in self.known:
                    raise CandidateError(f"the value of '{name}' is not known")
            elif (entry := self._writers[name])[0] not in found:
                found[entry[0]] = entry[1]
                pending += operands_of(entry[1])
        return [found[place] for place in sorted(found)]

    def _evaluate(self, nodes: list[onnx.NodeProto], wanted: Sequence[str], stand_ins: Mapping[str, Array]) -> Outputs:
        """Also returns what other nodes read, so that none of these has to run again."""
        model, inside = self._model, {node.name for node in nodes}
        written = dict.fromkeys(name for node in nodes for name in node.output if name)
        read = dict.fromkeys(name for node in nodes for name in operands_of(node) if name not in written)

        def is_shared(name: str) -> bool:
            return any(item.name not in inside and item.op_type != "Shape" for item in model.readers.get(name, ()))

        kept = [
            name for name in written if (name in wanted or is_shared(name)) and model.dtypes.get(name) != NOT_A_TENSOR
        ]
        feeds = {n: stand_ins[n] if n in stand_ins else self.known[n] for n in read if n not in self._initializers}
        graph = helper.make_graph(
            nodes,
            "part",
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), [None] * v.ndim)
                for n, v in feeds.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in kept],
            [self._initializers[name] for name in read if name in self._initializers],
        )
        proto = helper.make_model(graph, opset_imports=model.proto.opset_import, ir_version=model.proto.ir_version)
        own = tuple(model.by_name[name] for name in inside if name in model.by_name)
        return PlainSession(replace(model, proto=proto, nodes=own, tail=None), self._custom_ops).run(feeds)
