"""An assignment gives every node a format and an accumulator. A move takes some nodes of one to a narrower format."""

import base64
import hashlib
import zlib
from dataclasses import dataclass, replace

import numpy as np

from mpsearch.records.formats import FP16, FP32, PRECISIONS, QUANTIZED, Array, Mask, Precision

_WIDE = "wide"
_QUANTIZED_CODES = [PRECISIONS.index(precision) for precision in QUANTIZED]


@dataclass(frozen=True)
class Assignment:
    codes: bytes
    """The code of each node's format. A node that has no choice counts as FP32."""
    saturate: bool = True
    """Whether constants are clamped to their format's range. Only the all-FP16 baseline does without."""
    wide_flags: bytes = b""
    """A byte per node for `wide`, or none at all if no node is."""

    @classmethod
    def of(cls, nodes: Mask, saturate: bool = True, precision: Precision = FP16) -> "Assignment":
        """Puts `nodes` in one narrow format, and all others in FP32."""
        return cls(bytes(len(nodes)), saturate).with_precision(nodes, precision)

    @property
    def array(self) -> Array:
        return np.frombuffer(self.codes, np.uint8)

    @property
    def narrowed(self) -> Mask:
        return self.array.astype(bool)

    @property
    def wide(self) -> Mask:
        """The 16-bit nodes that have an FP32 accumulator, and the 8-bit nodes whose float type is FP32, not FP16."""
        return np.frombuffer(self.wide_flags or bytes(len(self.codes)), bool)

    @property
    def quantized(self) -> Mask:
        return np.isin(self.array, _QUANTIZED_CODES)

    @property
    def unquantized(self) -> "Assignment":
        """The assignment without its Q/DQ pairs, in which each 8-bit node has its float type."""
        if not any(code in self.codes for code in _QUANTIZED_CODES):
            return self
        nodes = self.quantized
        return self.with_precision(nodes, FP16).with_precision(nodes & self.wide, FP32)

    def with_pairs(self, nodes: Mask, precision: Precision) -> "Assignment":
        """Puts FP32 and FP16 nodes in an 8-bit format. Each keeps its float type."""
        return self.with_precision(nodes, precision).with_wide((self.wide & ~nodes) | (nodes & ~self.narrowed))

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """The narrow formats that it uses."""
        return tuple(precision for code, precision in enumerate(PRECISIONS) if code and code in self.codes)

    def where(self, precision: Precision) -> Mask:
        nodes: Mask = self.array == PRECISIONS.index(precision)
        return nodes

    def with_precision(self, nodes: Mask, precision: Precision) -> "Assignment":
        codes = np.where(nodes, np.uint8(PRECISIONS.index(precision)), self.array).tobytes()
        return Assignment(codes, self.saturate).with_wide(self.wide & ~nodes)

    def with_wide(self, nodes: Mask) -> "Assignment":
        """Gives an FP32 accumulator to the narrow ones among `nodes`, and to no others."""
        wide = nodes & self.narrowed
        return replace(self, wide_flags=wide.tobytes() if wide.any() else b"")

    def only(self, nodes: Mask) -> "Assignment":
        """Keeps the formats of `nodes`, and puts all others in FP32."""
        return self.with_precision(~nodes, FP32)

    @property
    def key(self) -> str:
        """A short name that is fit for a file."""
        packed = b"".join(name.encode() + bits for name, bits in self._bits().items())
        return hashlib.sha256(packed + bytes([self.saturate])).hexdigest()[:16]

    def encode(self) -> str:
        """Returns the form that studies store: the size, the rounding, and a bit per node for each field."""
        fields = (name + base64.b64encode(zlib.compress(bits)).decode() for name, bits in self._bits().items())
        return ":".join([str(len(self.codes)), "saturate" if self.saturate else "plain", *fields])

    @classmethod
    def decode(cls, text: str) -> "Assignment":
        size, rounding, *fields = text.split(":")
        assignment = cls(bytes(int(size)), rounding == "saturate")
        for name, _, packed in (item.rpartition(" ") for item in fields):
            bits = np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.uint8)
            nodes = np.unpackbits(bits, count=int(size)) > 0
            if name == _WIDE:
                assignment = assignment.with_wide(nodes)
            else:
                assignment = assignment.with_precision(nodes, Precision(name or FP16))
        return assignment

    def _bits(self) -> dict[str, bytes]:
        """FP16 comes first, always and with no name, as version 1 of studies has it."""
        names = {FP16: ""} | {precision: f"{precision} " for precision in self.precisions if precision is not FP16}
        masks = {name: self.where(precision) for precision, name in names.items()}
        masks |= {f"{_WIDE} ": self.wide} if self.wide_flags else {}
        return {name: np.packbits(mask).tobytes() for name, mask in masks.items()}


@dataclass(frozen=True, eq=False)
class Move:
    """Each node of `base` either stays or moves to `target`. So a mask says all, and a search stays binary.

    FP32 nodes move to any format, and FP16 nodes to 8 bits too.
    """

    base: Assignment
    target: Precision
    wide: Mask
    """The nodes that are `Assignment.wide` once they have moved."""

    @classmethod
    def of(cls, base: Assignment, target: Precision, accumulators: Mask) -> "Move":
        """A node that moves to 8 bits keeps its float type. Others get the FP32 `accumulators`."""
        return cls(base, target, base.where(FP32) if target in QUANTIZED else accumulators)

    @property
    def quantizes(self) -> bool:
        return self.target in QUANTIZED

    @property
    def movable(self) -> Mask:
        return self.base.where(FP32) | (self.base.where(FP16) & self.quantizes)

    def apply(self, moved: Mask) -> Assignment:
        return self.base.with_precision(moved, self.target).with_wide(np.where(moved, self.wide, self.base.wide))

    def alone(self, moved: Mask) -> Assignment:
        """Returns the moved nodes with all others in FP32, where no other fault can hide theirs."""
        return Assignment.of(moved, precision=self.target).with_wide(self.wide)

    def moved(self, assignment: Assignment) -> Mask:
        return assignment.where(self.target)

    def reaches(self, assignment: Assignment) -> bool:
        """Tells whether `assignment` differs from the base only by this move."""
        return self.apply(self.moved(assignment)) == replace(assignment, saturate=True)

    def starts_where(self, assignment: Assignment) -> bool:
        """Tells whether `assignment` comes from this base, whatever accumulators its moved nodes have."""
        return self.reaches(assignment) if self.quantizes else assignment.only(~self.moved(assignment)) == self.base
