"""Runs the chosen point once more: with every metric on the samples, and on the validation samples."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

from mpsearch.analysis.reference import Reference
from mpsearch.analysis.scoring import score_run
from mpsearch.backends.protocol import Engine
from mpsearch.data.shapes import within
from mpsearch.records.checks import FinalRun, Validation
from mpsearch.records.errors import CandidateError
from mpsearch.records.options import Options
from mpsearch.records.signature import Sample, ShapeRange
from mpsearch.similarity.comparer import Comparer, summarize
from mpsearch.similarity.metrics import AUTO, DEFAULT_FLOORS, Comparison, compare


def usable_for_validation(
    samples: Sequence[Sample], backend: str, shapes: Mapping[str, ShapeRange]
) -> tuple[list[Sample], tuple[str, ...]]:
    """The samples that the backend can run, and a warning for the verdict if that is not all of them."""
    usable = [sample for sample in samples if backend != "tensorrt" or within(sample, shapes)]
    if len(usable) == len(samples):
        return usable, ()
    outside = "lie outside --min-shapes and --max-shapes, and were not checked"
    return usable, (f"{len(samples) - len(usable)} of {len(samples)} validation samples {outside}.",)


def final_run(
    build: Callable[[], Engine],
    reference: Reference | None,
    unseen: Reference | None,
    comparer: Comparer,
    options: Options,
) -> FinalRun:
    """Runs the chosen point on the search's samples in `reference`, and on the validation samples in `unseen`."""
    try:
        with closing(build()) as engine:
            metrics = _all_metrics(engine, reference, comparer, options) if reference else {}
            scores = score_run(engine.run, unseen, comparer) if unseen else None
    except CandidateError as error:
        return FinalRun(missed=(f"The chosen model failed when it was run again: {error}",))
    return FinalRun(metrics=metrics, validation=scores and Validation(similarity=scores.similarity, scores=scores))


def _all_metrics(
    engine: Engine, reference: Reference, comparer: Comparer, options: Options
) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, dict[int, Comparison]]] = {
        name: {metric: {} for metric in DEFAULT_FLOORS if metric != AUTO} for name in comparer.metrics
    }
    for index in range(reference.given):
        actual = engine.run(reference.samples[index])
        for name, by_metric in found.items():
            for metric, comparisons in by_metric.items():
                comparisons[index] = compare(metric, reference.outputs[index][name], actual[name], options)
    return {
        name: {metric: summarize(rows).similarity for metric, rows in table.items()} for name, table in found.items()
    }
