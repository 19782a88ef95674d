"""Lowering turns a model and an assignment into the format of every operand.

A tensor is stored in the format of its writer, and has one copy for each other format that a reader wants. Inputs
and outputs stay FP32, unless the model lists them as FP16. The rewrite, the emulator and the cost model all
take this from here. An 8-bit node counts as its float type; `pairs.py` says what its Q/DQ pairs do.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpsearch.model.graph import Model, Node
from mpsearch.model.operands import takes_any_type
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import FP16, FP32, PRECISIONS, Array, Precision

FIXED = -1
"""Stands for the deciding node of an operand that is always FP32."""
FIXED_FP16 = -2
_FIXED_CODES = np.array([PRECISIONS.index(FP16), PRECISIONS.index(FP32)], np.uint8)
"""Appended to an assignment's codes, these answer for the two."""


class Lowering:
    """Knows which node decides the format of each operand. `marks` are inner tensors to treat as outputs."""

    def __init__(self, model: Model, marks: Sequence[str] = ()) -> None:
        self.activations = tuple(
            n for n in dict.fromkeys([*model.touching, *model.fp16_io]) if n not in model.constants
        )
        ends = dict.fromkeys(model.fp16_io, FIXED_FP16)
        given = {name: FIXED_FP16 for name in ends if name not in model.writer}
        tensors = (*self.activations, *(name for name in model.touching if name in model.constants))
        self.tensor_index = {name: index for index, name in enumerate(tensors)}
        """Numbers the tensors whose format can vary, the activations first."""
        self.read_index: dict[tuple[int, int], int] = {}
        """Numbers their reads, by the reader's position and slot."""
        writers = [model.flexible_writer.get(name, given.get(name, FIXED)) for name in tensors]
        reads: list[tuple[int, int]] = []
        for node in model.nodes:
            for slot, name in enumerate(node.reads):
                if (tensor := self.tensor_index.get(name)) is not None:
                    self.read_index[node.position, slot] = len(reads)
                    reader = node.position if slot in node.flexible_reads else FIXED
                    reads.append((tensor, writers[tensor] if takes_any_type(node.proto) else reader))
        exported = (*model.outputs, *marks, *model.overridable)
        reads += [(self.tensor_index[name], ends.get(name, FIXED)) for name in exported if name in self.tensor_index]
        self.writers = np.array(writers, int)
        self.read_tensors, self.readers = np.array(reads, int).reshape(-1, 2).T

    def lower(self, assignment: Assignment) -> "Plan":
        codes = np.append(assignment.unquantized.array, _FIXED_CODES)
        stored, read = codes[self.writers], codes[self.readers]
        copies = np.zeros((len(stored), len(PRECISIONS)), bool)
        copies[self.read_tensors, read] = True
        # A constant has no writer, so it is stored in the first format that it is read in.
        stored[len(self.activations) :] = copies[len(self.activations) :].argmax(axis=1)
        copies[np.arange(len(stored)), stored] = False
        return Plan(self, stored, read, copies)


@dataclass(frozen=True, eq=False)
class Plan:
    """A lowered assignment. It gives FP32 for an operand that keeps the type that it has in the original."""

    lowering: Lowering
    stored: Array
    """The code of each tensor's format."""
    read: Array
    """The code of each read's format."""
    copies: Array
    """For each tensor and format, whether a copy is needed. The copy of an activation is a Cast."""

    def stored_as(self, name: str) -> Precision:
        index = self.lowering.tensor_index.get(name)
        return FP32 if index is None else PRECISIONS[self.stored[index]]

    def read_as(self, node: Node, slot: int) -> Precision:
        index = self.lowering.read_index.get((node.position, slot))
        return FP32 if index is None else PRECISIONS[self.read[index]]

    def copies_of(self, name: str) -> list[Precision]:
        index = self.lowering.tensor_index.get(name)
        return [] if index is None else list(itertools.compress(PRECISIONS, self.copies[index]))
