"""The trial loop claims a candidate, measures it and records it. Each device runs the same loop on one study."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from mpsearch.records.errors import InputError
from mpsearch.records.measurement import Measurement, Point, find_origin, pareto_front
from mpsearch.search.choice import with_checks
from mpsearch.search.meters import Meter, measure_one
from mpsearch.search.planner import Planner
from mpsearch.search.setup import Setup
from mpsearch.store.study import Candidate, barred
from mpsearch.store.workers import Worker
from mpsearch.system.progress import OutOfTimeError

log = logging.getLogger(__name__)


class TrialLoop:
    def __init__(self, setup: Setup, worker: Worker) -> None:
        self._setup, self._worker, self._study, self._recorder = setup, worker, worker.study, worker.recorder
        self._planning = threading.Lock()

    def ensure(self, meter: Meter, candidate: Candidate, budget: int) -> None:
        """Measures a candidate, unless the study has it, another worker is at it, or the budget is spent."""
        trials = self._study.trials()
        if sum(trial.counts for trial in trials) < budget and candidate.assignment not in barred(trials):
            self._run(meter, candidate, self._recorder.claim(candidate, budget))

    def search(self, planner: Planner, meters: Sequence[Meter], budget: int) -> None:
        """Runs trials until the budget or the time is spent, or no candidate is worth one."""

        def in_thread(meter: Meter) -> None:
            # A child process does not outlive the thread that started it.
            with closing(meter):
                try:
                    self._work(planner, meter, budget)
                except BaseException:
                    self._worker.deadline.cancelled.set()
                    raise

        if len(meters) == 1:
            self._work(planner, meters[0], budget)
        else:
            with ThreadPoolExecutor(len(meters)) as pool:
                list(pool.map(in_thread, meters))

    def _work(self, planner: Planner, meter: Meter, budget: int) -> None:
        idle_at = None
        with suppress(OutOfTimeError):
            while self._worker.deadline.remaining():
                with self._planning:
                    self._worker.peers.reap()
                    trials = self._study.trials()
                    state = [trial.status for trial in trials]
                    may_start = sum(trial.counts for trial in trials) < budget and state != idle_at
                    candidate = planner.propose(trials) if may_start else None
                    number = self._recorder.claim(candidate, budget) if candidate else None
                if candidate:
                    self._run(meter, candidate, number)
                elif any(trial.counts and trial.status == "running" for trial in trials):
                    # Another worker's result may open new candidates, and its death leaves one to retry.
                    idle_at = state
                    time.sleep(0.2)
                else:
                    return

    def _run(self, meter: Meter, candidate: Candidate, number: int | None) -> None:
        if number is None:
            return
        try:
            points = self._study.points()
            point = Point(
                number,
                candidate.origin,
                candidate.assignment,
                self._measure(meter, candidate, points),
                candidate.eligible,
            )
        except BaseException:
            self._recorder.drop(number, "stopped before it finished")
            raise
        self._recorder.finish(point)
        if point.measurement.timing is None:
            log.warning("Trial %d failed: %s", number, point.measurement.scores.failure)
        log.debug("Trial %d (%s): %s", number, candidate.origin, point.measurement.model_dump_json())
        self._worker.progress.advance()
        goals = self._setup.problem.goals
        points = with_checks([*points, point], self._study.checks(), goals)
        kept = {other.trial for other in pareto_front(points, goals)}
        meter.discard([other.assignment for other in points if other.trial not in kept and other.origin != "fp32"])

    def _measure(self, meter: Meter, candidate: Candidate, points: Sequence[Point]) -> Measurement:
        unusable = fp32.measurement.scores.unusable if (fp32 := find_origin(points, "fp32")) else {}
        # For FP32, a second try tells a passing crash from a model that this backend cannot take.
        for _ in range(2):
            measurement = measure_one(meter, self._setup, candidate.assignment, unusable)
            if candidate.origin != "fp32" or not measurement.scores.failure:
                return measurement
        raise InputError(
            f"The model does not build or run even in FP32, so there is nothing to search: "
            f"{measurement.scores.failure}. Mend the model, or try --simplify or another --backend."
        )
