"""Decides what the constants above FP16's range are clamped to.

An attention mask of -65504 has no room left: adding a score of -16 makes it infinite. That does no harm until a whole
row is masked, and Softmax divides 0 by 0. A mask that is a little less extreme mends this, and needs no FP32.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mpsearch.analysis.reference import Reference
from mpsearch.backends.emulation.backend import Emulator
from mpsearch.cost.kernels import Kernels
from mpsearch.model.graph import Model
from mpsearch.model.magnitudes import peak
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import FORMATS, FP16
from mpsearch.similarity.comparer import Comparer

_WITH_ROOM = 49152.0
"""FP16 still moves in steps of 32 here, so the mask swallows the scores as 65504 does, and as FP32's own mask does."""


def clamp_with_room(model: Model, reference: Reference, comparer: Comparer, custom_ops: Sequence[Path]) -> float | None:
    """Returns a value below FP16's largest only if that keeps a padded sample finite which otherwise is not."""
    tops = (peak(model.constants[name]) for name in model.out_of_range(FP16))
    large = [top for top in tops if top > FORMATS[FP16].largest]
    padded = [index for index, variant in reference.variants.items() if variant.kind in ("padding", "empty row")]
    masked = [name for name, top in reference.peaks.items() if large and 2 * top.magnitude > min(large)]
    # Only the nodes that the mask passes through are tried, so that no other fault can hide this one.
    assignment = Assignment.of(model.mask(position for name in masked for position in model.touching.get(name, ())))
    if not padded or not assignment.precisions:
        return None

    def not_finite(clamp_to: float | None, indices: Sequence[int]) -> list[int]:
        run = Emulator(replace(model, clamp_to=clamp_to), Kernels(), custom_ops, on_demand=True).runner(assignment)
        rows = {index: comparer.finite_row(reference.outputs[index], reference.call(run, index)) for index in indices}
        return [index for index, row in rows.items() if not all(item.similarity for item in row.values())]

    with suppress(CandidateError):
        if (failing := not_finite(None, padded)) and not not_finite(_WITH_ROOM, failing):
            return _WITH_ROOM
    return None
