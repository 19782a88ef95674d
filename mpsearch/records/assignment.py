"""An assignment: the precision of every node of a normalised model."""

import base64
import hashlib
import zlib
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
"""A flag per node, in the order of `Model.nodes`."""

FP16_MAX = 65504.0
FP16_MIN_NORMAL = 2.0**-14
FP16_MIN = 2.0**-24


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"


@dataclass(frozen=True)
class Assignment:
    """Which nodes run in FP16, as packed bits. Only the all-FP16 baseline leaves constants unsaturated."""

    bits: bytes
    size: int
    saturate: bool = True

    @classmethod
    def of(cls, fp16: Mask, saturate: bool = True) -> Self:
        return cls(np.packbits(fp16).tobytes(), len(fp16), saturate)

    @property
    def fp16(self) -> Mask:
        return np.unpackbits(np.frombuffer(self.bits, np.uint8), count=self.size).astype(bool)

    @property
    def key(self) -> str:
        """A short name, fit for a file."""
        return hashlib.sha256(self.bits + bytes([self.saturate])).hexdigest()[:16]

    def encode(self) -> str:
        """The form that studies store."""
        rounding = "saturate" if self.saturate else "plain"
        return f"{self.size}:{rounding}:{base64.b64encode(zlib.compress(self.bits)).decode()}"

    @classmethod
    def decode(cls, text: str) -> Self:
        size, rounding, packed = text.split(":")
        return cls(zlib.decompress(base64.b64decode(packed)), int(size), rounding == "saturate")
