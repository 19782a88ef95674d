"""Asks for FP32 accumulators: a node's narrow operands are cast to FP32, and its result is cast back.

TensorRT makes one narrow kernel with an FP32 accumulator of that pattern, provided that no bias is inside it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mpsearch.model.graph import Model, Node
from mpsearch.model.protos import Namer, all_graphs, all_nodes, opsets, replace_nodes
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import FORMATS, PRECISIONS, Format

_OPTIONAL_BIAS_OPSET = 11


def widen_accumulators(main: onnx.GraphProto, model: Model, assignment: Assignment) -> None:
    """Changes `main` and its bodies, in which every operand already has its planned format."""
    wide = {model.nodes[position].name: model.nodes[position] for position in np.flatnonzero(assignment.wide)}
    if not wide:
        return
    values = (name for proto in all_nodes(main.node) for name in (proto.name, *proto.input, *proto.output))
    fresh = Namer([*model.dtypes, *values])
    # Bodies come first, because replacing a graph's nodes copies their bodies.
    for graph in reversed(list(all_graphs(main))):
        nodes: list[onnx.NodeProto] = []
        for proto in graph.node:
            if node := wide.get(proto.name):
                narrow = FORMATS[PRECISIONS[assignment.codes[node.position]]]
                nodes += _widened(proto, node, narrow, fresh, opsets(model.proto)[""])
            else:
                nodes.append(proto)
        replace_nodes(graph, nodes)


def _widened(proto: onnx.NodeProto, node: Node, narrow: Format, fresh: Namer, opset: int) -> Iterator[onnx.NodeProto]:
    def step(op_type: str, *reads: str, **attributes: Any) -> onnx.NodeProto:
        name = fresh(f"{node.name}_{op_type}")
        return helper.make_node(op_type, reads, [fresh(f"{name}_output")], name, **attributes)

    result, bias = proto.output[0], proto.input[2] if node.op_type == "Gemm" and len(proto.input) > 2 else ""
    for slot in sorted(node.flexible_reads - ({2} if bias else set())):
        yield (cast := step("Cast", proto.input[slot], to=TensorProto.FLOAT))
        proto.input[slot] = cast.output[0]
    if bias and opset >= _OPTIONAL_BIAS_OPSET:
        del proto.input[2]
    elif bias:
        yield (zero := step("Constant", value=numpy_helper.from_array(np.zeros(1, np.float32))))
        proto.input[2] = zero.output[0]
    proto.output[0] = fresh(f"{result}_sum")
    tail = [step("Cast", proto.output[0], to=narrow.onnx_type)]
    if bias:
        if (beta := node.attribute("beta", 1.0)) != 1:
            yield (factor := step("Constant", value=numpy_helper.from_array(narrow.convert(np.array(beta)))))
            yield (scaled := step("Mul", bias, factor.output[0]))
            bias = scaled.output[0]
        tail.append(step("Add", tail[0].output[0], bias))
    tail[-1].output[0] = result
    yield from (proto, *tail)
