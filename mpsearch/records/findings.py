"""What localization found: the faults, and the evidence that later stages plan and explain with."""

from typing import Literal

from mpsearch.records.base import PackedAssignment, PackedFloats, Record
from mpsearch.records.formats import FP16, Precision
from mpsearch.records.reasons import Cause, Reason

FaultKind = Literal["overflow", "underflow", "constant_range", "rounding", "fusion"]


class Fault(Record):
    """Connected nodes that need FP32."""

    kind: FaultKind
    nodes: tuple[int, ...]
    """Positions in `Model.nodes`."""
    reason: str

    @property
    def typed_reason(self) -> Reason:
        return Reason(Cause[self.kind.upper()], self.reason)


class Findings(Record):
    """What localization found for one move."""

    precision: Precision = FP16
    """The format that the move leads to."""
    faults: tuple[Fault, ...]
    in_range: PackedAssignment
    """The largest move that leaves every harmful value inside the range of the format."""
    fastest: PackedAssignment
    """The part of `in_range` that pays for its Casts."""
    answer: PackedAssignment
    """The fastest assignment known to qualify by emulation."""
    site_noise: PackedFloats
    """The squared error that each rounding site adds."""
    screen: tuple[int, ...]
    """The hard samples that candidates are tried on first."""
    evaluations: int
    """How many assignments were emulated on the way."""
    floors: dict[str, float]
    """The floors that `answer` was found for."""
    complete: bool
    """False if time ran out; the next run then starts again."""


class Profile(Record):
    """Per node: its work at the opt shapes, and the largest magnitude that it wrote (0 if not seen)."""

    multiply_adds: PackedFloats
    activations: PackedFloats
    peaks: PackedFloats
