"""Where the 8-bit scales of a search come from: its samples, a calibration cache, or the model's own pairs."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from mpsearch.backends.onnxruntime.cpu import CpuSession, fed_weights
from mpsearch.data.calibration_cache import read_cache
from mpsearch.mend.calibration.scales import Calibrator, GivenRanges
from mpsearch.model.graph import Model
from mpsearch.model.own_pairs import without_pairs
from mpsearch.model.placement import calibrated_reads, scale_families
from mpsearch.observe.reference import Case, Reference, Run, fp32_must_run, is_same
from mpsearch.records.errors import CandidateError, InputError, some
from mpsearch.records.formats import FORMATS, FP16, FP32, INT8, quantized_among
from mpsearch.records.manifest import Scale
from mpsearch.records.options import Options
from mpsearch.records.signature import CaseInput, Outputs
from mpsearch.rewrite.opset import opset_for, with_opset
from mpsearch.system.progress import Progress

_PADDED_SAMPLES = 4
"""So many samples are also padded in other ways, since the model must take such inputs too."""

log = logging.getLogger(__name__)


def given_ranges(model: Model, options: Options) -> tuple[Model, GivenRanges | None, bool]:
    """Returns the model without its own pairs, the ranges that need no calibration, and whether it had pairs."""
    own, given = without_pairs(model), None
    if path := options.calibration_cache:
        given = GivenRanges("cache", {name: x * FORMATS[INT8].largest for name, x in read_cache(path).items()})
        _require_match(own.model, given, options)
    elif own.ranges and "calibration" not in options.model_fields_set:
        given = GivenRanges("model", own.ranges, own.weights)
    return own.model, given, bool(own.ranges)


def _require_match(model: Model, given: GivenRanges, options: Options) -> None:
    families, formats = scale_families(model), quantized_among(options.precisions)
    known = {families.get(name, name) for name in given.ranges}
    reads = (node.reads[slot] for precision in formats for node, slot in calibrated_reads(model, precision))
    needed = [name for name in dict.fromkeys(reads) if name not in model.derived_from_constants]
    missing = [name for name in needed if families.get(name, name) not in known]
    if needed and missing == needed:
        raise InputError(
            f"{options.calibration_cache} has a scale for none of the tensors that need one, such as "
            f"{some(needed, 3)}; it has {some(given.ranges, 3) or 'none'}. Give this model's cache, or drop the flag."
        )
    if missing:
        log.warning("%s has no scale for %s, whose readers stay floats.", options.calibration_cache, some(missing))


def scales_for(calibrator: Calibrator, options: Options, given: GivenRanges | None) -> list[Scale]:
    if unusable := [name for name, seen in calibrator.seen.items() if not (seen.finite and seen.peak)]:
        log.warning(
            "These are all zero or not finite on the samples, so their readers stay floats: %s.", some(unusable)
        )
    return calibrator.scales(options.calibration, options.headroom, given)


def require_same_at_raised_opset(model: Model, reference: Reference, options: Options) -> None:
    """Emulation runs the model at its own opset, so it would not see a mistake of the converter's."""
    formats, float_type = {item.precision for item in model.scales}, FP16 if FP16 in options.precisions else FP32
    opset, (proto, weights) = max((opset_for(item, float_type) for item in formats), default=0), fed_weights(model)
    if (raised := with_opset(proto, opset, model)) is proto:
        return
    try:
        found = CpuSession(model, raised, options.custom_ops).run(weights | reference.samples[0].sample)
        changed = [name for name, values in reference.samples[0].outputs.items() if not is_same(values, found[name])]
        problem = changed and f"that changes {some(changed)}"
    except CandidateError as error:
        problem = f"it then fails: {str(error).removesuffix('.')}"
    if problem:
        raise InputError(
            f"8-bit layers need opset {opset}. {model.path} was raised to it, but {problem}. "
            f"Export it at opset {opset} or later."
        )


def run_calibration(
    run: Run, samples: Iterable[CaseInput], calibrator: Calibrator, reference: Reference, progress: Progress
) -> None:
    def observe(calls: Iterator[int], _: Case, tensors: Outputs) -> None:
        """A fed-back state is seen at calls 1, 2, 4 and so on, and at the last of its steps."""
        if (count := next(calls)).bit_count() == 1 or (reference.feedback and count == reference.feedback.steps):
            calibrator.observe(tensors)

    for count, given in enumerate(samples):
        padded = reference.padding.variants(given.sample) if count < _PADDED_SAMPLES and not reference.feedback else ()
        for item in (item for item in padded if item.kind == "padding"):
            with suppress(CandidateError):
                calibrator.observe({**item.sample, **run(item.sample)}, derived=True)
        with fp32_must_run(given.name):
            reference.case_of(given, run, partial(observe, itertools.count(1)))
        progress.advance()
