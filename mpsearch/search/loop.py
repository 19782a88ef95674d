"""The trial loop: claim a candidate, measure it, record it. Each device runs the same loop on one study."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from mpsearch.records.errors import InputError
from mpsearch.records.front import Goals, Point, pareto_front
from mpsearch.records.progress import Deadline, OutOfTimeError, Progress
from mpsearch.search.measuring import EngineMeter, Meter
from mpsearch.search.planner import Planner
from mpsearch.search.store import Candidate, Store, barred

log = logging.getLogger(__name__)


@dataclass
class TrialLoop:
    store: Store
    goals: Goals
    budget: int
    progress: Progress
    before_finish: Callable[[Point], None]
    """Called with each result while its trial can still take artifacts."""
    _planning: threading.Lock = field(default_factory=threading.Lock)

    def ensure(self, meter: Meter, candidate: Candidate) -> None:
        """Measures a candidate, unless the study has it, another worker is at it, or the budget is spent."""
        trials = self.store.trials()
        if sum(trial.counts for trial in trials) < self.budget and candidate.assignment not in barred(trials):
            self._run(meter, candidate, self.store.claim(candidate, self.budget))

    def search(self, planner: Planner, meters: Sequence[Meter], deadline: Deadline) -> None:
        """Until the budget or the time is spent, or no candidate is worth a trial."""
        if len(meters) == 1:
            return self._work(planner, meters[0], deadline)

        def worker(meter: Meter) -> None:
            try:
                self._work(planner, meter, deadline)
            except BaseException:
                deadline.cancelled.set()
                raise
            finally:
                # A child process does not outlive the thread that started it.
                if isinstance(meter, EngineMeter):
                    meter.backend.close()

        with ThreadPoolExecutor(len(meters)) as pool:
            list(pool.map(worker, meters))
        return None

    def _work(self, planner: Planner, meter: Meter, deadline: Deadline) -> None:
        idle_at = None
        with suppress(OutOfTimeError):
            while deadline.remaining():
                with self._planning:
                    self.store.reap()
                    trials = self.store.trials()
                    state = [trial.status for trial in trials]
                    may_start = sum(trial.counts for trial in trials) < self.budget and state != idle_at
                    candidate = planner.propose(trials) if may_start else None
                    number = self.store.claim(candidate, self.budget) if candidate else None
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
            measurement = meter.measure(candidate.assignment)
            if candidate.origin == "fp32" and measurement.scores.failure:
                # A second try tells a passing crash from a model that this backend cannot take.
                measurement = meter.measure(candidate.assignment)
                if failure := measurement.scores.failure:
                    raise InputError(
                        f"The model does not build or run even in FP32, so there is nothing to search: {failure}. "
                        "Mend the model, or try --simplify or another --backend."
                    )
        except BaseException:
            self.store.drop(number, "stopped before it finished")
            raise
        point = Point(number, candidate.origin, candidate.assignment, measurement, candidate.eligible)
        with self.store.finishing(point, self.goals):
            if point.similarity:
                self.before_finish(point)
        if measurement.timing is None:
            log.warning("Trial %d failed: %s", number, measurement.scores.failure)
        log.debug("Trial %d (%s): %s", number, candidate.origin, measurement.model_dump_json())
        self.progress.advance()
        if isinstance(meter, EngineMeter):
            points = self.store.points()
            kept = {point.trial for point in pareto_front(points, self.goals)}
            meter.backend.discard([p.assignment for p in points if p.trial not in kept and p.origin != "fp32"])
