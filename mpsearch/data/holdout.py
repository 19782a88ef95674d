"""Splits a stream of samples into those that set the 8-bit scales and those that score them."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mpsearch.records.errors import InputError
from mpsearch.records.signature import Sample

FEWEST_SAMPLES = 16
_FEWEST_SCORING, _MOST_SCORING = 8, 32
Stream = Callable[[], Iterable[tuple[str, Sample]]]
"""Reads all samples again, each with its name."""


def digest(samples: Sequence[Sample]) -> str:
    """Hashes the values as the model gets them, so that the hash does not depend on the files' form."""
    found = hashlib.sha256()
    for sample in samples:
        for name, array in sample.items():
            found.update(f"{name} {array.dtype.name} {array.shape}".encode())
            found.update(repr(array.tolist()).encode() if array.dtype.hasobject else np.ravel(array).view("u1").data)
    return found.hexdigest()


@dataclass(frozen=True)
class Holdout:
    """The scoring samples are those with the lowest hashes, so the order of the files biases neither part."""

    stream: Stream
    scoring: list[Sample]
    names: tuple[str, ...]
    numbers: tuple[int, ...]
    """The place of each scoring sample among all."""
    outlines: list[Sample]
    """Every sample, with only the shapes of its large arrays."""
    calibrating: int
    sha256: str

    def calibration(self) -> Iterator[tuple[int, Sample]]:
        """Yields each sample that does not score, with its place among all."""
        scoring = {digest([sample]) for sample in self.scoring}
        return ((number, sample) for number, (_, sample) in enumerate(self.stream()) if digest([sample]) not in scoring)


def hold_out(stream: Stream, for_task: bool) -> Holdout:
    """A task's figure needs many samples, and gets half. Otherwise memory does not grow with their number."""
    kept: dict[str, tuple[int, str, Sample]] = {}
    digests, outlines = [], []
    for number, (name, sample) in enumerate(stream()):
        digests.append(key := digest([sample]))
        outlines.append({input_name: _outline(array) for input_name, array in sample.items()})
        if key not in kept:
            # A view would keep its whole file in memory.
            kept[key] = number, name, copy.deepcopy(sample)
        if not for_task and len(kept) > _MOST_SCORING:
            del kept[max(kept)]
    if (count := len(set(digests))) < FEWEST_SAMPLES:
        batched = count == 1 and all(array.shape[:1] >= (FEWEST_SAMPLES,) for array in outlines[0].values())
        raise InputError(
            f"8-bit formats need at least {FEWEST_SAMPLES} different samples, and --data has {count}: "
            f"{FEWEST_SAMPLES - _FEWEST_SCORING} to set the scales and {_FEWEST_SCORING} others to score them. "
            + (
                "To make each row of a batch a sample, save array[:, None]."
                if batched
                else "Several hundred are usual."
            )
        )
    size = count // 2 if for_task else int(np.clip(count // 4, _FEWEST_SCORING, _MOST_SCORING))
    chosen = set(sorted(kept)[:size])
    numbers, names, scoring = zip(*(item for key, item in kept.items() if key in chosen), strict=True)
    calibrating = sum(key not in chosen for key in digests)
    whole = hashlib.sha256("".join(digests).encode()).hexdigest()
    return Holdout(stream, list(scoring), names, numbers, outlines, calibrating, whole)


def _outline(array: np.ndarray) -> np.ndarray:
    """Short vectors are kept, since they may be shapes."""
    return array.copy() if array.ndim <= 1 and array.size <= 64 else np.broadcast_to(np.int8(0), array.shape)
