"""Proposes the rungs of the ladder, and the neighbours of front points, that promise the most hypervolume."""

from collections.abc import Iterator

import numpy as np

from mpsearch.model.groups import split_by
from mpsearch.records.formats import Mask
from mpsearch.search.forecast import Forecast
from mpsearch.search.problem import Problem
from mpsearch.search.proposals import State
from mpsearch.store.study import Candidate

_MOST_TRIED = 16
_MOST_NEIGHBOUR_GROUPS = 48


def fill_front(state: State, forecast: Forecast) -> Iterator[Candidate]:
    masks = (*forecast.passing_rungs(), *_neighbours(state.problem, forecast))
    if points := state.meter.policy.enough_points:
        masks = tuple(moved for moved in masks if forecast.is_in_a_gap(moved, points)) or masks
    promising = sorted(((forecast.promise(moved), moved) for moved in masks), key=lambda pair: -pair[0])[:_MOST_TRIED]
    worthwhile = (moved for promise, moved in promising if promise >= state.meter.policy.least_promise)
    trimmed = (_with_whole_mask(state, forecast.trimmed(moved)) for moved in worthwhile)
    return state.screened((moved for moved in trimmed if not forecast.crowds_the_fastest(moved)), "planned")


def _with_whole_mask(state: State, moved: Mask) -> Mask:
    """An attention mask that changes its format on the way to the scores becomes infinite, or stops hiding them."""
    return moved | state.masked if (moved & state.masked).any() else moved


def _neighbours(problem: Problem, forecast: Forecast) -> Iterator[Mask]:
    """Yields front points with one group switched, which fill the ladder's wide gaps in a model of few groups."""
    groups = split_by(np.flatnonzero(forecast.allowed & problem.free), problem.groups)
    for point in forecast.front if len(groups) <= _MOST_NEIGHBOUR_GROUPS else ():
        for group in groups if problem.move.reaches(point.assignment) else ():
            moved = problem.move.moved(point.assignment)
            moved[group] = not moved[group].all()
            yield moved
