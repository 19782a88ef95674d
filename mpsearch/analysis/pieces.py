"""Reads from the graph how an output was put together: its concatenated pieces, its ranking and its rounding."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from mpsearch.model.graph import Model, Node
from mpsearch.records.arrays import Array
from mpsearch.records.signature import Outputs

_RESHAPES = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_KEEP_PLACES = frozenset({"Add", "Clip", "Div", "Max", "Min", "Mul", "Relu", "Round", "Sub", "Where"})
_MOVES = (_RESHAPES - {"Cast"}) | {"Concat", "DepthToSpace", "Expand", "Gather", "Resize", "Slice", "Transpose"}
_MOST_STEPS = 256
"""Nodes visited on the way back from one output."""


def piece_numbers(model: Model, output: str, tensors: Outputs) -> Array:
    """For each element of the output, the number of the concatenated piece that it comes from."""
    steps = itertools.count()

    def trace(name: str) -> Array:
        step, node, shape = next(steps), model.writer.get(name), tensors[name].shape
        reads = [read for read in node.reads if read in tensors] if node and step < _MOST_STEPS else []
        numbers: Array = np.broadcast_to(np.int16(step), shape)
        if not node or not reads:
            return numbers
        if node.op_type == "Concat":
            constants = {
                n: np.broadcast_to(np.int16(step), model.constants[n].shape) for n in node.reads if n not in reads
            }
            return np.concatenate(
                [trace(n) if n in reads else constants[n] for n in node.reads], node.attribute("axis")
            )
        if node.op_type in _KEEP_PLACES:
            whole = [read for read in reads if tensors[read].shape == shape and model.is_float(read)]
            return trace(whole[0]) if len(whole) == 1 else numbers
        if reads[0] != node.reads[0]:
            return numbers
        if node.op_type in _RESHAPES:
            return trace(reads[0]).reshape(shape)
        if node.op_type == "Transpose":
            return trace(reads[0]).transpose(node.attribute("perm"))
        if node.op_type == "Gather":
            indices = tensors.get(node.reads[1], model.constants.get(node.reads[1]))
            return np.asarray(trace(reads[0]).take(np.asarray(indices), node.attribute("axis", 0)))
        return numbers

    return trace(output)


def rankers(model: Model, output: str, sources: Mapping[str, list[str]]) -> Iterator[Node]:
    """The TopK nodes that the output is computed from, nearest first."""
    names, seen = [output], {output}
    for name in names:
        if (node := model.writer.get(name)) and node.op_type == "TopK":
            yield node
        names += [source for source in sources.get(name, ()) if source not in seen]
        seen.update(sources.get(name, ()))


def rounds_a_float(model: Model, output: str) -> bool:
    """Whether an integer output is a computed float cut to a narrow range, as pixels and audio are, and no label."""
    path, name = list[Node](), output
    while (node := model.writer.get(name)) and node.op_type in _MOVES | {"Cast", "Clip", "Round"}:
        path.append(node)
        name = node.reads[0]
    if node is not None and node.op_type == "QuantizeLinear":
        return True
    narrow = model.element_size(output) <= 2 or any(
        step and step.op_type in ("Clip", "Max", "Min") for step in (*path, node)
    )
    return narrow and node is not None and model.is_float(name)
