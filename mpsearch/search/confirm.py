"""Measures the front a second time, side by side with FP32, so that a lucky timing cannot win."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from mpsearch.backends.isolation.parent import ChildLostError
from mpsearch.records.errors import CandidateError
from mpsearch.records.measurement import Confirmations, Measurement, Point, Scores
from mpsearch.search.choice import finalists, with_checks
from mpsearch.search.meters import Meter, measure_one
from mpsearch.search.setup import Setup
from mpsearch.store.workers import Worker

_TOGETHER = 3
"""Finalists that share the device's memory with FP32."""
_DRIFT = 0.05
log = logging.getLogger(__name__)


@dataclass
class Confirmation:
    setup: Setup
    worker: Worker
    meter: Meter
    fp32: Point
    _baseline: Measurement | None = None
    """FP32 as the first group measured it. Later groups are scaled to that."""

    def run(self) -> None:
        """If any finalist has no second measurement, all get a new one, since timings of other days do not compare."""
        study = self.worker.study
        self.worker.peers.once(
            "confirmation", lambda: study.confirmations().keys() >= self._finalists().keys(), self._all
        )

    def _finalists(self) -> dict[int, Point]:
        study = self.worker.study
        points = with_checks(study.points(), study.checks(), self.setup.problem.goals)
        found = finalists(points, self.fp32, self.setup.problem.goals, study.confirmations())
        return {point.trial: point for point in found}

    def _all(self) -> None:
        self.worker.progress.stage("Confirming", len(self._finalists()) - 1)
        done = {self.fp32.trial}
        try:
            # A finalist that fails makes room on the front for those that it beat.
            while group := [point for number, point in self._finalists().items() if number not in done][:_TOGETHER]:
                self._measure(group)
                done.update(point.trial for point in group)
            if self._baseline is None:
                self._measure([])
        except CandidateError as error:
            log.warning("FP32 could not be measured again, so no timing is confirmed: %s", error)

    def _measure(self, group: Sequence[Point]) -> None:
        """Raises CandidateError only if FP32 itself fails."""
        setup, study, unusable = self.setup, self.worker.study, self.fp32.measurement.scores.unusable
        try:
            fp32, *results = self.meter.measure([p.assignment for p in (self.fp32, *group)], unusable, final=True)
        except CandidateError as error:
            if not group:
                raise
            if len(group) > 1:
                for point in group:
                    self._measure([point])
                return
            # Both may not fit on the device at once, which is no fault of the finalist. A crash is.
            (fp32,), assignment = self.meter.measure([self.fp32.assignment], unusable, final=True), group[0].assignment
            crash = isinstance(error, ChildLostError) and setup.measurement(assignment, Scores.of_failure(error), None)
            results = [crash or measure_one(self.meter, setup, assignment, unusable, final=True)]
            if failure := results[0].scores.failure:
                log.warning("Trial %d failed when it was measured again, and cannot win: %s", group[0].trial, failure)
        if self._baseline is None:
            self._baseline = fp32
            _warn_of_drift(self.fp32, fp32)
        assert self._baseline.timing and fp32.timing
        drift = self._baseline.timing.qps / fp32.timing.qps
        corrected = {point.trial: _scaled(result, drift) for point, result in zip(group, results, strict=True)}
        study.save(Confirmations(study.confirmations() | {self.fp32.trial: self._baseline} | corrected))
        for _ in group:
            self.worker.progress.advance()


def _scaled(measurement: Measurement, factor: float) -> Measurement:
    """Returns the measurement as if the device had been `factor` times as fast."""
    if (timing := measurement.timing) is None:
        return measurement
    update = {
        "qps": timing.qps * factor,
        "interval": timing.interval and tuple(bound * factor for bound in timing.interval),
        "latency_p50_ms": timing.latency_p50_ms and timing.latency_p50_ms / factor,
        "latency_p99_ms": timing.latency_p99_ms and timing.latency_p99_ms / factor,
    }
    return measurement.model_copy(update={"timing": timing.model_copy(update=update)})


def _warn_of_drift(first: Point, again: Measurement) -> None:
    assert again.timing and again.timing.interval
    (low, high), (low_again, high_again) = first.speed_bounds("qps"), again.timing.interval
    if (high < low_again or high_again < low) and abs(again.timing.qps / first.qps - 1) > _DRIFT:
        log.warning(
            "The FP32 baseline drifted from %.1f to %.1f QPS (both measured). The device may be busy or throttling; "
            "the front uses the later, side-by-side timings.",
            first.qps,
            again.timing.qps,
        )
