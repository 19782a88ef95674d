"""How much work each node does at given shapes: multiply-adds, and elements written."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from mpsearch.cost.products import product_size
from mpsearch.model.graph import Model, Node
from mpsearch.model.protos import bodies, clone, infer
from mpsearch.records.formats import BF16, FP16, Floats, Mask
from mpsearch.records.measurement import Shares
from mpsearch.records.signature import Shape

_MOST_TRIPS = 100_000
"""A Loop with a larger trip count is a while loop, whose real count is unknown."""


@dataclass(frozen=True)
class Work:
    shapes: Mapping[str, Shape]
    calls: Floats
    """How often each node runs in one inference; 0 if an engine folds it into a constant."""
    multiply_adds: Floats
    activations: Floats
    """Float elements written. Casts only convert them, and do not count."""
    already_narrow: Mask

    def elements(self, name: str) -> int:
        return math.prod(self.shapes.get(name, ()))

    def shares(self, narrowed: Mask) -> Shares:
        return shares_of(narrowed | self.already_narrow, self.multiply_adds, self.activations)


def shares_of(nodes: Mask, multiply_adds: Floats, activations: Floats) -> Shares:
    """Returns these nodes' part of the work. A model without multiply-adds takes its share of activations for both."""
    written, total = float(activations[nodes].sum() / (activations.sum() or 1)), multiply_adds.sum()
    return Shares(multiply_adds=float(multiply_adds[nodes].sum() / total) if total else written, activations=written)


def cpu_seconds(multiply_adds: Floats, activations: Floats) -> float:
    """About how long two cores take for this work under emulation."""
    return float(multiply_adds.sum() / 45e9 + activations.sum() * 1.2e-9)


def measure_work(model: Model, seen: Mapping[str, Shape], trips: Mapping[str, int] | None = None) -> Work:
    """`seen` holds the shapes of the inputs, and of any tensors that a run showed; the rest are inferred.

    `trips` are the iterations of each Loop that were counted, by its name.
    """
    shapes = {name: array.shape for name, array in model.constants.items()} | dict(seen)
    if any(name and name not in shapes and model.is_float(name) for node in model.nodes for name in node.writes):
        shapes = _infer_shapes(model, shapes) | shapes
    calls, multiply_adds, activations = np.zeros((3, len(model.nodes)))
    for node in model.nodes:
        if node.writes and node.writes[0] in model.derived_from_constants:
            continue
        count = 1.0
        if node.owner is not None:
            owner = model.nodes[node.owner]
            count = calls[node.owner] * (trips or {}).get(owner.name, _evident_trips(model, owner, shapes))
        calls[node.position] = count
        if node.is_layer and node.op_type != "Cast":
            if product := product_size(node, shapes):
                multiply_adds[node.position] = count * product.multiply_adds
            written = (name for name in node.proto.output if model.is_float(name))
            activations[node.position] = count * sum(math.prod(shapes.get(name, ())) for name in written)
    return Work(shapes, calls, multiply_adds, activations, np.array([n.fixed in (FP16, BF16) for n in model.nodes]))


def _infer_shapes(model: Model, known: Mapping[str, Shape]) -> dict[str, Shape]:
    """Static inference, in which a dimension that stays unknown counts as 1."""
    proto = clone(model.proto)
    graph = proto.graph

    def declare(infos: list[tuple[str, Shape]]) -> dict[str, onnx.ValueInfoProto]:
        return {n: helper.make_tensor_value_info(n, model.dtypes[n], s) for n, s in infos if model.dtypes.get(n, 0) > 0}

    written = [name for node in graph.node for name in node.output if name in known]
    carried = [
        (info.name, known[name])
        for node in graph.node
        if node.op_type == "Loop"
        for info, name in zip(bodies(node)[0].input[2:], node.input[2:], strict=False)
        if name in known
    ]
    given = [(info.name, known[info.name]) for info in graph.input if info.name in known]
    declared = declare([*given, *carried, *((name, known[name]) for name in written)])
    for info in (*graph.input, *(info for node in graph.node for body in bodies(node) for info in body.input)):
        if info.name in declared:
            info.CopyFrom(declared[info.name])
    del graph.output[:]
    graph.value_info.extend(declared[name] for name in written if name in declared)
    return {
        name: tuple(max(dim.dim_value, 1) for dim in kind.tensor_type.shape.dim)
        for name, kind in infer(proto).items()
        if kind.tensor_type.HasField("shape")
    }


def _evident_trips(model: Model, owner: Node, shapes: Mapping[str, Shape]) -> float:
    if owner.op_type == "If":
        return 0.5
    if owner.op_type == "Scan":
        scanned = shapes.get(owner.proto.input[-1]) or (1,)
        return float(scanned[owner.attribute("scan_input_axes", [0])[-1] % len(scanned)])
    limit = model.constants.get(owner.reads[0]) if owner.op_type == "Loop" else None
    return float(limit.item()) if limit is not None and 0 < limit.item() <= _MOST_TRIPS else 1.0


def emulated_seconds(model: Model, work: Work, size: float = 1.0) -> float:
    """Returns about how long two cores take to emulate one call, whose inputs have `size` times the values."""
    weights = sum(array.size for array in model.constants.values())
    overhead = weights * 4e-10 + 2e-5 * work.calls.sum() + 1e-3
    return float(cpu_seconds(work.multiply_adds, work.activations) * size + overhead)
