"""Keeps an FP32 product between narrow layers in FP32.

TensorRT takes a Cast to FP32, a product and a Cast back for the pattern of an FP32 accumulator. It then narrows the
weights with no warning, so that 1e5 becomes infinite. It also sees that pattern through nodes that it can remove or
take into the product. A Max with minus infinity behind the product changes no number, and breaks the pattern.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mpsearch.model.flow import from_inputs, reversed_links, value_sources
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import MOVES_DATA
from mpsearch.model.protos import Namer, all_graphs, all_nodes, all_values, is_standard, opsets, replace_nodes
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import FP32, Mask
from mpsearch.records.reasons import Cause

_NARROW_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_VARIADIC = ("Concat", "Max", "Mean", "Min", "Sum")
_BROADCASTING_MAX_OPSET = 8


class _Path(NamedTuple):
    """A way from a product to where one of its operands is computed, or its result is used."""

    deciders: tuple[int, ...]
    """The positions of the nodes that put a Cast on it if they are narrow."""
    always_cast: bool = False


class LoneProducts:
    """Finds the FP32 products that have a Cast on every way to and from them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        # What follows from shapes alone is a constant too, in an engine whose shapes are fixed.
        self._computed = from_inputs(model, reversed_links(value_sources(model)))
        paths = [(node.position, path) for node in model.nodes if self._is_product(node) for path in self._paths(node)]
        self._products = model.mask(position for position, _ in paths)
        undecided = [(position, path.deciders) for position, path in paths if not path.always_cast]
        self._owners = np.array([position for position, _ in undecided], int)
        steps = [(number, decider) for number, (_, deciders) in enumerate(undecided) for decider in deciders]
        self._path_numbers, self._deciders = np.array(steps, int).reshape(-1, 2).T

    def find(self, assignment: Assignment) -> Mask:
        has_cast = np.zeros(len(self._owners), bool)
        has_cast[self._path_numbers[assignment.unquantized.narrowed[self._deciders]]] = True
        lone = self._products & assignment.where(FP32)
        lone[self._owners[~has_cast]] = False
        return lone

    def _is_product(self, node: Node) -> bool:
        if not is_standard(node.proto, "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"):
            return False
        # TensorRT never narrows a Gemm that has a bias or a factor.
        scaled = node.op_type == "Gemm" and (any(node.reads[2:]) or node.attribute("alpha", 1) != 1)
        in_fp32 = self._model.dtypes.get(node.writes[0]) == TensorProto.FLOAT and node.lock != Cause.QUANTIZED_KERNEL()
        return in_fp32 and not scaled and node.writes[0] in self._computed

    def _paths(self, product: Node) -> list[_Path]:
        before = [self._path_before(name) for name in product.reads if name in self._computed]
        return [*before, *behind] if (behind := list(self._paths_behind(product))) else []

    def _path_before(self, name: str) -> _Path:
        model, deciders = self._model, list[int]()
        while model.dtypes.get(name) not in _NARROW_TYPES and (name in model.writer or name not in model.fp16_io):
            deciders += [model.flexible_writer[name]] if name in model.flexible_writer else []
            if not (writer := model.writer.get(name)) or not (source := self._passed_on(writer)):
                return _Path(tuple(deciders))
            name = source
        return _Path((), always_cast=True)

    def _paths_behind(self, product: Node) -> Iterator[_Path]:
        model, pending = self._model, [(product.writes[0], _Path(()))]
        while pending:
            name, path = pending.pop()
            if model.dtypes.get(name) != TensorProto.FLOAT:
                yield path._replace(always_cast=model.dtypes.get(name) in _NARROW_TYPES)
                continue
            if name in model.outputs:
                yield path._replace(always_cast=name in model.fp16_io)
            for reader in (node for node in model.readers.get(name, ()) if _reads_values(node, name)):
                follows = reader.op_type == "Cast" or reader.reads.index(name) in reader.flexible_reads
                further = _Path((*path.deciders, reader.position)) if follows else path
                if self._passed_on(reader) == name or self._joins_convolution(product, reader):
                    pending += [(written, further) for written in reader.proto.output if written]
                else:
                    yield further

    def _passed_on(self, node: Node) -> str | None:
        """Returns the operand that TensorRT may take for the node's result. For some nodes, that depends on shapes."""
        if (
            is_standard(node.proto, *MOVES_DATA)
            or (is_standard(node.proto, *_VARIADIC) and len(node.reads) == 1)
            or (node.op_type.endswith("Pool") and set(node.attribute("kernel_shape", ())) == {1})
            or (node.attribute("noop_with_empty_axes") and not any(node.reads[1:]))
        ):
            return node.reads[0] if node.reads[0] in self._computed else None
        if is_standard(node.proto, "Div", "Mul") and (operand := self._only_operand(node)):
            factors = (self._model.constants.get(name) for name in node.reads if name != operand)
            # The value of a factor that is folded at build time is not known here.
            return operand if all(item is None or (item.size == 1 and item.item() == 1) for item in factors) else None
        return None

    def _joins_convolution(self, product: Node, reader: Node) -> bool:
        """Tells whether the reader adds a constant, which becomes the bias of a convolution."""
        adds = is_standard(reader.proto, "Add", "Sub", "Sum")
        return "Conv" in product.op_type and adds and self._only_operand(reader) is not None

    def _only_operand(self, node: Node) -> str | None:
        operands = [name for name in node.reads if name in self._computed]
        return operands[0] if len(operands) == 1 else None


def _reads_values(node: Node, name: str) -> bool:
    return not is_standard(node.proto, "Shape", "Size") and not (node.op_type == "CastLike" and node.reads[0] != name)


def shield_lone_products(main: onnx.GraphProto, model: Model, assignment: Assignment) -> None:
    """Changes `main` and its bodies, in which the products still have their names."""
    lone = {model.nodes[position].name for position in np.flatnonzero(LoneProducts(model).find(assignment))}
    if not lone:
        return
    fresh = Namer([*all_values(main), *(node.name for node in all_nodes(main.node))])
    broadcasts, least = opsets(model.proto)[""] >= _BROADCASTING_MAX_OPSET, fresh("minus_infinity")
    main.initializer.extend([numpy_helper.from_array(np.array(-np.inf, np.float32), least)] * broadcasts)
    # Bodies come first, because replacing a graph's nodes copies their bodies.
    for graph in reversed(list(all_graphs(main))):
        nodes: list[onnx.NodeProto] = []
        for proto in graph.node:
            nodes.append(proto)
            if proto.name in lone:
                result, proto.output[0] = proto.output[0], fresh(f"{proto.output[0]}_product")
                name = fresh(f"{proto.name}_keep_fp32")
                nodes.append(
                    helper.make_node("Max", [proto.output[0], least], [result], name)
                    if broadcasts
                    else helper.make_node("Clip", proto.output, [result], name, min=-np.inf, max=np.inf)
                )
        replace_nodes(graph, nodes)
