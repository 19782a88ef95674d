"""What each Q/DQ pair of an assignment does to its operand. The rewrite and the emulator both take this from here."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpsearch.model.graph import Model, Node
from mpsearch.model.placement import PRODUCTS, channel_axis, smoothing_axis
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import FORMATS, FP16, FP32, Array, Precision, quantized_among
from mpsearch.records.manifest import Scale


@dataclass(frozen=True, eq=False)
class Pair:
    model: Model
    node: Node
    slot: int
    precision: Precision
    float_type: Precision

    @property
    def tensor(self) -> str:
        return self.node.reads[self.slot]

    @property
    def is_weight(self) -> bool:
        return self.tensor in self.model.constants

    @property
    def recorded(self) -> Scale | None:
        """A weight has a recorded scale only if that was fitted, or came with the model."""
        return self._scales.get(self.slot)

    @property
    def smoothing(self) -> tuple[float, ...]:
        """The factors that the first input is multiplied by, and the weight divided by."""
        return self._scales[0].smoothing if 0 in self._scales else ()

    @property
    def factors(self) -> Array:
        """`smoothing` in the float type, shaped to broadcast against the first input."""
        window = self.model.constants[self.node.reads[1]].ndim - 2
        return FORMATS[self.float_type].convert(np.reshape(self.smoothing, (-1, *[1] * window)))

    @cached_property
    def axis(self) -> int | None:
        whole = self.recorded and not isinstance(self.recorded.scale, tuple)
        return None if whole else channel_axis(self.model, self.node, self.slot)

    @cached_property
    def scale(self) -> Array:
        """A normal number of the float type, as FP32: one, or one for each channel along `axis`."""
        floats, largest = FORMATS[self.float_type], FORMATS[self.precision].largest
        if self.recorded:
            wanted = np.array(self.recorded.scale)
        else:
            wanted = np.abs(weight := self.smoothed_weight()).max(self._other_axes(weight), initial=0) / largest
        # TensorRT refuses a scale that underflows, and the largest code must not overflow.
        most = floats.largest / (largest + 1) * (1 - float(floats.limits.eps))
        return floats.rounded(np.clip(wanted, float(floats.limits.smallest_normal), most))

    @property
    def key(self) -> object:
        """Readers with the same key share one pair."""
        given = self.recorded.scale if self.recorded else None
        return self.tensor, self.precision, self.float_type, self.axis, given, self.smoothing

    def weight(self) -> Array:
        """Returns in FP32 the weight as it leaves the pair. Sending that through the pair again changes nothing."""
        weight = self.smoothed_weight()
        return FORMATS[self.precision].dequantized(weight, np.expand_dims(self.scale, self._other_axes(weight)))

    @property
    def _scales(self) -> dict[int, Scale]:
        return self.model.scales_of[self.precision][self.node.position]

    def smoothed_weight(self) -> Array:
        weight, axis = self.model.constants[self.tensor], smoothing_axis(self.model, self.node)
        if axis is None or not self.smoothing:
            return weight
        return np.asarray(weight / np.expand_dims(self.factors.astype(np.float32), 1 - axis))

    def _other_axes(self, weight: Array) -> tuple[int, ...]:
        return tuple(axis for axis in range(weight.ndim) if axis != self.axis)


def slots_of(model: Model, position: int, precision: Precision) -> list[int]:
    """Returns the inputs of a node with scales that have a pair in this format."""
    return [0, 1] if model.nodes[position].op_type in PRODUCTS else list(model.scales_of[precision][position])


def pairs_of(model: Model, assignment: Assignment) -> list[Pair]:
    wide = assignment.wide
    return [
        Pair(model, model.nodes[position], slot, precision, FP32 if wide[position] else FP16)
        for precision in quantized_among(assignment.precisions)
        for position in np.flatnonzero(assignment.where(precision)).tolist()
        for slot in slots_of(model, position, precision)
    ]
