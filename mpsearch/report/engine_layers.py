"""Reads from TensorRT's engine inspector which format each layer really got, and which Q/DQ pairs did not fuse."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mpsearch.model.graph import Model
from mpsearch.model.placement import PRODUCTS
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import some
from mpsearch.records.formats import BF16, FP8, FP16, FP32, INT8, PRECISIONS, Precision

_SPELLINGS = {
    INT8: r"\bint8\b",
    FP8: r"\bfp8\b|e4m3",
    BF16: r"\b(bf16|bfloat16)\b",
    FP16: r"\b(fp16|half)\b",
    FP32: r"\b(fp32|float)\b",
}
"""The narrowest comes first. TensorRT's compilers and versions each have their own words."""
_NO_WORK = ("constant", "noop", "reformat", "shape_call", "signal", "wait")


@dataclass(frozen=True)
class EngineLayer:
    nodes: tuple[str, ...]
    """The ONNX nodes that were fused into it."""
    precision: Precision
    """The narrowest format that it reads."""


def read_layers(description: str) -> list[EngineLayer]:
    """Returns those that compute in a known format. An engine that was built without details has none."""
    with suppress(json.JSONDecodeError):
        return list(_layers(json.loads(description, strict=False).get("Layers", ())))
    return []


def _layers(entries: Sequence[Any]) -> Iterator[EngineLayer]:
    for entry in entries:
        if isinstance(entry, dict) and entry.get("LayerType", "").lower() not in _NO_WORK:
            operands = (*entry.get("Inputs", ()), entry.get("Weights", {}))
            types = " ".join(str(text) for item in operands for key, text in item.items() if "type" in key.lower())
            if precision := next((p for p, words in _SPELLINGS.items() if re.search(words, types.lower())), None):
                nodes = re.findall(r"\[ONNX Layer: (.*?)\](?=\W*(?:\[ONNX Layer: |$))", entry.get("Metadata", ""))
                yield EngineLayer(tuple(nodes), precision)


def about_engine(description: str | None, model: Model, assignment: Assignment) -> tuple[list[str], list[str]]:
    """Returns notes and warnings for the engine of an 8-bit assignment, and none for any other."""
    if description is None or not assignment.quantized.any():
        return [], []
    if not (layers := read_layers(description)):
        return [], ["The engine does not give the formats of its layers, so Q/DQ pairs that did not fuse go unseen."]
    counts, got = Counter(layer.precision for layer in layers), dict[str, set[Precision]]()
    for layer in layers:
        for name in layer.nodes:
            got.setdefault(name, set()).add(layer.precision)
    wanted = {
        node.name: PRECISIONS[code]
        for node, code, quantized in zip(model.nodes, assignment.codes, assignment.quantized, strict=True)
        if quantized and node.op_type in PRODUCTS
    }
    warnings = []
    if unfused := [name for name, precision in wanted.items() if precision not in got.get(name, [precision])]:
        warnings.append(
            f"TensorRT did not fuse the Q/DQ pairs of {some(unfused)}. These layers run in floats, with the rounding "
            "of 8 bits and none of their speed. Pin them with --fp16."
        )
    if unnamed := [name for name in wanted if name not in got]:
        warnings.append(f"No layer of the engine names {some(unnamed)}, so it is unknown whether their pairs fused.")
    shown = ", ".join(f"{counts[precision]:,} in {precision.name}" for precision in _SPELLINGS if precision in counts)
    return [f"The engine's layers, after fusion: {shown}."], warnings
