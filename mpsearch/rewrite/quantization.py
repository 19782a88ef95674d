"""Inserts Q/DQ pairs. A weight stays a float in the file, as TensorRT expects, and holds values that 8 bits can."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mpsearch.model import weights
from mpsearch.model.protos import Namer, all_nodes, all_values, drop_unread, replace_nodes
from mpsearch.records.formats import FORMATS, Array
from mpsearch.rewrite.pairs import Pair

Values = Callable[[str], Array]


def insert_pairs(main: onnx.GraphProto, pairs: Sequence[Pair], values: Values) -> Values:
    """Changes `main`, in which every operand already has its float type. Returns `values` with the new stubs."""
    fresh = Namer([*all_values(main), *(node.name for node in all_nodes(main.node))])
    stubs: dict[str, Pair] = {}

    def constant(name: str, array: Array) -> str:
        main.initializer.append(numpy_helper.from_array(array, name := fresh(name)))
        return name

    def stored(pair: Pair) -> Array:
        return FORMATS[pair.float_type].convert(pair.weight())

    def write(pair: Pair, source: str) -> Iterator[onnx.NodeProto]:
        floats, stem = FORMATS[pair.float_type], f"{pair.tensor}_{pair.precision}"
        if pair.is_weight and (weight := pair.model.constants[pair.tensor]).size >= weights.LARGE:
            stubs[source := fresh(f"{stem}_weight")] = pair
            main.initializer.append(TensorProto(name=source, data_type=floats.onnx_type, dims=weight.shape))
            weights.make_stub(main.initializer[-1], source)
        elif pair.is_weight:
            source = constant(f"{stem}_weight", stored(pair))
        elif pair.smoothing:
            reads = [source, constant(f"{stem}_smoothing", pair.factors)]
            yield helper.make_node("Mul", reads, [source := fresh(f"{stem}_smoothed")], fresh(f"{stem}_Mul"))
        scale = constant(f"{stem}_scale", floats.convert(pair.scale))
        zero = constant(f"{stem}_zero_point", np.zeros(pair.scale.shape, FORMATS[pair.precision].dtype))
        for op_type, result in (("QuantizeLinear", stem), ("DequantizeLinear", f"{stem}_dequantized")):
            reads, source = [source, scale, zero], fresh(result)
            yield helper.make_node(op_type, reads, [source], fresh(f"{stem}_{op_type}"), axis=pair.axis)

    by_reader: dict[str, list[Pair]] = {}
    for pair in pairs:
        by_reader.setdefault(pair.node.name, []).append(pair)
    nodes, shared, replaced = list[onnx.NodeProto](), dict[object, str](), set[str]()
    for proto in main.node:
        for pair in by_reader.get(proto.name, ()):
            if pair.key not in shared:
                nodes += write(pair, proto.input[pair.slot])
                shared[pair.key] = nodes[-1].output[0]
            replaced.add(proto.input[pair.slot])
            proto.input[pair.slot] = shared[pair.key]
        nodes.append(proto)
    replace_nodes(main, nodes)
    drop_unread(main, replaced)
    return lambda name: stored(stubs[name]) if name in stubs else values(name)
