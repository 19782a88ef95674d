"""Selects nodes as `--fp32` and `--fp16` name them."""

import fnmatch
import re
from collections.abc import Sequence

from mpsearch.model.graph import Model, Node
from mpsearch.records.errors import InputError, some, suggestion
from mpsearch.records.formats import FP16, FP32, Mask


def select_nodes(model: Model, pattern: str) -> list[Node]:
    """The nodes of that name; else of that op type; else in that index range (end excluded); else by glob."""
    if pattern in model.by_name:
        return [model.by_name[pattern]]
    if of_type := [node for node in model.nodes if node.op_type == pattern]:
        return of_type
    if bounds := re.fullmatch(r"(\d*):(\d*)", pattern):
        start, end = int(bounds[1] or 0), float(bounds[2] or "inf")
        return [node for node in model.nodes if start <= node.index < end]
    if matched := [node for node in model.nodes if fnmatch.fnmatchcase(node.name, pattern)]:
        return matched
    parts = [select_nodes(model, part.strip()) for part in pattern.split(",")] if "," in pattern else [[]]
    return [node for part in parts for node in part] if all(parts) else []


def resolve_pins(model: Model, fp32: Sequence[str], fp16: Sequence[str]) -> tuple[Mask, Mask]:
    """The flexible nodes pinned to FP32, and those pinned to FP16."""
    masks = {FP32: model.mask(), FP16: model.mask()}
    for precision, patterns in ((FP32, fp32), (FP16, fp16)):
        for pattern in patterns:
            nodes = select_nodes(model, pattern)
            layers = [node for node in nodes if node.is_layer]
            if not layers:
                known = [*{node.op_type for node in model.nodes}, *model.by_name]
                hint = "" if nodes else suggestion(pattern, known[:5000])
                raise InputError(
                    f"--{precision} '{pattern}' matches no node that computes in floats.{hint} "
                    "`mpsearch inspect MODEL --nodes 0:100` lists nodes."
                )
            if not any(node.flexible or node.fixed is precision for node in layers):
                raise InputError(f"--{precision} '{pattern}' cannot hold: '{layers[0].name}': {layers[0].lock}.")
            masks[precision] |= model.mask(node.position for node in layers if node.flexible)
    if both := [node.name for node in model.nodes if masks[FP32][node.position] and masks[FP16][node.position]]:
        raise InputError(f"--fp32 and --fp16 both match {some(both)}. Narrow one of them.")
    return masks[FP32], masks[FP16]
