"""Reads ONNX protos: their graphs and nodes, their types by the operator schemas, and whether they are valid.

onnx-ir can walk only its own graphs, and a copy into those costs seconds.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from mpsearch.model.fused import fused_operator

UNKNOWN = 0
NOT_A_TENSOR = -1
"""The element type recorded for sequences, maps and optionals."""
Formal = onnx.defs.OpSchema.FormalParameter


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The subgraphs that a node holds."""
    return [graph for item in node.attribute for graph in ([item.g] if item.HasField("g") else item.graphs)]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node, followed by those of its bodies."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from all_nodes(body.node)


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in all_nodes(graph.node):
        yield from bodies(node)


def all_values(main: onnx.GraphProto) -> Iterator[str]:
    """The name of every value, in bodies too."""
    for graph in all_graphs(main):
        yield from (item.name for item in (*graph.input, *graph.initializer))
        yield from (name for node in graph.node for name in node.output)


def clone(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def replace_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    del graph.node[:]
    graph.node.extend(nodes)


def drop_unread(main: onnx.GraphProto, names: set[str]) -> set[str]:
    """Removes those of the named initializers that nothing reads, and returns their names."""
    read = {name for node in all_nodes(main.node) for name in node.input}
    read |= {info.name for graph in all_graphs(main) for info in (*graph.input, *graph.output)}
    for index in reversed(range(len(main.initializer))):
        if (name := main.initializer[index].name) in names and name not in read:
            del main.initializer[index]
    return names - read


def is_standard(node: onnx.NodeProto, *op_types: str) -> bool:
    return node.domain in ("", "ai.onnx") and node.op_type in op_types


class Namer:
    """Hands out names that are not taken yet."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    def __call__(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name

    def numbered(self) -> str:
        """Returns a name for a value that nobody will look for."""
        return self(f"#{len(self._taken)}")


@functools.cache
def _schema(op_type: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def find_schema(node: onnx.NodeProto, versions: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    """The node's schema at the model's opset, or None for a custom operator."""
    domain = "" if node.domain == "ai.onnx" else node.domain
    return _schema(node.op_type, domain, versions[domain]) if domain in versions else None


def formals(declared: Sequence[Formal], count: int) -> list[Formal]:
    """The formal parameter of each of `count` operands; a variadic one takes the rest."""
    return [declared[min(slot, len(declared) - 1)] for slot in range(count if declared else 0)]


def infer(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """The type, and where known the shape, of every value."""
    types: dict[str, onnx.TypeProto] = {}
    for graph in all_graphs(onnx.shape_inference.infer_shapes(model, data_prop=True).graph):
        types |= {info.name: info.type for info in (*graph.input, *graph.value_info, *graph.output)}
        types |= {item.name: helper.make_tensor_type_proto(item.data_type, item.dims) for item in graph.initializer}
    return types


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """Element types by value name. Those behind a custom operator are deduced from their readers."""
    dtypes = _element_types(model)
    versions = opsets(model)
    if all(dtypes.get(name) for node in all_nodes(model.graph.node) for name in node.output if name):
        return dtypes
    model = clone(model)
    while deduced := _deduce(model, dtypes, versions):
        for graph in all_graphs(model.graph):
            found = [name for node in graph.node for name in node.output if name in deduced]
            graph.value_info.extend(helper.make_tensor_value_info(name, deduced[name], None) for name in found)
        dtypes |= deduced | {name: dtype for name, dtype in _element_types(model).items() if dtype}
    return dtypes


def _element_types(model: onnx.ModelProto) -> dict[str, int]:
    return {
        name: kind.tensor_type.elem_type if kind.WhichOneof("value") in ("tensor_type", None) else NOT_A_TENSOR
        for name, kind in infer(model).items()
    }


def _deduce(model: onnx.ModelProto, dtypes: Mapping[str, int], versions: Mapping[str, int]) -> dict[str, int]:
    """Operands that share a type parameter share a type, in either direction."""
    peers: list[list[str]] = []
    deduced: dict[str, int] = {}
    for node in all_nodes(model.graph.node):
        if schema := find_schema(node, versions):
            by_parameter: dict[str, list[str]] = {}
            for names, declared in ((node.input, schema.inputs), (node.output, schema.outputs)):
                for name, formal in zip(names, formals(declared, len(names)), strict=False):
                    if name and formal.is_homogeneous:
                        by_parameter.setdefault(formal.type_str, []).append(name)
            peers += by_parameter.values()
        elif fused := fused_operator(node):
            written = {slot: name for slot, name in enumerate(node.output) if name and not dtypes.get(name)}
            typed = [written.pop(slot) for slot in fused.typed_writes if slot in written]
            peers.append([*node.input[fused.typed_by : fused.typed_by + 1], *typed])
            for slot, name in written.items():
                deduced[name] = TensorProto.INT32 if slot in fused.int32_writes else TensorProto.FLOAT
    for names in (*peers, *reversed(peers)):
        known = next((dtype for name in names if (dtype := dtypes.get(name) or deduced.get(name))), UNKNOWN)
        if known > TensorProto.UNDEFINED:
            deduced |= {name: known for name in names if not dtypes.get(name)}
    return deduced


def checker_complaint(path: Path) -> str | None:
    """What the full check, with strict type and shape inference, objects to; None if nothing."""
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        return str(error)
    return None
