"""Stores each constant in every format that it is read in."""

from collections.abc import Callable

import onnx

from mpsearch.model import weights
from mpsearch.model.graph import Model
from mpsearch.model.protos import all_graphs
from mpsearch.records.formats import FORMATS, FP32, Array, Precision
from mpsearch.rewrite.casts import Names
from mpsearch.rewrite.lowering import Plan


def convert_constants(
    main: onnx.GraphProto, model: Model, plan: Plan, names: Names, saturate: bool
) -> Callable[[str], Array]:
    """Changes `main` and its bodies, and returns the function that gives a stub's values.

    A large constant is rounded only when that function is called, so that one at a time is in memory.
    """
    sources: dict[str, tuple[str, Precision]] = {}

    def values(name: str) -> Array:
        if name not in sources:
            return model.constants[name]
        return model.constant_in(*sources[name], saturate)

    for graph in all_graphs(main):
        for original in [tensor for tensor in graph.initializer if tensor.name not in model.overridable]:
            name = original.name
            copies = [(graph.initializer.add(name=names[name, p], dims=original.dims), p) for p in plan.copies_of(name)]
            for tensor, precision in ((original, plan.stored_as(name)), *copies):
                if precision is not FP32:
                    tensor.data_type, sources[tensor.name] = FORMATS[precision].onnx_type, (name, precision)
                    if model.constants[name].size >= weights.LARGE:
                        weights.make_stub(tensor, tensor.name)
                    else:
                        tensor.ClearField("float_data")
                        tensor.raw_data = values(tensor.name).tobytes()
    return values
