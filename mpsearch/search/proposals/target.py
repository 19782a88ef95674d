"""Proposes the most accurate rung of the ladder that is expected to reach `--target-qps`."""

from collections.abc import Iterator

from mpsearch.search.forecast import Forecast
from mpsearch.search.proposals import State
from mpsearch.store.study import Candidate


def reach_target(state: State, forecast: Forecast) -> Iterator[Candidate]:
    target = state.problem.goals.target_qps
    # Only a measurement can meet a target.
    if target and any(point.measurement.similarity_source == "measured" for point in forecast.points):
        best = max(
            (point.similarity for point in forecast.front if point.speed_bounds("qps")[0] >= target), default=0.0
        )
        # The first may have been tried already, and have fallen just short.
        reaching = (moved for moved in forecast.passing_rungs() if forecast.speed(moved) >= 1.03 * target)
        better = (moved for moved in reaching if 1 - forecast.similarity(moved) < 0.8 * (1 - best))
        yield from state.screened(map(forecast.trimmed, better), "planned")
