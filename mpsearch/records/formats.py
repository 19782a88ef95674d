"""Number formats, and the types of arrays. All that mpsearch knows of a format, but for its speed, is its row here."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mpsearch.records.errors import InputError

Array = NDArray[Any]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
"""A mask has a flag per node, in the order of `Model.nodes`."""


class Precision(StrEnum):
    """The name of a format, as flags and manifests spell it."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    FP8 = "fp8"


@dataclass(frozen=True)
class Format:
    """The range and the rounding of a format follow from its NumPy type."""

    dtype: np.dtype[Any]
    onnx_type: int
    least_capability: float = 0.0
    """The compute capability from which NVIDIA cards have it."""
    missing_backends: tuple[str, ...] = ()
    refused_op_types: tuple[str, ...] = ()
    """ONNX allows these operators in this format, but TensorRT does not build them."""
    pair_opset: int | None = None
    """For a format that needs a scale, the first opset whose QuantizeLinear has it, with a scale per channel."""

    @cached_property
    def limits(self) -> Any:
        return ml_dtypes.finfo(self.dtype)  # type: ignore[no-untyped-call]

    @property
    def largest(self) -> float:
        return float((np.iinfo(self.dtype) if self.dtype.kind == "i" else self.limits).max)

    @property
    def smallest(self) -> float:
        """The smallest magnitude above zero."""
        return float(self.limits.smallest_subnormal)

    def convert(self, values: Array, saturate: bool = False) -> Array:
        """Converts to this format. With `saturate`, a finite value stays finite and a non-zero one stays non-zero."""
        if saturate:
            clamped = np.copysign(np.clip(np.abs(values), self.smallest, self.largest), values)
            values = np.where(np.isfinite(values) & (values != 0), clamped, values)
        with np.errstate(over="ignore"):
            return np.asarray(values).astype(self.dtype)

    def rounded(self, values: Array) -> Array:
        """Returns in FP32 the values that this format would hold."""
        return self.convert(values).astype(np.float32)

    def dequantized(self, values: Array, scale: Array) -> Array:
        """Returns in FP32 what QuantizeLinear and then DequantizeLinear make of the values."""
        if self.dtype.kind == "i":
            codes = np.rint(np.clip(values / scale, -self.largest - 1, self.largest))
        else:
            codes = self.rounded(np.clip(values / scale, -self.largest, self.largest))
        return np.asarray(codes * scale, np.float32)


FP32, FP16, BF16, INT8, FP8 = Precision.FP32, Precision.FP16, Precision.BF16, Precision.INT8, Precision.FP8
FORMATS = {
    FP32: Format(np.dtype(np.float32), onnx_type=1),
    FP16: Format(np.dtype(np.float16), onnx_type=10),
    BF16: Format(
        np.dtype(ml_dtypes.bfloat16),
        onnx_type=16,
        least_capability=8.0,
        missing_backends=("webgpu",),
        refused_op_types=("ConvTranspose", "GlobalLpPool", "GRU", "HardSwish", "LpNormalization", "LpPool", "Mish"),
    ),
    INT8: Format(np.dtype(np.int8), onnx_type=3, least_capability=7.5, pair_opset=13),
    FP8: Format(
        np.dtype(ml_dtypes.float8_e4m3fn),
        onnx_type=17,
        least_capability=8.9,
        missing_backends=("cuda", "webgpu"),
        pair_opset=19,
    ),
}
PRECISIONS = tuple(FORMATS)
"""In arrays, a format's code is its place here. FP32 has the code 0, and the others are called narrow."""
QUANTIZED = tuple(precision for precision in PRECISIONS if FORMATS[precision].pair_opset)
"""A node in one of these formats keeps a float type, and reads its operands through Q/DQ pairs."""
FLOATS = tuple(precision for precision in PRECISIONS if precision not in QUANTIZED)
DEFAULT_PRECISIONS = (FP32, FP16)
SPLITTER = 2.0**13 + 1
"""With s = x * SPLITTER, s - (s - x) is x with the 10 mantissa bits of FP16 and TF32 (Veltkamp's splitting)."""


def round_to_tf32(values: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = values * np.float32(SPLITTER)
        rounded: Array = np.where(np.isfinite(scaled), scaled - (scaled - values), values)
    return rounded


def precision_named(name: str) -> Precision:
    if name not in FORMATS:
        raise InputError(f"'{name}' is not a precision. Use one of {', '.join(PRECISIONS)}.")
    return Precision(name)


def label(*precisions: Precision) -> str:
    """Names the narrow ones among these formats for a sentence."""
    return " or ".join(precision.name for precision in precisions if precision is not FP32)


def quantized_among(precisions: Iterable[Precision]) -> tuple[Precision, ...]:
    return tuple(precision for precision in precisions if precision in QUANTIZED)


def is_float(dtype: np.dtype[Any]) -> bool:
    """Tells floats from other types. NumPy gives BF16 and FP8 the kind `V`, so the kind alone does not."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def format_version(precisions: Iterable[Precision], *extensions: object) -> Literal[1, 2]:
    """Returns the lowest version of a manifest. `extensions` are what version 1 lacks, true where used."""
    return 1 if set(precisions) <= set(DEFAULT_PRECISIONS) and not any(extensions) else 2
