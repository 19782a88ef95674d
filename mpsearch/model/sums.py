"""Finds the nodes that keep a running sum, and along which axes it runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mpsearch.model.protos import is_standard
from mpsearch.records.signature import Shape

if TYPE_CHECKING:
    from mpsearch.model.graph import Node

MEANS = ("ReduceMean", "GlobalAveragePool", "AveragePool")
SIGNED_SUMS = ("ReduceSum", "CumSum", *MEANS)
"""The terms of these may cancel, so the running sum can be larger than the result."""
_NORMS = ("ReduceL1", "ReduceL2", "ReduceSumSquare", "GlobalLpPool", "LpPool", "LpNormalization")


@dataclass(frozen=True)
class Product:
    """A sum of products of a node's first two operands."""

    axes: tuple[int, int | None] | None
    """The axis of each operand along which the sum can be cut in parts, if it can. None is MatMul's own rule."""
    more_axes: tuple[int, ...] = ()
    """Further axes of the first operand that are summed over."""
    taps: int = 1
    """The number of products for each position along all those axes."""
    can_widen: bool = True
    """TensorRT can be asked for an FP32 accumulator in a matrix product, but not in a convolution."""


@dataclass(frozen=True)
class Reduction:
    """A sum over elements of a node's first operand."""

    power: float = 1.0
    """The power to which each element is raised."""
    can_widen: bool = True


def running_sum(node: "Node", weight: Shape | None) -> Product | Reduction | None:
    """`weight` is the shape of the node's second operand, if that is a constant."""
    if not node.flexible or not is_standard(node.proto, node.op_type):
        return None
    match node.op_type:
        case "MatMul":
            return Product((-1, None if weight is None else max(len(weight) - 2, 0)))
        case "Gemm":
            return Product((1 - node.attribute("transA", 0), node.attribute("transB", 0)))
        case "Einsum":
            return _einsum(node.attribute("equation").decode().replace(" ", ""))
        case "Conv" | "ConvTranspose":
            taps, groups = (
                math.prod(weight[2:] if weight else node.attribute("kernel_shape", ())),
                node.attribute("group", 1),
            )
            axis = int(node.op_type == "Conv")
            taps = taps if axis else max(taps // math.prod(node.attribute("strides", ())), 1)
            if groups == 1:
                return Product((1, axis), taps=taps, can_widen=False)
            channels = 1 if weight is None else weight[1] if axis else weight[0] // groups
            return Product(None, taps=taps * channels, can_widen=False)
        case "ReduceL2" | "ReduceSumSquare":
            return Reduction(2)
        case op_type if op_type in _NORMS:
            return Reduction(node.attribute("p", 1 if op_type == "ReduceL1" else 2))
    return Reduction() if node.op_type in SIGNED_SUMS else None


def _einsum(equation: str) -> Product | None:
    operands, _, result = equation.partition("->")
    if len(terms := operands.split(",")) != 2:
        return None

    def axes_of(term: str) -> Mapping[str, int]:
        head, _, tail = term.partition("...")
        return {letter: at for at, letter in enumerate(head)} | {
            letter: at - len(tail) for at, letter in enumerate(tail)
        }

    first, second = map(axes_of, terms)
    summed = [letter for letter in first if letter in second and letter not in result and operands.count(letter) == 2]
    return Product((first[summed[0]], second[summed[0]]), tuple(first[x] for x in summed[1:])) if summed else None
