"""Describes a model's inputs, with the limits that their readers put on valid values."""

from collections.abc import Collection, Iterator

import numpy as np
from onnx import TensorProto, helper

from mpsearch.model.flow import reachable, value_sources
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import KEEPS_VALUES, Kind
from mpsearch.records.errors import InputError
from mpsearch.records.formats import Array
from mpsearch.records.signature import InputSpec

_TOKEN_TYPES = (TensorProto.INT32, TensorProto.INT64)
_SHAPE_SLOTS = {
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Squeeze", "Tile", "TopK", "Unsqueeze"), (1,)),
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), (0,)),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Upsample": (1,),
}
"""The operands whose values set the shape of a result."""


def input_specs(model: Model) -> list[InputSpec]:
    """The inputs that a sample must give."""
    specs = []
    for info in model.proto.graph.input:
        if info.name in model.constants:
            continue
        tensor = info.type.tensor_type
        if not tensor.elem_type:
            raise InputError(
                f"Input '{info.name}' of {model.path} is not a tensor. Export the model with tensor inputs."
            )
        dims = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
            for dim in tensor.shape.dim
        )
        specs.append(
            InputSpec(
                info.name,
                helper.tensor_dtype_to_np_dtype(tensor.elem_type),
                dims if tensor.HasField("shape") else None,
                min(map(len, tables(model, info.name)), default=None),
                next(_channels(model, info.name), None),
                next(_padding_ids(model, info.name), None),
                any(node.op_type == "Add" for node, _ in _uses(model, info.name, KEEPS_VALUES)),
                _is_projected(model, info.name),
            )
        )
    return specs


def shape_inputs(model: Model, candidates: Collection[str]) -> tuple[str, ...]:
    """Returns the short integer inputs whose values set a shape, which makes them shape tensors in TensorRT."""
    if not candidates:
        return ()
    slots = ((node, slot) for node in model.nodes for slot in _SHAPE_SLOTS.get(node.op_type, ()))
    operands = [name for node, slot in slots for name in node.proto.input[slot : slot + 1]]
    # A size that a model computes from its data is no shape tensor.
    heavy = {name for node in model.nodes if node.kind is Kind.HEAVY for name in node.writes}
    found = reachable(operands, value_sources(model), lambda name: name not in heavy)
    return tuple(name for name in candidates if name in found)


def _uses(model: Model, name: str, through: frozenset[str]) -> Iterator[tuple[Node, str]]:
    """The readers of `name`, and of what the op types `through` make of it."""
    pending, seen = [name], {name}
    while pending:
        current = pending.pop()
        for node in model.readers.get(current, ()):
            yield node, current
            if node.op_type in through and node.reads[0] == current and node.writes[0] not in seen:
                seen.add(node.writes[0])
                pending.append(node.writes[0])


def tables(model: Model, name: str) -> Iterator[Array]:
    """Yields the constants that an input indexes, each with that axis first."""
    for node, read in _uses(model, name, KEEPS_VALUES | {"Slice", "Tile", "Gather"}):
        if node.op_type == "Gather" and node.reads[1] == read and node.reads[0] in model.constants:
            yield np.moveaxis(model.constants[node.reads[0]], node.attribute("axis", 0), 0)


def _padding_ids(model: Model, name: str) -> Iterator[int]:
    for node, _ in _uses(model, name, KEEPS_VALUES) if model.dtypes[name] in _TOKEN_TYPES else ():
        if node.op_type == "Cast" and node.attribute("to") == TensorProto.BOOL:
            yield 0
        elif node.op_type in ("Equal", "Greater"):
            constants = (model.constants[read] for read in node.reads if read in model.constants)
            yield from (int(item.item()) for item in constants if item.size == 1 and abs(item.item()) < 2**31)


def _is_projected(model: Model, name: str) -> bool:
    uses = _uses(model, name, frozenset({"Cast", "Identity", "Sub", "Div", "Mul", "Add", "LayerNormalization"}))
    return any(node.op_type in ("MatMul", "Gemm") and node.reads[1] in model.constants for node, _ in uses)


def _channels(model: Model, name: str) -> Iterator[int]:
    for node, _ in _uses(model, name, frozenset({"Cast", "Identity", "Sub", "Div", "Mul", "Add", "Pad", "Unsqueeze"})):
        if node.op_type == "Conv" and node.reads[1] in model.constants:
            yield model.constants[node.reads[1]].shape[1] * node.attribute("group", 1)
