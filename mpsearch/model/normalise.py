"""Brings any model to the one form that the rest of mpsearch assumes.

Afterwards local functions are inlined; nodes are sorted; node and value names are unique across all scopes;
Constant nodes are initializers; every output of a body is written by a node of that body; and shapes inside
the graph, which may be stale, are gone. The names given here are part of the manifest format.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, LiftConstantsToInitializersPass

from mpsearch.model.protos import Namer, all_graphs, all_nodes, bodies
from mpsearch.records.errors import InputError, some

MAX_NODES = 200_000
MAX_NESTING = 24
"""Protobuf itself stops at about 32 levels of subgraphs."""
TOO_DEEP = f"it nests subgraphs and functions over {MAX_NESTING} deep, which is the limit"
_SCOPE_TAG = "mpsearch.scope."


@dataclass(frozen=True)
class Normalised:
    proto: onnx.ModelProto
    indices: dict[str, int]
    """Each node's place in the sorted model, Constant nodes counted: what index ranges refer to."""
    generated: frozenset[str]
    """Names of nodes that the original file does not have."""


def normalise(proto: onnx.ModelProto) -> Normalised:
    """Changes `proto`, which the caller must not use again. An InputError's text continues "Cannot use the model:"."""
    _check_size(proto)
    # onnx-ir makes up names for unnamed nodes, by a rule that is not ours to keep stable.
    for scope in (proto.graph, *proto.functions):
        for node in all_nodes(scope.node):
            node.metadata_props.add(key=_SCOPE_TAG, value=node.name)
    maps = _take_map_types(proto)
    model = ir.from_proto(proto)
    _check_connected(model.graph)
    generated = _inline_and_name(model)
    model.graph.sort()
    indices = {str(node.name): index for index, node in enumerate(model.graph.all_nodes())}
    _unlist_weights(model)
    _name_values(model.graph)
    generated |= _isolate_body_outputs(model.graph, Namer(indices))
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    # Before IR version 4, every initializer had to be an input.
    model.ir_version = max(model.ir_version, 4)
    result = ir.to_proto(model)
    for info in (info for info in (*result.graph.input, *result.graph.output) if info.name in maps):
        info.type.ParseFromString(maps[info.name])
    _drop_stale_types(result)
    return Normalised(result, indices, frozenset(generated))


def _check_size(proto: onnx.ModelProto) -> None:
    """Counts through function calls without expanding them, since a small file can call its way to any size."""
    functions = {(item.domain, item.name, item.overload): item for item in proto.functions}
    sizes: dict[tuple[str, str, str, int], int] = {}

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise InputError(TOO_DEEP)
        total = 0
        for node in nodes:
            if (called := (node.domain, node.op_type, node.overload)) in functions:
                if (*called, depth) not in sizes:
                    sizes[*called, depth] = count(functions[called].node, depth + 1)
                total += sizes[*called, depth]
            else:
                total += 1 + sum(count(body.node, depth + 1) for body in bodies(node))
        return total

    if (total := count(proto.graph.node, 0)) > MAX_NODES:
        raise InputError(f"it has {total:,} nodes, and the limit is {MAX_NODES:,}; split it or simplify it")
    if any(graph.sparse_initializer for graph in all_graphs(proto.graph)):
        raise InputError("it has sparse initializers, which TensorRT does not read either; store them dense")


def _take_map_types(proto: onnx.ModelProto) -> dict[str, bytes]:
    """Removes the declared types that hold maps, which onnx-ir cannot read. Returns them by value name."""

    def holds_map(kind: onnx.TypeProto) -> bool:
        which = kind.WhichOneof("value")
        return (
            holds_map(getattr(kind, which).elem_type)
            if which in ("sequence_type", "optional_type")
            else which == "map_type"
        )

    taken = {}
    for graph in all_graphs(proto.graph):
        for info in (info for info in (*graph.value_info, *graph.input, *graph.output) if holds_map(info.type)):
            taken[info.name] = info.type.SerializeToString()
            info.ClearField("type")
    return taken


def _check_connected(graph: ir.Graph) -> None:
    read = [*graph.outputs, *(value for node in graph.all_nodes() for value in node.inputs if value is not None)]
    loose = [v.name for v in read if v.producer() is None and not v.is_graph_input() and not v.is_initializer()]
    if loose:
        raise InputError(f"no node, input or initializer gives {some(dict.fromkeys(loose))}; export it again")


def _name_nodes(nodes: Sequence[ir.Node], original: Sequence[str]) -> set[str]:
    """The first bearer of a name keeps it. Others get `name#index`, and unnamed nodes `op_type#index`."""
    fresh, seen, generated = Namer(original), set(), set()
    for index, (node, name) in enumerate(zip(nodes, original, strict=True)):
        node.name = name if name and name not in seen else fresh(f"{name or node.op_type}#{index}")
        if node.name != name:
            generated.add(node.name)
        seen.add(name)
    return generated


def _inline_and_name(model: ir.Model) -> set[str]:
    """Inlines functions. An inlined node is named by the path of its callers: `caller/inner`."""
    generated = set()
    for number, scope in enumerate([model.graph, *(function.graph for function in model.functions.values())]):
        nodes = list(scope.all_nodes())
        given = [node.metadata_props.pop(_SCOPE_TAG) for node in nodes]
        made = _name_nodes(nodes, given)
        generated |= made if scope is model.graph else set()
        for node in nodes:
            node.metadata_props[f"{_SCOPE_TAG}{number}"] = str(node.name)
    for function in model.functions.values():
        # ONNX allows a function another opset only where its operators are the same in both.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    if model.functions:
        InlinePass()(model)
        model.functions.clear()
    # The inliner hands a call's metadata down to the nodes that replace it, outermost first.
    nodes = list(model.graph.all_nodes())
    paths = [[n.metadata_props.pop(key) for key in list(n.metadata_props) if key.startswith(_SCOPE_TAG)] for n in nodes]
    fresh, kept = Namer(path[0] for path in paths if len(path) == 1), set()
    for node, path in zip(nodes, paths, strict=True):
        if len(path) == 1 and path[0] not in kept:
            node.name = path[0]
            kept.add(path[0])
        else:
            node.name = fresh("/".join(path) or node.op_type)
            generated.add(node.name)
    return generated


def _unlist_weights(model: ir.Model) -> None:
    """Some exporters list every weight as an input. A weight that is listed on purpose stays an input."""
    listed = [value for value in model.graph.inputs if value.is_initializer()]
    if model.ir_version < 4 or len(listed) == len(model.graph.initializers) > 1:
        for value in listed:
            model.graph.inputs.remove(value)


def _name_values(main: ir.Graph) -> None:
    values = [*main.inputs, *main.outputs]
    for graph in (main, *main.subgraphs()):
        values += [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    values = [value for value in dict.fromkeys(values) if value.name]
    fresh, seen = Namer(str(value.name) for value in values), set()
    for value in values:
        if value.name in seen:
            value.name = fresh(str(value.name))
        seen.add(value.name)


def _isolate_body_outputs(main: ir.Graph, node_name: Namer) -> set[str]:
    """Adds an Identity where a body returns a constant, an input or one value twice; returns their names."""
    added = set()
    graphs = list(main.subgraphs())
    taken = [value for graph in (main, *graphs) for value in (*graph.inputs, *graph.initializers.values())]
    value_name = Namer(str(value.name) for value in (*taken, *(v for n in main.all_nodes() for v in n.outputs)))
    for graph in graphs:
        for slot, value in enumerate(graph.outputs):
            writer = value.producer()
            local = writer is not None and writer.graph is graph and writer.op_type != "Constant"
            if not local or value in graph.outputs[:slot]:
                copy = ir.Value(name=value_name(f"{value.name}_out"), type=value.type, shape=value.shape)
                name = node_name(f"{value.name}#output")
                graph.append(ir.Node("", "Identity", [value], outputs=[copy], name=name))
                graph.outputs[slot] = copy
                added.add(name)
    return added


def _drop_stale_types(model: onnx.ModelProto) -> None:
    """Keeps only what inference cannot find again: the declared outputs of custom operators."""
    custom = {
        name
        for node in all_nodes(model.graph.node)
        if not onnx.defs.has(node.op_type, node.domain)
        for name in node.output
    }
    for graph in all_graphs(model.graph):
        kept = [info for info in graph.value_info if info.name in custom]
        del graph.value_info[:]
        graph.value_info.extend(kept)
