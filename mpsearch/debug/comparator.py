"""Runs the whole model, or a case cut from it, on the backend under test, and says what fails."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import InitVar, dataclass

import numpy as np

from mpsearch.backends.protocol import Backend
from mpsearch.debug.subgraph import Case, Cutter
from mpsearch.evidence.scoring import score_run
from mpsearch.model.graph import Model
from mpsearch.observe.reference import Case as ReferenceCase
from mpsearch.observe.reference import Reference, Run
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import CandidateError
from mpsearch.records.measurement import Scores
from mpsearch.records.options import Options
from mpsearch.records.signature import Outputs, Sample
from mpsearch.similarity import DEFAULT_FLOORS, Comparer
from mpsearch.similarity.metrics import AUTOMATIC, compare


@dataclass(frozen=True)
class CaseResult:
    actual: Outputs
    bad: dict[str, float]
    """The similarity of each tensor that fails, in the model's order."""
    failure: str | None = None

    @property
    def fails(self) -> bool:
        return bool(self.bad or self.failure)


@dataclass
class Comparator:
    model: Model
    reference: Reference
    comparer: Comparer
    _on_cpu: Run
    """It returns every inner tensor in FP32."""
    _backend: Backend
    options: InitVar[Options]
    is_engine: bool

    def __post_init__(self, options: Options) -> None:
        self.cutter = Cutter(self.model)
        # An arg max or a task score means nothing for an inner tensor.
        elementwise = options.metric in DEFAULT_FLOORS and options.metric != "top1"
        metric = options.metric if elementwise and options.metric not in AUTOMATIC else "l2"
        floor = self.comparer.goals.usual_floor if elementwise else DEFAULT_FLOORS["l2"]
        self.inner = options.model_copy(update={"metric": metric, "min_similarity": floor})
        """The options by which inner tensors are judged."""

    def tensors(self, sample: Sample) -> Outputs:
        return {**sample, **self._on_cpu(sample)}

    def worst_row(self, assignment: Assignment, case: ReferenceCase, output: str) -> Sample | None:
        """Returns the sample with its worst row in place of the others, which thin out an inner tensor's error."""
        sample, expected = case.sample, case.outputs[output]
        if (axis := self.reference.batch.outputs.get(output)) is None:
            return None
        actual = self._judge(self._backend, assignment, sample, {}, ()).actual.get(output)
        if actual is None or actual.shape != expected.shape:
            return None
        rows = zip(*(np.moveaxis(values, axis, 0) for values in (expected, actual)), strict=True)
        similarities = [
            compare("l2", np.asarray(a, float), np.asarray(b, float), self.inner).similarity for a, b in rows
        ]
        return self.reference.batch.rows_of(sample, np.full(len(similarities), np.argmin(similarities)))

    def score(self, assignment: Assignment) -> Scores:
        """The model's outputs, on every sample."""
        try:
            with closing(self._backend.build(assignment)) as engine:
                return score_run(engine.run, self.reference, self.comparer, emulates=not self.is_engine)
        except CandidateError as error:
            return Scores.of_failure(error)

    def passes(self, assignment: Assignment) -> bool:
        return not self.comparer.goals.shortfalls(self.score(assignment))

    def shadow(self, assignment: Assignment, sample: Sample, expected: Outputs) -> CaseResult:
        """The whole model, with all of `expected` as outputs."""
        return self._judge(self._backend, assignment, sample, expected, list(expected))

    def attempt(self, case: Case, assignment: Assignment, marks: Sequence[str] = ()) -> CaseResult:
        """`assignment` is the whole model's."""
        own = case.assignment(self.model, assignment)
        return self._judge(self._backend.for_model(case.model), own, case.inputs, case.expected, marks)

    def _judge(
        self, backend: Backend, assignment: Assignment, sample: Sample, expected: Outputs, marks: Sequence[str]
    ) -> CaseResult:
        try:
            with closing(backend.build(assignment, marks)) as engine:
                actual = engine.run(sample)
        except CandidateError as error:
            return CaseResult({}, {}, str(error))
        scores = {
            name: compare(self.inner.metric, expected[name], actual[name], self.inner).similarity for name in expected
        }
        return CaseResult(
            actual, {name: score for name, score in scores.items() if score < (self.inner.min_similarity or 0)}
        )
