"""Raises a model's opset, for a format that its own does not have."""

import onnx
from onnx import helper, version_converter

from mpsearch.model.graph import Model
from mpsearch.model.protos import all_graphs, clone, infer, is_standard, opsets
from mpsearch.records.errors import InputError, brief
from mpsearch.records.formats import FORMATS, FP16, Precision

_SINGLE_AXIS_OPSET = 13
"""Before this opset, Softmax and its kin work on all axes from `axis` on."""
_FP16_SCALE_OPSET = 19


def opset_for(precision: Precision, float_type: Precision) -> int:
    """Returns the first opset that has Q/DQ pairs between these formats."""
    return max(FORMATS[precision].pair_opset or 0, _FP16_SCALE_OPSET * (float_type is FP16))


def with_opset(proto: onnx.ModelProto, opset: int, model: Model) -> onnx.ModelProto:
    """Returns `proto`, a changed copy of the model's, at this opset or its own higher one."""
    if (own := opsets(proto).get("", opset)) >= opset:
        return proto
    if own < _SINGLE_AXIS_OPSET:
        _name_last_axes(proto)
    declared = {info.name for graph in all_graphs(proto.graph) for info in graph.value_info}
    try:
        raised = version_converter.convert_version(proto, opset)
    except Exception as error:  # The converter's errors share no base class.
        raise InputError(
            f"8-bit layers need opset {opset}, and {model.path} cannot be raised to that from {own}: {brief(error)}. "
            f"Export it at opset {opset} or later."
        ) from None
    for graph in all_graphs(raised.graph):
        kept = [info for info in graph.value_info if info.name in declared]
        del graph.value_info[:]
        graph.value_info.extend(kept)
    raised.ir_version = max(raised.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    return raised


def _name_last_axes(proto: onnx.ModelProto) -> None:
    """Where it does not know the rank, the converter flattens a Softmax's input, and no attention would fuse."""
    nodes = [node for node in proto.graph.node if is_standard(node, "Softmax", "LogSoftmax")]
    ranks = _ranks(proto) if nodes else {}
    for node in nodes:
        for item in node.attribute:
            if item.name == "axis" and item.i + 1 == ranks.get(node.input[0]):
                item.i = -1


def _ranks(proto: onnx.ModelProto) -> dict[str, int]:
    """At old opsets, inference does not see that a Reshape's rank is the length of its second input."""
    proto, told = clone(proto), set[str]()
    while True:
        types = {name: kind.tensor_type for name, kind in infer(proto).items()}
        shapes = {name: kind.shape.dim for name, kind in types.items() if kind.HasField("shape")}
        unknown = types.keys() - shapes.keys() - told
        found = {
            node.output[0]: length[0].dim_value
            for node in proto.graph.node
            if is_standard(node, "Reshape") and node.output[0] in unknown
            if (length := shapes.get(node.input[1])) and length[0].dim_value
        }
        if not found:
            return {name: len(shape) for name, shape in shapes.items()}
        told.update(found)
        for name, rank in found.items():
            proto.graph.value_info.append(helper.make_tensor_value_info(name, types[name].elem_type, [None] * rank))
