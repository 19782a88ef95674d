"""Runs a winner on the samples that set its scales. They cannot show that it is right, only that it is wrong."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from mpsearch.evidence.scoring import compare_each
from mpsearch.observe.reference import Run, open_outputs
from mpsearch.records.errors import CandidateError
from mpsearch.records.measurement import Point
from mpsearch.records.signature import Variant
from mpsearch.records.study import Checks
from mpsearch.search.meters import Meter
from mpsearch.search.setup import Setup
from mpsearch.similarity.comparer import Row
from mpsearch.store.trials import Worker
from mpsearch.system.progress import OutOfTimeError


class CalibrationCheck:
    """The worst sample of each point that fails on a new one joins `lessons`. Later points run on these first."""

    def __init__(self, setup: Setup, worker: Worker, meter: Meter, lessons: list[Variant]) -> None:
        self._setup, self._worker, self._meter, self._lessons = setup, worker, meter, lessons
        self._tried: set[int] = set()

    def run(self, point: Point, checks: Checks) -> Checks | None:
        """Returns the checks with this one. Returns None if there is nothing new to run, or a signal stopped it."""
        setup, trial = self._setup, point.trial
        if not (holdout := setup.inputs.samples.holdout) or setup.reference.loops or not point.assignment.precisions:
            return None
        if trial in self._tried or checks.ran_on_calibration(trial):
            return None
        self._tried.add(trial)
        self._worker.progress.stage(f"Trial {trial} on the calibration samples", holdout.calibrating)
        samples = (Variant(f"with the values of sample {n}", "calibration", item) for n, item in holdout.calibration())
        exact = open_outputs(setup.problem.model, setup.inputs.options.custom_ops)
        try:
            with closing(self._meter.build(point.assignment)) as engine:
                failing = [item for item in self._lessons if item.kind == "calibration"]
                rows = [row for _, row in self._compare(exact, engine.run, failing)]
                if not (stopped := any(self._load(point, row) > 1 for row in rows)):
                    rows = self._noting_worst(point, self._compare(exact, engine.run, samples))
            outputs = setup.comparer.scores(dict(enumerate(rows))).outputs if rows else {}
            found = {name: score.similarity for name, score in outputs.items()}
        except OutOfTimeError:
            return None
        except CandidateError:
            found, stopped = dict.fromkeys(setup.comparer.metrics, 0.0), False
        return checks.with_calibration(trial, found, stopped) if found else None

    def _noting_worst(self, point: Point, compared: Iterable[tuple[Variant, Row]]) -> list[Row]:
        """Returns the rows, and adds the worst sample to the lessons if the point fails on it."""
        rows, worst, highest = [], list[Variant](), 1.0
        for sample, row in compared:
            rows.append(row)
            if (load := self._load(point, row)) > highest:
                worst, highest = [sample], load
            self._worker.progress.advance()
        self._lessons += worst
        return rows

    def _compare(self, exact: Run, run: Run, samples: Iterable[Variant]) -> Iterator[tuple[Variant, Row]]:
        setup = self._setup
        for found in compare_each(setup.problem.model, setup.reference, setup.comparer, exact, run, samples):
            self._worker.deadline.check()
            yield found

    def _load(self, point: Point, row: Row) -> float:
        """Returns the point's load with this sample. A share that is pooled over all samples is not judged on one."""
        similarities = {name: 1.0 if item.pooled else item.similarity for name, item in row.items()}
        return self._setup.problem.goals.load(point.measurement.scores.at_most(similarities))
