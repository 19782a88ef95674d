"""Measures the front a second time, side by side with FP32, so that a lucky timing cannot win."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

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


def finalists(points: Sequence[Point], fp32: Point, goals: Goals) -> list[Point]:
    """FP32, then the rest of the front by first measurements."""
    return [fp32, *(point for point in pareto_front(points, goals) if point.trial != fp32.trial)]


def with_confirmations(points: Sequence[Point], confirmations: Mapping[int, Measurement]) -> list[Point]:
    return [
        replace(point, measurement=confirmations[point.trial], confirmed=True)
        if point.trial in confirmations
        else point
        for point in points
    ]


def confirm(store: Store, meter: EngineMeter, fp32: Point, deadline: Deadline, progress: Progress) -> None:
    """If any finalist has no second measurement, all get a new one, since timings of other days do not compare."""
    everyone = finalists(store.points(), fp32, meter.problem.goals)

    def work() -> None:
        others = everyone[1:]
        groups = [others[start : start + _TOGETHER] for start in range(0, len(others) or 1, _TOGETHER)]
        progress.stage("Confirming", len(groups))
        baseline: Measurement | None = None
        while groups:
            group = groups.pop(0)
            try:
                again, *results = meter.side_by_side([point.assignment for point in (fp32, *group)])
            except CandidateError as error:
                if len(group) > 1:
                    groups[:0] = [[point] for point in group]
                else:
                    log.warning("Trial %d could not be measured again: %s", (group or [fp32])[0].trial, error)
                continue
            if baseline is None:
                _warn_of_drift(fp32, baseline := again)
            store.save_confirmations({fp32.trial: baseline} | dict(zip((p.trial for p in group), results, strict=True)))
            progress.advance()

    store.once("confirmation", lambda: store.confirmations().keys() >= {p.trial for p in everyone}, work, deadline)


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
