"""Runs the FP32 model on the samples that set the scales, one at a time."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from mpsearch.mend.calibration.scales import Calibrator
from mpsearch.observe.feedback import Feedback
from mpsearch.observe.reference import Reference, Run, run_checked
from mpsearch.records.errors import CandidateError
from mpsearch.records.signature import CaseInput, Outputs, Sample
from mpsearch.system.progress import Progress

_PADDED_SAMPLES = 4
"""So many samples are also padded in other ways, since the model must take such inputs too."""


def run_calibration(
    run: Run, samples: Iterable[CaseInput], calibrator: Calibrator, reference: Reference, progress: Progress
) -> None:
    for count, given in enumerate(samples):
        padded = reference.padding.variants(given.sample) if count < _PADDED_SAMPLES and not reference.feedback else ()
        for item in (item for item in padded if item.kind == "padding"):
            with suppress(CandidateError):
                calibrator.observe({**item.sample, **run(item.sample)}, derived=True)
        for _, tensors in _calls(run, given.sample, reference.feedback, given.name):
            calibrator.observe(tensors)
        progress.advance()


def _calls(run: Run, start: Sample, feedback: Feedback | None, label: str) -> Iterator[tuple[Sample, Outputs]]:
    """A fed-back state is seen at calls 1, 2, 4 and so on, and at the last."""

    def checked(sample: Sample) -> Outputs:
        return {**sample, **run_checked(run, sample, label)}

    if feedback is None:
        yield start, checked(start)
        return
    unseen = None
    for count, call in enumerate(feedback.loop(start, steady=True).calls(checked), 1):
        unseen = None if count.bit_count() == 1 else call
        if unseen is None:
            yield call
    if unseen:
        yield unseen
