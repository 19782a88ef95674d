"""Runs the FP32 model on the samples that set the scales, one at a time."""

from collections.abc import Iterator
from contextlib import suppress

from mpsearch.data.holdout import Holdout
from mpsearch.mend.calibration.hard_samples import FragileSamples, LoudSamples
from mpsearch.mend.calibration.scales import Calibrator
from mpsearch.observe.feedback import Feedback
from mpsearch.observe.observation import Observer
from mpsearch.observe.reference import Reference, Run, run_checked
from mpsearch.records.errors import CandidateError
from mpsearch.records.signature import Outputs, Sample, Variant
from mpsearch.system.progress import Progress

_PADDED_SAMPLES = 4
"""So many samples are also padded in other ways, since the model must take such inputs too."""


def run_calibration(
    observer: Observer,
    holdout: Holdout,
    calibrator: Calibrator,
    reference: Reference,
    feedback: Feedback | None,
    headroom: float,
    progress: Progress,
) -> list[Variant]:
    """Returns the hardest samples, which every trial must pass."""
    loud, fragile = LoudSamples(reference, headroom), None if feedback else FragileSamples(observer)
    run, padding = observer.run, reference.padding
    for count, (number, start) in enumerate(holdout.calibration()):
        for variant in padding.variants(start) if count < _PADDED_SAMPLES and not feedback else ():
            if variant.kind == "padding":
                with suppress(CandidateError):
                    calibrator.observe({**variant.sample, **run(variant.sample)}, derived=True)
        for sample, tensors in _calls(run, start, feedback, f"sample {number}"):
            calibrator.observe(tensors)
            loud.observe(number, sample, tensors)
            if fragile:
                fragile.observe(number, sample, tensors)
        progress.advance()
    if fragile:
        for number, sample, outputs in zip(holdout.numbers, holdout.scoring, reference.outputs, strict=True):
            fragile.observe(number, sample, outputs)
    return list((loud.variants() | (fragile.variants() if fragile else {})).values())


def _calls(run: Run, start: Sample, feedback: Feedback | None, label: str) -> Iterator[tuple[Sample, Outputs]]:
    """A fed-back state is seen at calls 1, 2, 4 and so on, and at the last."""

    def checked(sample: Sample) -> Outputs:
        return {**sample, **run_checked(run, sample, label)}

    if feedback is None:
        yield start, checked(start)
        return
    unseen = None
    for count, call in enumerate(feedback.loops([start])[0].calls(checked), 1):
        unseen = None if count.bit_count() == 1 else call
        if unseen is None:
            yield call
    if unseen:
        yield unseen
