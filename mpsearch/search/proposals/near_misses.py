"""Proposes what is left of a near miss without its noisiest nodes, where that would be the fastest point."""

from collections.abc import Iterator

from mpsearch.records.measurement import NOTABLE_GAIN
from mpsearch.search.forecast import Forecast
from mpsearch.search.localization.near_misses import retreats
from mpsearch.search.proposals import State
from mpsearch.store.study import Candidate


def work_back(state: State, forecast: Forecast) -> Iterator[Candidate]:
    cost, passed = forecast.cost, [attempt.moved for attempt in forecast.attempts if attempt.load <= 1]
    to_beat = min(map(cost.total, [state.problem.forced, *passed])) * (1 - NOTABLE_GAIN)
    return state.screened(retreats(state.problem, cost, forecast.noise, forecast.attempts, to_beat), "planned")
