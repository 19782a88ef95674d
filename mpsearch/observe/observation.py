"""What the FP32 model shows before any search: the reference with its variants, and what each output is."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mpsearch.backends.isolation.runtime import RuntimeSettings
from mpsearch.backends.protocol import Platform, temporary_backend
from mpsearch.data.dimensions import Dimensions
from mpsearch.data.shapes import shapes_of
from mpsearch.evidence.corners import Corners
from mpsearch.model.graph import Model
from mpsearch.model.inputs import input_specs
from mpsearch.observe.blindness import require_judgeable
from mpsearch.observe.caveats import caveats
from mpsearch.observe.outputs import read_outputs
from mpsearch.observe.reference import NoCpuReferenceError, Reference, Run, open_cpu, open_lean, with_variant
from mpsearch.records.errors import CandidateError, InputError, some
from mpsearch.records.formats import FORMATS, FP16, Array, is_float
from mpsearch.records.manifest import KINDS_VERSION, OutputKind
from mpsearch.records.reasons import Cause, Reason
from mpsearch.records.signature import ShapeProfile, Variant, annotated, extras_of
from mpsearch.similarity import Comparer
from mpsearch.similarity.metrics import UNPADDED

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Observation:
    reference: Reference
    comparer: Comparer
    """It knows what the outputs are."""
    warnings: tuple[str, ...]
    """What the samples and their variants do not cover."""
    extrapolated: dict[str, float]
    """The expected peaks at a corner that is too large to run, or on real text in place of made-up text."""
    extrapolated_to: str = "at --max-shapes"

    def peak(self, name: str) -> float:
        """Returns the largest magnitude that is seen or expected of a tensor; 0 if nothing is known."""
        seen = self.reference.peaks.get(name)
        return max(seen.magnitude if seen else 0.0, self.extrapolated.get(name, 0.0))

    def overflowing_beyond(self, model: Model, headroom: float) -> dict[int, Reason]:
        """Returns the nodes that overflow only by extrapolation, each with its reason."""
        return {
            position: Cause.EXTRAPOLATED_OVERFLOW(tensor=name, peak=expected, where=self.extrapolated_to)
            for name, expected in self.extrapolated.items()
            if expected * headroom > FORMATS[FP16].largest >= self.reference.peaks[name].magnitude * headroom
            for position in model.touching.get(name, ())
        }


@dataclass(frozen=True)
class Observer:
    """`run` gives true FP32 results. They include every inner tensor if it is `on_cpu`."""

    model: Model
    run: Run
    on_cpu: bool
    custom_ops: Sequence[Path]

    def observe(
        self,
        reference: Reference,
        comparer: Comparer,
        profiles: Sequence[ShapeProfile],
        *,
        kinds: Mapping[str, OutputKind] | None = None,
        also: Sequence[Variant] = (),
    ) -> Observation:
        """Adds `also` and the profiles' corners. Outputs that have no current kind are read."""
        model = self.model
        require_judgeable(reference, comparer)
        warnings = [*coverage_warnings(reference, comparer.metrics), *caveats(model, reference, comparer)]
        for variant in also:
            try:
                reference = with_variant(model, reference, variant, self.run, comparer)
            except CandidateError as error:
                log.debug("The FP32 model takes no input %s: %s", variant.label, error)
        dimensions = Dimensions(input_specs(model), [shapes_of(sample) for sample in reference.samples])
        corners = Corners(model, dimensions, reference.padding, comparer, self.run, self._open_lean)
        reference = corners.added_to(reference, profiles)
        known = {name: kind for name, kind in (kinds or {}).items() if kind.version == KINDS_VERSION}
        known |= read_outputs(model, [name for name in comparer.automatic if name not in known], reference, self.run)
        warnings += _without_positions(comparer := comparer.knowing(known))
        return Observation(reference, comparer, (*warnings, *corners.unchecked), corners.extrapolated)

    def _open_lean(self) -> Run:
        return open_lean(self.model, self.custom_ops) if self.on_cpu else self.run


@contextmanager
def open_observer(model: Model, platform: Platform, settings: RuntimeSettings) -> Iterator[Observer]:
    """True FP32 results come from the CPU. For a model that needs plugins, they come from an engine without TF32."""
    try:
        on_cpu = open_cpu(model, settings.custom_ops)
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


def _without_positions(comparer: Comparer) -> Iterator[str]:
    asked = [name for name, metric in comparer.metrics.items() if metric == UNPADDED]
    if asked and not any(comparer.kinds[name].positions for name in asked):
        yield f"The metric {UNPADDED} found no padded positions in {some(asked)}, so all elements count."


def padded_variants(reference: Reference) -> list[Variant]:
    """Returns the sample on which the most tensors peak, padded in other ways."""
    if (index := reference.loudest()) is None:
        return []
    variants = reference.padding.variants(loudest := reference.samples[index])
    return [replace(item, sample=annotated(item.sample, extras_of(loudest))) for item in variants]


def coverage_warnings(reference: Reference, outputs: Iterable[str]) -> Iterator[str]:
    samples, results = reference.samples[: reference.given], reference.outputs[: reference.given]
    markers = {item.name for items in (reference.padding.masks, reference.padding.lengths) for item in items}
    tables = [name for name in samples[0] if any(sample[name].size != 1 for sample in samples)]
    data = [name for name in tables if name not in markers] or tables or list(samples[0])
    blank = [index for index, sample in enumerate(samples) if data and all(_is_blank(sample[name]) for name in data)]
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
