"""Estimates the seconds that each node and each Cast takes on a card, from the kernels that an engine would fuse."""

import numpy as np

from mpsearch.cost.cards import Card, Kernels
from mpsearch.cost.prices import Prices
from mpsearch.cost.work import Work
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import Kind
from mpsearch.records.formats import FORMATS, FP16, FP32, PRECISIONS, Precision
from mpsearch.rewrite.lowering import Lowering

_WIDE_OVERHEAD = 1.02
"""A TensorRT user measured 1 to 3% more time for FP32 accumulators."""
_FUSES = {
    Kind.HEAVY: {Kind.POINTWISE},
    Kind.POINTWISE: {Kind.POINTWISE, Kind.REDUCE},
    Kind.REDUCE: {Kind.POINTWISE},
}


def fused_tensors(model: Model) -> set[str]:
    """Tensors that never reach memory, because their one reader runs in their writer's kernel."""
    fused, has_anchor = set(), set()
    for node in model.nodes:
        if node.kind is Kind.HEAVY:
            has_anchor.add(node.position)
        for name in dict.fromkeys(node.proto.input):
            writer = model.writer.get(name)
            if not writer or node.kind not in _FUSES.get(writer.kind, ()) or writer.owner != node.owner:
                continue
            sole = sum(reader.op_type != "Shape" for reader in model.readers[name]) == 1
            # A kernel has one matrix multiplication at most, and only pointwise work after it.
            clash = writer.position in has_anchor and (node.position in has_anchor or node.kind is Kind.REDUCE)
            if sole and not clash and name not in model.outputs:
                fused.add(name)
                has_anchor |= {node.position} if writer.position in has_anchor else set()
    return fused


def roofline(model: Model, work: Work, card: Card, kernels: Kernels) -> Prices:
    """Each kernel takes a launch, plus the longer of its arithmetic and its memory traffic.

    A Cast is a kernel of its own, unless a pointwise or reducing kernel beside it can absorb it. One that
    falls inside the epilogue of a matrix multiplication splits that kernel in two.
    """
    fused, bandwidth = fused_tensors(model), card.gigabytes_per_second * 1e9 * card.memory_efficiency
    matrix_rates = {**card.tflops, FP32: (kernels.tf32 and card.tf32_tflops) or card.tflops[FP32]}

    def size(name: str, precision: Precision) -> float:
        width = model.element_size(name) if precision is FP32 else FORMATS[precision].dtype.itemsize
        return 0 if not name or name in fused else float(work.elements(name) * width)

    def seconds(node: Node, precision: Precision, wide: bool = False) -> float:
        if node.kind is Kind.VIEW or not node.is_layer or node.op_type in ("If", "Loop", "Scan"):
            return 0.0
        written = sum(
            size(n, precision if slot in node.flexible_writes else FP32) for slot, n in enumerate(node.writes)
        )
        reads = {n: size(n, precision if slot in node.flexible_reads else FP32) for slot, n in enumerate(node.reads)}
        # Gather and Slice touch only what they write.
        picks = node.op_type.startswith(("Gather", "Slice"))
        traffic = written + sum(min(read, written) if picks else read for read in reads.values())
        precision = node.fixed or precision
        matrix = 2 * work.multiply_adds[node.position] / matrix_rates[precision]
        matrix /= card.fp16_accumulator_gain if precision is FP16 and kernels.products_per_step and not wide else 1
        vector_rate = min(card.tflops[FP32], card.tflops[precision])
        vector = work.activations[node.position] / vector_rate * (node.kind is not Kind.OTHER)
        calls = work.calls[node.position]
        launch = 0.0 if fused.intersection(node.reads) else card.launch_seconds
        return float(
            calls * launch + max((matrix + vector) / 1e12 / card.arithmetic_efficiency, calls * traffic / bandwidth)
        )

    anchored_kernels = {node.position for node in model.nodes if node.kind is Kind.HEAVY}
    for node in model.nodes:
        if any(name in fused and model.writer[name].position in anchored_kernels for name in node.proto.input):
            anchored_kernels.add(node.position)

    def absorbs(node: Node | None) -> bool:
        return bool(node and node.kind in (Kind.POINTWISE, Kind.REDUCE) and node.position not in anchored_kernels)

    def cast_seconds(name: str) -> float:
        writer, elements = model.writer.get(name), work.elements(name)
        readers = [node for node in model.readers.get(name, ()) if node.op_type != "Shape"]
        calls = work.calls[writer.position] if writer else 1.0
        if name in fused and absorbs(writer):
            return float(calls * elements / (card.tflops[FP32] * 1e12 * card.arithmetic_efficiency))
        if name not in fused and (absorbs(writer) or (readers and all(map(absorbs, readers)))):
            return float(calls * 2 * elements / bandwidth)
        return float(calls * (card.launch_seconds + 6 * elements / bandwidth))

    def wide_seconds(node: Node) -> float:
        if kernels.fuses_wide:
            return _WIDE_OVERHEAD * seconds(node, FP16, wide=True)
        cast = [name for name in (*node.reads, *node.writes) if model.is_float(name) and name not in model.constants]
        traffic = 6 * sum(map(work.elements, cast)) / bandwidth
        return float(seconds(node, FP32) + work.calls[node.position] * (len(cast) * card.launch_seconds + traffic))

    # A format that the card lacks is never searched, and is priced as FP32.
    nodes = np.array([[seconds(node, p if p in card.tflops else FP32) for node in model.nodes] for p in PRECISIONS])
    lowering = Lowering(model)
    wide = [wide_seconds(node) - seconds(node, FP16) if model.can_widen[node.position] else 0 for node in model.nodes]
    casts = np.fromiter(map(cast_seconds, lowering.activations), float)
    return Prices(lowering, nodes, casts, np.array(wide, float), card.launch_seconds)
