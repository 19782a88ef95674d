"""Takes out the Q/DQ pairs that another tool put in a model, and keeps their ranges for the search to put back."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mpsearch.model import weights
from mpsearch.model.graph import Model, Node
from mpsearch.model.load import from_normalised
from mpsearch.model.normalise import Normalised
from mpsearch.model.placement import PRODUCTS
from mpsearch.model.protos import Namer, all_nodes, clone, drop_unread, replace_nodes
from mpsearch.records.formats import FORMATS, FP8, INT8, Array, Precision

_CODES: dict[int, tuple[int, int]] = {
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT8: (0, 255),
    TensorProto.FLOAT8E4M3FN: (-448, 448),
}
_SIGNED_WRITERS = (*PRODUCTS, "Add", "BatchNormalization")
_RELU6 = 6.0


@dataclass(frozen=True)
class WeightScale:
    precision: Precision
    scale: Array
    axis: int | None


@dataclass(frozen=True)
class OwnPairs:
    model: Model
    """The model without them."""
    ranges: dict[str, float] = field(default_factory=dict)
    weights: dict[str, WeightScale] = field(default_factory=dict)


def without_pairs(model: Model) -> OwnPairs:
    """A model whose activations have no 8-bit pairs is left as it is, and so are pairs in bodies."""
    found = {node: source for node in model.nodes if (source := _source_of(model, node))}
    if model.derived_from_constants.issuperset(found.values()):
        return OwnPairs(model)
    proto, constants, dtypes = clone(model.proto), dict(model.constants), dict(model.dtypes)
    fresh, renamed, nodes = Namer(dtypes), dict[str, str](), list[onnx.NodeProto]()
    ranges, scales = dict[str, float](), dict[str, WeightScale]()

    def constant(name: str, values: Array) -> str:
        constants[name], dtypes[name] = values, TensorProto.FLOAT
        if values.size >= weights.LARGE:
            proto.graph.initializer.append(TensorProto(name=name, data_type=TensorProto.FLOAT, dims=values.shape))
            weights.make_stub(proto.graph.initializer[-1], name)
        else:
            proto.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    for item in proto.graph.node:
        if (node := model.by_name[item.name]) not in found:
            nodes.append(item)
            continue
        source, name, (scale, zero) = renamed.get(found[node], found[node]), node.writes[0], _parameters(model, node)
        codes = _CODES.get(dtypes[node.reads[0]], (0, 0))
        low, high = (float(pick(scale * (code - zero))) for pick, code in zip((np.min, np.max), codes, strict=True))
        writer = model.writer.get(source)
        if source == node.reads[0]:
            others = [axis for axis in range(constants[source].ndim) if axis != _axis(model, node)]
            step, offset = (np.expand_dims(x, others) if x.ndim else x for x in (scale, zero))
            constant(name, np.asarray((constants[source].astype(np.float32) - offset) * step))
        elif low == 0 and writer and writer.op_type in _SIGNED_WRITERS:
            # Quantizers drop an activation that the pair's own clipping does for them.
            bounds = (0.0, _RELU6) if np.isclose(high, _RELU6, rtol=0.01) else ()
            reads = [source, *(constant(fresh(f"{name}_bound"), np.array(bound, np.float32)) for bound in bounds)]
            nodes.append(helper.make_node("Clip" if bounds else "Relu", reads, [name], node.name))
        elif name in model.outputs:
            nodes.append(helper.make_node("Identity", [source], [name], node.name))
        else:
            renamed[name], name = source, source
        if name not in constants:
            ranges[name] = max(high if high > 0 and not zero.any() else max(high, -low), ranges.get(name, 0))
        elif not zero.any() and (precision := _symmetric_format(dtypes[node.reads[0]])):
            scales[name] = WeightScale(precision, scale, _axis(model, node))
    for item in all_nodes(nodes):
        item.input[:] = [renamed.get(name, name) for name in item.input]
    read = {*model.outputs, *(name for item in all_nodes(nodes) for name in item.input)}
    replace_nodes(proto.graph, [n for n in nodes if n.op_type != "QuantizeLinear" or n.output[0] in read])
    dropped = drop_unread(proto.graph, set(model.constants))
    generated = frozenset(node.name for node in model.nodes if node.generated_name)
    normalised = Normalised(proto, {node.name: node.index for node in model.nodes}, generated)
    kept = {name: values for name, values in constants.items() if name not in dropped}
    return OwnPairs(from_normalised(normalised, dtypes, kept, model.files), ranges, scales)


def _is_plain(model: Model, node: Node, op_type: str) -> bool:
    if node.op_type != op_type or node.owner is not None or node.attribute("block_size", 0):
        return False
    constant = all(name in model.constants for name in node.reads[1:] if name)
    return constant and model.dtypes[node.reads[1]] == TensorProto.FLOAT


def _source_of(model: Model, node: Node) -> str | None:
    """For a DequantizeLinear that can go, returns its stored codes or the floats before its QuantizeLinear."""
    if not _is_plain(model, node, "DequantizeLinear"):
        return None
    codes, dtype = node.reads[0], model.dtypes.get(node.reads[0])
    if codes in model.constants:
        return codes if dtype in (*_CODES, TensorProto.INT32) and node.writes[0] not in model.outputs else None
    writer = model.writer.get(codes)
    return writer.reads[0] if writer and dtype in _CODES and _is_plain(model, writer, "QuantizeLinear") else None


def _parameters(model: Model, node: Node) -> tuple[Array, Array]:
    """Returns the scale and the zero point in FP32. Single values are scalars."""
    scale = model.constants[node.reads[1]]
    zero = model.constants[node.reads[2]] if any(node.reads[2:]) else np.zeros_like(scale)
    return scale.squeeze(), zero.astype(np.float32).squeeze()


def _axis(model: Model, node: Node) -> int | None:
    values = model.constants.get(_source_of(model, node) or "")
    return node.attribute("axis", 1) % values.ndim if values is not None and _parameters(model, node)[0].ndim else None


def _symmetric_format(dtype: int) -> Precision | None:
    return next((precision for precision in (INT8, FP8) if FORMATS[precision].onnx_type == dtype), None)
