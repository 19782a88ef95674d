"""Centres the keys of attention: takes a constant off each projection, in its bias wherever it has one."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from mpsearch.model.ends import with_ends_of
from mpsearch.model.graph import Model, Node
from mpsearch.model.load import from_normalised
from mpsearch.model.normalise import Normalised
from mpsearch.model.protos import Namer, clone, drop_unread, is_standard, replace_nodes
from mpsearch.model.scaling import is_weight
from mpsearch.records.errors import InputError
from mpsearch.records.formats import Array
from mpsearch.records.manifest import Centring

ADDED = "#centre"
"""The name of an added node is that of the projection, with this."""


def bias_slot(model: Model, node: Node) -> int | None:
    """Returns the input of a projection that holds its bias, or could hold one."""
    if node.op_type == "Add":
        return int(node.reads[1] in model.derived_from_constants)
    return None if node.op_type == "MatMul" else 2


def centre(model: Model, centrings: Sequence[Centring]) -> Model:
    """The result has the same inputs, outputs and node names. A projection that takes no bias gets an Add behind it."""
    if not centrings:
        return model
    proto, dtypes, constants = clone(model.proto), dict(model.dtypes), dict(model.constants)
    shifts = {item.layer: _shift(model, item) for item in centrings}
    value_name, node_name = Namer([*dtypes, *model.writer]), Namer(model.by_name)
    nodes, replaced = [], set[str]()

    def new(wanted: str, values: Array | None = None) -> str:
        dtypes[name := value_name(wanted)] = TensorProto.FLOAT
        if values is not None:
            constants[name] = values
            proto.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    for item in proto.graph.node:
        nodes.append(item)
        if (shift := shifts.get(item.name)) is None:
            continue
        result, slot = item.output[0], bias_slot(model, model.by_name[item.name])
        bias = "" if slot is None or slot == len(item.input) else item.input[slot]
        if slot is None:
            item.output[0] = new(f"{result}_uncentred")
            reads = [item.output[0], new(f"{result}_bias", shift)]
            nodes.append(helper.make_node("Add", reads, [result], node_name(item.name + ADDED)))
        elif bias and not is_weight(model, bias):
            reads, item.input[slot] = [bias, new(f"{result}_bias", shift)], new(f"{bias}_centred")
            nodes.insert(-1, helper.make_node("Add", reads, [item.input[slot]], node_name(item.name + ADDED)))
        else:
            item.input[slot : slot + 1] = [new(f"{bias or result}_centred", constants.get(bias, 0) + shift)]
            replaced.add(bias)
    replace_nodes(proto.graph, nodes)
    for name in drop_unread(proto.graph, replaced):
        constants.pop(name, None)
    generated = {item.name for item in nodes} - model.by_name.keys()
    generated |= {node.name for node in model.nodes if node.generated_name}
    normalised = Normalised(proto, {node.name: node.index for node in model.nodes}, frozenset(generated))
    centred = from_normalised(normalised, dtypes, constants, model.files)
    return with_ends_of(replace(centred, scales=model.scales, clamp_to=model.clamp_to), model)


def _shift(model: Model, item: Centring) -> Array:
    """Returns what is added to the bias. The manifest may have been edited by hand."""
    node = model.by_name.get(item.layer)
    is_projection = node and node.owner is None and is_standard(node.proto, "Add", "Conv", "Gemm", "MatMul")
    if not (node and is_projection and math.prod(item.shape) == len(item.mean)):
        raise InputError(f"The manifest centres '{item.layer}', which does not fit {model.path}. Restore the line.")
    shift = -np.array(item.mean) / (node.attribute("beta") or 1)
    return np.asarray(shift if node.op_type == "Conv" else shift.reshape(item.shape), np.float32)
