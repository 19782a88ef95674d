"""Guards the fused kernels of ONNX Runtime in which a value overflows that no run can show."""

from collections.abc import Iterator

import numpy as np

from mpsearch.model.graph import Model, Node
from mpsearch.model.magnitudes import peak
from mpsearch.records.formats import FORMATS, FP16, Array
from mpsearch.records.reasons import Cause, Reason
from mpsearch.records.signature import Outputs

_EPSILON = 1e-12
"""The default of the Skip norms."""


class InnerRanges:
    """Shown the FP32 tensors of each sample, it then says which fused nodes stay FP32."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._peaks: dict[tuple[int, str], float] = {}

    def observe(self, tensors: Outputs) -> None:
        for node in self._model.fused:
            operands = {
                slot: found
                for slot, name in enumerate(node.reads)
                if (found := tensors.get(name, self._model.constants.get(name))) is not None and found.size
            }
            for what, top in _inner_peaks(node, operands) if 0 in operands else ():
                self._peaks[node.position, what] = max(top, self._peaks.get((node.position, what), 0))

    def held(self, headroom: float) -> dict[int, Reason]:
        limit = FORMATS[FP16].largest
        return {
            position: Cause.INNER_OVERFLOW(what=what, peak=top, limit=limit)
            for (position, what), top in self._peaks.items()
            if top * headroom > limit
        }


def _inner_peaks(node: Node, operands: dict[int, Array]) -> Iterator[tuple[str, float]]:
    first, heads = operands[0], node.attribute("num_heads", 1)
    if node.op_type.startswith("Skip") and 1 in operands:
        total = first.astype(float) + operands[1]
        squares = np.mean(np.square(total), -1)
        variance = squares if "Simplified" in node.op_type else total.var(-1)
        yield "the mean square", peak(squares)
        yield "the inverse deviation", peak((variance + max(node.attribute("epsilon", _EPSILON), 1e-30)) ** -0.5)
    elif node.op_type == "Attention" and 1 in operands:
        projected = first @ operands[1] + operands.get(2, 0)
        width = node.attribute("qkv_hidden_sizes", [projected.shape[-1] // 3])[0]
        queries, keys = projected[..., :width], projected[..., width : 2 * width]
        yield "the projection", peak(projected)
        yield "a score", _longest(queries, width // heads) * _longest(keys, width // heads)
    elif node.op_type.endswith("Attention"):
        # Without keys, the first input holds queries, keys and values.
        packed = 2 * node.attribute("kv_num_heads", 0) * (1 not in operands)
        size = first.shape[-1] // (heads + packed) if first.ndim == 3 else first.shape[-1]
        keys, past = operands.get(1, first), operands.get(3 if node.op_type == "GroupQueryAttention" else 6)
        yield "a score", _longest(first, size) * max(_longest(item, size) for item in (keys, past) if item is not None)


def _longest(vectors: Array, size: int) -> float:
    """The largest norm in any head. No product of two vectors is larger than that of their norms."""
    return peak(np.linalg.norm(vectors.reshape(-1, size).astype(float), axis=1))
