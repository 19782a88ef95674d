"""Finds the nodes that ONNX Runtime's CPU provider has no kernel for, and computes those that it can in another type.

Each kind of node is opened by itself, since a whole model names only the first that fails.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx
from onnx import TensorProto as T
from onnx import helper

from mpsearch.model import protos
from mpsearch.model.graph import Model, Node

NO_KERNEL = re.compile("NOT_IMPLEMENTED|Failed to find kernel")
UNREGISTERED = re.compile("is not a registered function/op|No Op registered")
_FOR_FLOATS = (T.DOUBLE, T.FLOAT)
_FOR_INTEGERS = (T.INT64, T.DOUBLE, T.INT32, T.FLOAT, T.UINT8)
"""The types to try, those that hold the most first."""
Open = Callable[[onnx.ModelProto], str]
"""Gives the complaint about a model, which is empty if it opens."""
Types = tuple[int, ...]
"""The types of a node's inputs, and then of its outputs."""


def complaints(model: Model, nodes: Sequence[Node], complaint: Open) -> Iterator[tuple[Node, str]]:
    """Yields what ONNX Runtime says of each node alone."""
    known: dict[tuple[str, str, Types], str] = {}
    for node in nodes:
        if (key := (node.proto.domain, node.op_type, types := _types(model, node))) not in known:
            known[key] = complaint(_alone(model, node, types))
        yield node, known[key]


def retype_missing(model: Model, proto: onnx.ModelProto, complaint: Open) -> bool:
    """Puts Casts around each such node of `proto`, a copy of the model's. Tells whether there was any."""
    present = {node.name for node in protos.all_nodes(proto.graph.node)}
    plain = [node for node in model.nodes if node.name in present and not protos.bodies(node.proto)]
    found: dict[tuple[str, Types], Types | None] = {}
    plans: dict[str, Types] = {}
    for node, text in complaints(model, plain, complaint):
        if NO_KERNEL.search(text):
            if (key := (node.op_type, _types(model, node))) not in found:
                working = (other for other in _other_types(model, node) if not complaint(_alone(model, node, other)))
                found[key] = next(working, None)
            if types := found[key]:
                plans[node.name] = types
    fresh = protos.Namer(protos.all_values(proto.graph))
    for graph in reversed(list(protos.all_graphs(proto.graph))) if plans else ():
        protos.replace_nodes(graph, [item for node in graph.node for item in _retyped(model, node, plans, fresh)])
    return bool(plans)


def _types(model: Model, node: Node) -> Types:
    return tuple(max(model.dtypes.get(name, 0), 0) for name in (*node.proto.input, *node.proto.output))


def _alone(model: Model, node: Node, types: Types) -> onnx.ModelProto:
    reads = [name and f"input{slot}" for slot, name in enumerate(node.proto.input)]
    lone = helper.make_node(node.op_type, reads, node.proto.output, domain=node.proto.domain)
    lone.attribute.extend(node.proto.attribute)
    inputs = [
        helper.make_tensor_value_info(n, kind or T.FLOAT, None) for n, kind in zip(reads, types, strict=False) if n
    ]
    graph = helper.make_graph([lone], "node", inputs, [onnx.ValueInfoProto(name=n) for n in lone.output if n])
    return helper.make_model(graph, opset_imports=model.proto.opset_import)


def _other_types(model: Model, node: Node) -> Iterator[Types]:
    """Yields the node's types with one of them replaced, wherever its schema allows that."""
    if (schema := protos.find_schema(node.proto, protos.opsets(model.proto))) is None:
        return
    own = _types(model, node)
    declared = [
        *protos.formals(schema.inputs, len(node.proto.input)),
        *protos.formals(schema.outputs, len(node.proto.output)),
    ]
    for old in dict.fromkeys(filter(None, own)):
        for new in _FOR_FLOATS if old in (T.DOUBLE, T.FLOAT, T.FLOAT16, T.BFLOAT16) else _FOR_INTEGERS:
            allows = [f"tensor({T.DataType.Name(new).lower()})" in formal.types for formal in declared]
            if (
                other := tuple(new if a and kind == old else kind for kind, a in zip(own, allows, strict=False))
            ) != own:
                yield other


def _retyped(
    model: Model, proto: onnx.NodeProto, plans: Mapping[str, Types], fresh: protos.Namer
) -> list[onnx.NodeProto]:
    before, after, count = [], [], len(proto.input)
    own = _types(model, model.by_name[proto.name]) if proto.name in plans else ()
    for slot, (old, new) in enumerate(zip(own, plans.get(proto.name, ()), strict=True)):
        if old != new and slot < count:
            before.append(helper.make_node("Cast", [proto.input[slot]], [name := fresh.numbered()], to=new))
            proto.input[slot] = name
        elif old != new:
            after.append(helper.make_node("Cast", [name := fresh.numbered()], [proto.output[slot - count]], to=old))
            proto.output[slot - count] = name
    return [*before, proto, *after]
