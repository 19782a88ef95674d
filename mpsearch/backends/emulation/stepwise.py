"""Computes the operators that accumulate in their output as their kernels do, which round after every update.

No noise can stand in for that. A sum stops growing once its terms are under half of its last place, so that a count
of ones in FP16 ends at 2048.
"""

from collections.abc import Callable

import onnx
from onnx import TensorProto

from mpsearch.model.builder import GraphBuilder, Operand
from mpsearch.model.graph import Node
from mpsearch.model.protos import is_standard

_CUMULATIVE = {"CumSum": "Add", "CumProd": "Mul"}
_REDUCTIONS = {b"add": "Add", b"mul": "Mul"}
_NEUTRAL = {"Add": 0.0, "Mul": 1.0}
_INT64 = TensorProto.INT64


def update_of(node: Node) -> str | None:
    """Returns the operator by which a node updates its output again and again; None if it does not."""
    if not node.flexible or not is_standard(node.proto, node.op_type):
        return None
    if node.op_type in ("ScatterElements", "ScatterND"):
        return _REDUCTIONS.get(node.attribute("reduction"))
    if node.op_type in ("Mean", "Sum"):
        return "Add" if len(node.reads) > (1 if node.op_type == "Mean" else 2) else None
    return _CUMULATIVE.get(node.op_type)


class Stepwise:
    """Writes such a node for one narrow type. `proto` is the node with its operands rounded."""

    def __init__(self, node: Node, proto: onnx.NodeProto, onnx_type: int) -> None:
        self._node, self._reads, self._type, self._update = node, proto.input, onnx_type, str(update_of(node))

    def write(self, graph: GraphBuilder, exact: str) -> str:
        """`exact` is the result in FP32, which serves where there is nothing to add."""
        if self._node.op_type in ("Mean", "Sum"):
            total = self._reads[0]
            for term in self._reads[1:]:
                total = self._step(graph, total, term)
            return graph.op("Div", total, float(len(self._reads))) if self._node.op_type == "Mean" else total
        cumulative, full, empty = self._node.op_type in _CUMULATIVE, graph.inner(), graph.inner()
        return graph.op(
            "If",
            graph.op("Cast", graph.op("Size", self._reads[0 if cumulative else 2]), to=TensorProto.BOOL),
            then_branch=full.returning(self._cumulative(full) if cumulative else self._scatter(full)),
            else_branch=empty.returning(empty.op("Identity", exact)),
        )

    def _step(self, graph: GraphBuilder, total: str, term: str) -> str:
        narrow = graph.op("Cast", graph.op(self._update, total, term), to=self._type)
        return graph.op("Cast", narrow, to=TensorProto.FLOAT)

    def _cumulative(self, graph: GraphBuilder) -> str:
        axis = graph.op("Cast", graph.op("Reshape", self._reads[1], [1]), to=_INT64)
        shape = graph.op("Shape", self._reads[0])
        length = graph.op("Gather", shape, axis)
        before = graph.op("ReduceProd", graph.op("Concat", [1], graph.op("Slice", shape, [0], axis), axis=0))
        terms = graph.op("Reshape", self._reads[0], graph.op("Concat", before, length, [-1], axis=0))

        def in_order(values: str) -> str:
            reverse = self._node.attribute("reverse", 0)
            return graph.op("Slice", values, [-1], [-(2**62)], [0], [-1]) if reverse else values

        terms = in_order(graph.op("Transpose", terms, perm=[1, 0, 2]))
        start = graph.op("Expand", _NEUTRAL[self._update], graph.op("Slice", graph.op("Shape", terms), [1], [3]))

        def step(body: GraphBuilder, trip: str, total: str) -> list[str]:
            after = self._step(body, total, body.op("Gather", terms, trip))
            return [after, body.op("Identity", total if self._node.attribute("exclusive", 0) else after)]

        totals = in_order(_loop(graph, length, start, step)[1])
        return graph.op("Reshape", graph.op("Transpose", totals, perm=[1, 0, 2]), shape)

    def _scatter(self, graph: GraphBuilder) -> str:
        """Sorts the updates by cell, and then gives all cells their first, their next two, their next four and so on.

        A cell takes part only while it has updates left, so a few crowded cells cost no more than their own updates.
        """
        data, indices, updates = self._reads
        shape, cells = graph.op("Shape", data), graph.op("Reshape", data, [-1])
        numbered = graph.op("Reshape", _count_to(graph, graph.op("Size", data)), shape)
        if self._node.op_type == "ScatterND":
            targets = graph.op("GatherND", numbered, indices)
        else:
            targets = graph.op("GatherElements", numbered, indices, axis=self._node.attribute("axis", 0))
        size = graph.op("Shape", targets := graph.op("Reshape", targets, [-1]))
        # TopK keeps equal values in their order.
        order = graph.results(2, "TopK", targets, size, largest=0)[1]
        terms = graph.op("Gather", graph.op("Reshape", updates, [-1]), order)
        terms = graph.op("Concat", terms, graph.op("Expand", _NEUTRAL[self._update], [1]), axis=0)
        zeros, ones = graph.op("Expand", [0], graph.op("Shape", cells)), graph.op("Expand", [1], size)
        counts = graph.op("ScatterElements", zeros, targets, ones, reduction="add")
        firsts = graph.op("CumSum", counts, _scalar(graph, [0]), exclusive=1)
        passed = graph.op("LessOrEqual", [2**power for power in range(62)], graph.op("ReduceMax", counts))

        def round_of_updates(body: GraphBuilder, trip: str, totals: str) -> list[str]:
            length = body.op("Gather", [2**power for power in range(62)], trip)
            done = body.op("Sub", length, [1])
            active = body.op("Reshape", body.op("NonZero", body.op("Greater", counts, done)), [-1])
            ranks = body.op("Reshape", body.op("Add", _count_to(body, length), done), [-1, 1])
            exists = body.op("Less", ranks, body.op("Gather", counts, active))
            places = body.op("Where", exists, body.op("Add", ranks, body.op("Gather", firsts, active)), size)
            rows = body.op("Gather", terms, places)

            def step(inner: GraphBuilder, row: str, total: str) -> list[str]:
                return [self._step(inner, total, inner.op("Gather", rows, row))]

            (after,) = _loop(body, length, body.op("Gather", totals, active), step)
            return [body.op("ScatterElements", totals, active, after)]

        rounds = graph.op("ReduceSum", graph.op("Cast", passed, to=_INT64))
        return graph.op("Reshape", _loop(graph, rounds, cells, round_of_updates)[0], shape)


def _scalar(graph: GraphBuilder, value: Operand) -> str:
    return graph.op("Squeeze", value)


def _count_to(graph: GraphBuilder, end: str) -> str:
    return graph.op("Range", _scalar(graph, [0]), end, _scalar(graph, [1]))


def _loop(
    graph: GraphBuilder, trips: str, start: str, step: Callable[[GraphBuilder, str, str], list[str]]
) -> list[str]:
    """`step` gets the trip's number and the carried value. It returns the next one, and then what is to be stacked."""
    body = graph.inner()
    trip, going = body.declare(_INT64, []), body.declare(TensorProto.BOOL, [])
    results = step(body, trip, body.declare(TensorProto.FLOAT))
    proto = body.returning(body.op("Identity", going), *results)
    return graph.results(len(results), "Loop", _scalar(graph, graph.op("Reshape", trips, [1])), "", start, body=proto)
