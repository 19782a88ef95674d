"""What an assignment costs: a price per node and precision, plus a price for each tensor that needs a Cast.

`roofline` prices in seconds on a card, and `share_cost` in FP16 share foregone. The search minimises either.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from mpsearch.backends.cards import Card
from mpsearch.model.graph import Model, Node
from mpsearch.model.kinds import Kind
from mpsearch.model.operands import takes_any_type
from mpsearch.model.work import Work
from mpsearch.records.assignment import Floats, Mask, Precision

ARITHMETIC_EFFICIENCY, MEMORY_EFFICIENCY = 0.6, 0.8
"""The shares of the peak figures that good kernels are assumed to reach."""
LAUNCH_SECONDS = 2e-6
"""Per kernel, inside a CUDA graph."""
_FUSES = {
    Kind.HEAVY: {Kind.POINTWISE},
    Kind.POINTWISE: {Kind.POINTWISE, Kind.REDUCE},
    Kind.REDUCE: {Kind.POINTWISE},
}


def incidence(members: Sequence[Sequence[int]], width: int) -> Any:
    """A sparse matrix with a row for each list of node positions."""
    starts = np.cumsum([0, *map(len, members)])
    columns = np.fromiter((position for row in members for position in row), np.int32, starts[-1])
    return sparse.csr_array((np.ones(len(columns)), columns, starts), shape=(len(members), width))


@dataclass(frozen=True)
class Cost:
    fp32: Floats
    fp16: Floats
    tensors: tuple[str, ...]
    """The tensors that may need a Cast."""
    parties: Any
    """Tensors by nodes: who gives the tensor a precision."""
    anchored: Mask
    """Per tensor: one of its parties is always FP32."""
    cast: Floats
    overhead: float

    @property
    def gain(self) -> Floats:
        return self.fp32 - self.fp16

    def casts(self, fp16: Mask) -> Mask:
        half = self.parties @ fp16
        needed: Mask = (half > 0) & (self.anchored | (half < np.diff(self.parties.indptr)))
        return needed

    def total(self, fp16: Mask) -> float:
        return float(self.overhead + np.where(fp16, self.fp16, self.fp32).sum() + self.cast[self.casts(fp16)].sum())


def _unpriced(model: Model) -> Cost:
    tensors = tuple(name for name in model.touching if name not in model.constants)
    anchored = [
        name not in model.half_writer
        or name in model.outputs
        or any(
            read == name and slot not in reader.half_reads and not takes_any_type(reader.proto)
            for reader in model.readers.get(name, ())
            for slot, read in enumerate(reader.reads)
        )
        for name in tensors
    ]
    parties = incidence([sorted(set(model.touching[name])) for name in tensors], len(model.nodes))
    free = np.zeros(len(model.nodes))
    return Cost(free, free, tensors, parties, np.array(anchored, bool), np.zeros(len(tensors)), 0.0)


def share_cost(model: Model, work: Work) -> Cost:
    """1 minus the FP16 share. A Cast costs a trace, so that of equal shares the one with fewer wins."""
    activations = work.activations / (work.activations.sum() or 1)
    multiply_adds = work.multiply_adds / work.multiply_adds.sum() if work.multiply_adds.any() else activations
    cost = _unpriced(model)
    fp32 = (activations + multiply_adds) / 2 * ~work.already_fp16
    return replace(cost, fp32=fp32, cast=np.full(len(cost.tensors), 1e-3 * fp32[fp32 > 0].min(initial=1)))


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


def roofline(model: Model, work: Work, card: Card, tf32: bool) -> Cost:
    """Each kernel takes a launch, plus the longer of its arithmetic and its memory traffic.

    A Cast is a kernel of its own, unless a pointwise or reducing kernel beside it can absorb it. One that
    falls inside the epilogue of a matrix multiplication splits that kernel in two.
    """
    fused, bandwidth = fused_tensors(model), card.gigabytes_per_second * 1e9 * MEMORY_EFFICIENCY
    matrix_rate = {False: (tf32 and card.tf32_tflops) or card.fp32_tflops, True: card.fp16_tflops}
    vector_rate = {False: card.fp32_tflops, True: min(card.fp32_tflops, card.fp16_tflops)}

    def size(name: str, half: bool) -> float:
        width = 2 if half else model.element_size(name)
        return 0 if not name or name in fused else float(work.elements(name) * width)

    def seconds(node: Node, half: bool) -> float:
        if node.kind is Kind.VIEW or not node.is_layer or node.op_type in ("If", "Loop", "Scan"):
            return 0.0
        written = sum(size(name, half and slot in node.half_writes) for slot, name in enumerate(node.writes))
        reads = {name: size(name, half and slot in node.half_reads) for slot, name in enumerate(node.reads)}
        # Gather and Slice touch only what they write.
        picks = node.op_type.startswith(("Gather", "Slice"))
        traffic = written + sum(min(read, written) if picks else read for read in reads.values())
        half = half or node.fixed is Precision.FP16
        matrix = 2 * work.multiply_adds[node.position] / matrix_rate[half]
        vector = work.activations[node.position] / vector_rate[half] * (node.kind is not Kind.OTHER)
        calls = work.calls[node.position]
        launch = 0.0 if fused.intersection(node.reads) else LAUNCH_SECONDS
        return float(
            calls * launch + max((matrix + vector) / 1e12 / ARITHMETIC_EFFICIENCY, calls * traffic / bandwidth)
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
            return float(calls * elements / (card.fp32_tflops * 1e12 * ARITHMETIC_EFFICIENCY))
        if name not in fused and (absorbs(writer) or (readers and all(map(absorbs, readers)))):
            return float(calls * 2 * elements / bandwidth)
        return float(calls * (LAUNCH_SECONDS + 6 * elements / bandwidth))

    cost = _unpriced(model)
    fp32 = np.array([seconds(node, False) for node in model.nodes])
    fp16 = np.array([seconds(node, node.flexible) for node in model.nodes])
    cast = np.fromiter(map(cast_seconds, cost.tensors), float)
    return replace(cost, fp32=fp32, fp16=fp16, cast=cast, overhead=LAUNCH_SECONDS)
