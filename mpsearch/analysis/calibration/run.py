"""Runs the FP32 model on the samples that set the scales, one at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from mpsearch.analysis.feedback import Feedback
from mpsearch.analysis.observation import Observer
from mpsearch.analysis.reference import Reference, Run, run_checked
from mpsearch.data.padding import Padding
from mpsearch.model.inputs import input_specs
from mpsearch.model.magnitudes import peak
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import FORMATS, FP16
from mpsearch.records.signature import Outputs, Sample, Variant
from mpsearch.system.progress import Progress

_MOST_LOUD = 4
_LOUDER = 1.01
_PADDED_SAMPLES = 4
"""So many samples are also padded in other ways, since the model must take such inputs too."""


def run_calibration(
    observer: Observer,
    samples: Iterable[Sample],
    observe: Callable[[Outputs], None],
    reference: Reference,
    feedback: Feedback | None,
    headroom: float,
    progress: Progress,
) -> list[Variant]:
    """Returns the few samples that come nearer to FP16's overflow than any of `reference`, which must test them too."""
    bars = {name: max(top.magnitude, FORMATS[FP16].largest / headroom) for name, top in reference.peaks.items()}
    loud: list[tuple[int, float, Variant]] = []
    run, padding = observer.run, Padding(input_specs(observer.model), reference.samples[: reference.given])
    for number, start in enumerate(samples):
        for variant in padding.variants(start) if number < _PADDED_SAMPLES and not feedback else ():
            with suppress(CandidateError):
                observe({**variant.sample, **run(variant.sample)} if variant.kind == "padding" else {})
        for sample, tensors in _calls(run, start, feedback, f"calibration sample {number}"):
            observe(tensors)
            ratios = [x for name in bars.keys() & tensors.keys() if (x := peak(tensors[name]) / bars[name]) > _LOUDER]
            if ratios:
                variant = Variant(f"with the large values of calibration sample {number}", "loud", sample)
                loud = sorted([*loud, (len(ratios), max(ratios), variant)], key=lambda item: item[:2])[-_MOST_LOUD:]
        progress.advance()
    return list({variant.label: variant for *_, variant in loud}.values())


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
