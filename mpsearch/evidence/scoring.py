"""Scores a candidate on the cases of the reference, on any engine."""

from collections.abc import Collection

from mpsearch.backends.isolation.parent import ChildLostError
from mpsearch.observe.reference import Case, Reference, Run, task_score
from mpsearch.records.errors import CandidateError
from mpsearch.records.measurement import Scores
from mpsearch.records.options import Options
from mpsearch.records.signature import Outputs
from mpsearch.similarity.comparer import Comparer, Row, summarize
from mpsearch.similarity.metrics import AUTOMATIC, DEFAULT_FLOORS, compare

Result = Row | Scores
"""The comparison on one case, or the scores of a candidate that does not run on it."""


def result_of(
    run: Run | None, reference: Reference, comparer: Comparer, case: Case, kept: dict[str, Outputs]
) -> Result:
    """Outputs that a task needs go into `kept`. With no `run`, the candidate is the reference itself."""
    try:
        actual = case.outputs
        row, actual = (
            reference.judge(comparer, case, run) if run else (reference.compare(comparer, case, actual), actual)
        )
    except ChildLostError:
        raise
    except CandidateError as error:
        return Scores.of_failure(f"{case.name} fails: {error}", case.id)
    if comparer.task and case.kind == "sample":
        kept[case.id] = actual
    return row


def score_run(run: Run, reference: Reference, comparer: Comparer, skipped: Collection[str] = ()) -> Scores:
    """Scores on every case, or up to the first on which it does not run. `skipped` holds labels of stress cases."""
    rows, kept = {}, dict[str, Outputs]()
    for case in (case for case in reference.cases.values() if case.label not in skipped):
        if isinstance(result := result_of(run, reference, comparer, case, kept), Scores):
            return result
        rows[case.id] = result
    return comparer.scores(rows, reference.stress, task_score(comparer, reference.samples, kept))


def why_unusable(fp32: Run, reference: Reference, comparer: Comparer, case: Case) -> str | None:
    """Says why a stress case tells nothing about precision here. A wrong result at a declared shape still counts."""
    try:
        row, _ = reference.judge(comparer, case, fp32)
    except CandidateError as error:
        return f"the FP32 engine fails on it: {str(error).removesuffix('.')}"
    if case.kind in ("corner", "steady", "counterexample") or comparer.goals.passes(comparer.scores({case.id: row})):
        return None
    return "even the FP32 engine differs from the reference on it"


def all_metrics(run: Run, reference: Reference, comparer: Comparer, options: Options) -> dict[str, dict[str, float]]:
    """Returns the similarity on the samples by output, and by each built-in metric."""
    metrics, rows = [metric for metric in DEFAULT_FLOORS if metric not in AUTOMATIC], {}
    for case in reference.samples:
        actual = reference.judge(comparer, case, run)[1]
        rows[case.id] = {
            (name, metric): compare(metric, case.outputs[name], actual[name], options)
            for name in comparer.metrics
            for metric in metrics
        }
    return {
        name: {
            metric: summarize({key: row[name, metric] for key, row in rows.items()}).similarity for metric in metrics
        }
        for name in comparer.metrics
    }
