"""Measures the front a second time, side by side with FP32, so that a lucky timing cannot win."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mpsearch.backends.isolation import ChildLostError
from mpsearch.records.checks import Checks
from mpsearch.records.errors import CandidateError
from mpsearch.records.front import Goals, Point, pareto_front
from mpsearch.records.measurement import Measurement
from mpsearch.records.progress import Deadline, Progress
from mpsearch.search.measuring import EngineMeter
from mpsearch.search.store import Store

_TOGETHER = 3
"""Finalists that share the device's memory with FP32."""
_DRIFT = 0.05
log = logging.getLogger(__name__)


def finalists(
    points: Sequence[Point], fp32: Point, goals: Goals, confirmations: Mapping[int, Measurement]
) -> list[Point]:
    """FP32, then the rest of the front by first measurements. A point that failed its second one has left it."""
    left = (p for p in points if p.trial not in confirmations or goals.passes(confirmations[p.trial].scores))
    return [fp32, *(point for point in pareto_front(left, goals) if point.trial != fp32.trial)]


def with_confirmations(points: Sequence[Point], confirmations: Mapping[int, Measurement]) -> list[Point]:
    return [
        replace(point, measurement=confirmations[point.trial], confirmed=True)
        if point.trial in confirmations
        else point
        for point in points
    ]


def with_refusals(points: Sequence[Point], checks: Checks) -> list[Point]:
    refused = list(checks.refused)
    return [replace(point, refused=True) if point.assignment.fp16[refused].any() else point for point in points]


@dataclass
class Confirmation:
    store: Store
    meter: EngineMeter
    fp32: Point
    progress: Progress
    _baseline: Measurement | None = None
    """FP32 as the first group measured it. Later groups are scaled to that."""

    def run(self, deadline: Deadline) -> None:
        """If any finalist has no second measurement, all get a new one, since timings of other days do not compare."""
        self.store.once(
            "confirmation", lambda: self.store.confirmations().keys() >= self._finalists().keys(), self._all, deadline
        )

    def _finalists(self) -> dict[int, Point]:
        points = with_refusals(self.store.points(), self.store.checks())
        found = finalists(points, self.fp32, self.meter.problem.goals, self.store.confirmations())
        return {point.trial: point for point in found}

    def _all(self) -> None:
        self.progress.stage("Confirming", len(self._finalists()) - 1)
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
        try:
            fp32, *results = self.meter.side_by_side([point.assignment for point in (self.fp32, *group)])
        except CandidateError as error:
            if not group:
                raise
            if len(group) > 1:
                for point in group:
                    self._measure([point])
                return
            # Both may not fit on the device at once, which is no fault of the finalist. A crash is.
            (fp32,), assignment = self.meter.side_by_side([self.fp32.assignment]), group[0].assignment
            crashed = isinstance(error, ChildLostError)
            results = [self.meter.failed(assignment, error) if crashed else self.meter.measure(assignment)]
            if failure := results[0].scores.failure:
                log.warning("Trial %d failed when it was measured again, and cannot win: %s", group[0].trial, failure)
        if self._baseline is None:
            self._baseline = fp32
            _warn_of_drift(self.fp32, fp32)
        assert self._baseline.timing and fp32.timing
        drift = self._baseline.timing.qps / fp32.timing.qps
        corrected = {point.trial: _scaled(result, drift) for point, result in zip(group, results, strict=True)}
        self.store.save_confirmations({self.fp32.trial: self._baseline} | corrected)
        for _ in group:
            self.progress.advance()


def _scaled(measurement: Measurement, factor: float) -> Measurement:
    """As if the device had been `factor` times as fast."""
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
