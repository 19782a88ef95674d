"""Finds which outputs have a result for each position that a mask or a length may pad."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mpsearch.data.padding import LEAST_LENGTH, LengthInput, MaskInput, Padding
from mpsearch.observe.reference import Run
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import Array
from mpsearch.records.manifest import Positions
from mpsearch.records.signature import Sample

_SAME = 1e-4
"""A change of this share of an output's largest one may be FP32's rounding, or leak through a mask of -1e4."""


def find_positions(padding: Padding, run: Run, samples: Sequence[Sample], names: Sequence[str]) -> dict[str, Positions]:
    """Pads some positions, and changes what the inputs hold there. An output must change there, and nowhere else.

    Sizes alone would not do: a pooled embedding may be as wide as its text is long, and so may an answer.
    """
    found: dict[str, Positions] = {}
    markers: list[MaskInput | LengthInput] = [*padding.masks, *padding.lengths]
    for marker in markers:
        if pair := next(filter(None, (_pair(padding, marker, sample) for sample in samples)), None):
            hidden, *both = pair
            with suppress(CandidateError):
                before, after = ({name: outputs[name] for name in names} for outputs in map(run, both))
                for name in names:
                    if (axis := _axis_that_changes(before[name], after[name], hidden)) is not None:
                        found.setdefault(name, Positions(marker=marker.name, axis=axis))
    return found


def _pair(padding: Padding, marker: MaskInput | LengthInput, given: Sample) -> tuple[Array, Sample, Sample] | None:
    """Returns the padded positions, and two samples that differ only in what these hold."""
    size = given[marker.name if isinstance(marker, MaskInput) else marker.of].shape[marker.axis]
    if size < LEAST_LENGTH:
        return None
    sample, places = padding.unpadded(given), np.arange(size)
    if isinstance(marker, MaskInput):
        # Used positions follow, so that an input which is merely causal does not pass for a masked one.
        hidden, along = (places > 0) & (places <= size // 2), padding.companions(sample, size)
        sample[marker.name] = sample[marker.name].copy()
        np.moveaxis(sample[marker.name], marker.axis, 0)[hidden] = marker.padded
    else:
        hidden, along = places >= size // 2, [(marker.of, marker.axis)]
        sample[marker.name] = np.full_like(sample[marker.name], size // 2)
    changed = {name: sample[name].take(places - hidden, axis) for name, axis in along}
    if all(np.array_equal(array, sample[name]) for name, array in changed.items()):
        return None
    return hidden, sample, sample | changed


def _axis_that_changes(before: Array, after: Array, hidden: Array) -> int | None:
    if before.shape != after.shape or before.dtype.kind not in "biuf":
        return None
    change = np.abs(np.subtract(after, before, out=np.zeros(before.shape), where=after != before, dtype=float))
    for axis in (axis for axis, size in enumerate(before.shape) if size == len(hidden)):
        if change.compress(~hidden, axis).max(initial=0) < _SAME * change.max(initial=0):
            return axis
    return None
