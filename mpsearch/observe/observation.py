"""Runs the model in true FP32, and says what its samples leave open."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mpsearch.backends.isolation.runtime import RuntimeSettings
from mpsearch.backends.protocol import Platform, temporary_backend
from mpsearch.model.graph import Model
from mpsearch.observe.reference import NoCpuReferenceError, Reference, Run, open_cpu, open_lean
from mpsearch.records.errors import CandidateError, InputError, some
from mpsearch.records.formats import FORMATS, FP16, Array, is_float
from mpsearch.records.reasons import Cause, Reason

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extrapolation:
    """The expected peaks at a corner that is too large to run, or on real text in place of made-up text."""

    peaks: dict[str, float]
    where: str = "at --max-shapes"

    def peak(self, reference: Reference, name: str) -> float:
        """Returns the largest magnitude that is seen or expected of a tensor; 0 if nothing is known."""
        return max(seen.magnitude if (seen := reference.peaks.get(name)) else 0.0, self.peaks.get(name, 0.0))

    def overflowing(self, model: Model, reference: Reference, headroom: float) -> dict[int, Reason]:
        """Returns the nodes that overflow only by extrapolation, each with its reason."""
        return {
            position: Cause.EXTRAPOLATED_OVERFLOW(tensor=name, peak=expected, where=self.where)
            for name, expected in self.peaks.items()
            if expected * headroom > FORMATS[FP16].largest >= reference.peaks[name].magnitude * headroom
            for position in model.touching.get(name, ())
        }


@dataclass(frozen=True)
class Observer:
    """`run` gives true FP32 results. They include every inner tensor if it is `on_cpu`."""

    model: Model
    run: Run
    on_cpu: bool
    custom_ops: Sequence[Path]

    def open_lean(self) -> Run:
        return open_lean(self.model, self.custom_ops) if self.on_cpu else self.run


@contextmanager
def open_observer(
    model: Model, platform: Platform, settings: RuntimeSettings, every_tensor: bool = True
) -> Iterator[Observer]:
    """True FP32 results come from the CPU. For a model that needs plugins, they come from an engine without TF32."""
    try:
        on_cpu = open_cpu(model, settings.custom_ops, every_tensor)
    except NoCpuReferenceError as error:
        if platform.environment.similarity_source == "emulated":
            raise
        refusal = error
    else:
        yield Observer(model, on_cpu, True, settings.custom_ops)
        return
    exact = replace(settings, build=settings.build.model_copy(update={"tf32": False}), timing_cache=None)
    with temporary_backend(replace(model, fp16_io=()), platform, exact) as backend:
        try:
            engine = backend.build(model.all_fp32())
        except CandidateError as error:
            raise InputError(f"{refusal} The {platform.environment.backend} backend cannot either: {error}") from None
        log.warning("ONNX Runtime cannot run this model on the CPU, so the FP32 engine is the reference.")
        yield Observer(model, engine.run, False, settings.custom_ops)


def coverage_warnings(reference: Reference, outputs: Iterable[str]) -> Iterator[str]:
    samples, results = [case.sample for case in reference.samples], [case.outputs for case in reference.samples]
    markers = {item.name for items in (reference.padding.masks, reference.padding.lengths) for item in items}
    tables = [name for name in samples[0] if any(sample[name].size != 1 for sample in samples)]
    data = [name for name in tables if name not in markers] or tables or list(samples[0])
    blank = [case.label for case in reference.samples if data and all(_is_blank(case.sample[name]) for name in data)]
    if len(blank) == len(samples):
        yield "Every sample is all zero, constant or empty, so the samples test nothing. Pass real ones with --data."
        return
    if blank:
        yield f"{len(blank)} of {len(samples)} samples are all zero, constant or empty, and test little: {some(blank)}."
    for name in data:
        if is_float(samples[0][name].dtype) and not any(sample[name].any() for sample in samples):
            yield f"The input '{name}' is all zero or empty in every sample, so other values of it are untested."
    for name in outputs:
        if all(not item[name].size or (item[name].size > 1 and not item[name].astype(bool).any()) for item in results):
            yield f"The output '{name}' is all zero or empty on every sample, so the samples test nothing of it."


def _is_blank(array: Array) -> bool:
    return not array.astype(bool).any() or (array.size > 1 and bool((array == array.flat[0]).all()))
