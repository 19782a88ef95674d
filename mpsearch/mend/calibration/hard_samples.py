"""Picks the few samples that test a trial the hardest, from all that stream past in calibration."""

from contextlib import suppress

import numpy as np

from mpsearch.backends.emulation.backend import Emulator
from mpsearch.cost.kernels import Kernels
from mpsearch.model.magnitudes import peak
from mpsearch.observe.observation import Observer
from mpsearch.observe.reference import Reference
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import FORMATS, FP16, Array, is_float
from mpsearch.records.signature import Outputs, Sample, Variant
from mpsearch.similarity.metrics import relative_l2

_MOST_LOUD = 4
_LOUDER = 1.01
_MOST_FRAGILE = 2
_FRAGILE = 3.0
"""A fragile sample has over this many times the median error."""


class LoudSamples:
    """Keeps those that come nearer to FP16's overflow than any of the reference."""

    def __init__(self, reference: Reference, headroom: float) -> None:
        least = FORMATS[FP16].largest / headroom
        self._bars = {name: max(top.magnitude, least) for name, top in reference.peaks.items()}
        self._kept: list[tuple[int, float, int, Sample]] = []

    def observe(self, number: int, sample: Sample, tensors: Outputs) -> None:
        ratios = (peak(tensors[name]) / self._bars[name] for name in self._bars.keys() & tensors.keys())
        if louder := [ratio for ratio in ratios if ratio > _LOUDER]:
            found = [*self._kept, (len(louder), max(louder), number, sample)]
            self._kept = sorted(found, key=lambda item: item[:2])[-_MOST_LOUD:]

    def variants(self) -> dict[int, Variant]:
        return {
            number: Variant(f"with the large values of sample {number}", "calibration", sample)
            for *_, number, sample in self._kept
        }


class FragileSamples:
    """Keeps those on which the model amplifies rounding the most.

    Near a tipping point, such as two attention scores that almost tie, the error of 8 bits jumps at random. That of a
    much finer rounding grows smoothly, and so shows the nearness. TF32 is used, since it cannot overflow.
    """

    def __init__(self, observer: Observer) -> None:
        emulator = Emulator(observer.model, Kernels(tf32=True), observer.custom_ops)
        self._run = emulator.runner(observer.model.all_fp32())
        self._errors: list[float] = []
        self._kept: list[tuple[float, int, Sample]] = []

    def observe(self, number: int, sample: Sample, tensors: Outputs) -> None:
        with suppress(CandidateError):
            error = max((_error(tensors[name], values) for name, values in self._run(sample).items()), default=0)
            self._errors.append(error)
            self._kept = sorted([*self._kept, (error, number, sample)], key=lambda item: item[0])[-_MOST_FRAGILE:]

    def variants(self) -> dict[int, Variant]:
        return {
            number: Variant(f"with the values of sample {number}, which amplify rounding", "fragile", sample)
            for error, number, sample in self._kept
            if error > _FRAGILE * np.median(self._errors)
        }


def _error(exact: Array, rounded: Array) -> float:
    if exact.shape != rounded.shape or not is_float(exact.dtype):
        return 0.0
    finite = np.isfinite(exact) & np.isfinite(rounded)
    return relative_l2(exact[finite].astype(float), rounded[finite].astype(float))
