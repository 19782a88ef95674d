"""Works back from assignments that miss the floor by little, and would be faster than any that passes."""

from collections.abc import Iterator, Sequence

from mpsearch.cost.prices import MoveCost
from mpsearch.records.formats import Mask
from mpsearch.search.localization.noise import Attempt, NoiseModel
from mpsearch.search.problem import Problem
from mpsearch.search.tradeoff import cheapest, make_ladder

_NEAR_LOAD = 2.0
_AIMED_LOAD = 0.9
_MOST_MISSES = 3


def retreats(
    problem: Problem, cost: MoveCost, noise: NoiseModel, attempts: Sequence[Attempt], to_beat: float
) -> Iterator[Mask]:
    """Yields, for the nearest misses, the cheapest part of each that is expected to pass, if it costs below `to_beat`.

    Only the ratio of noise within one miss is predicted, so a wrong scale of the noise model does no harm.
    """
    tried = {attempt.moved.tobytes() for attempt in attempts}
    misses = [item for item in attempts if 1 < item.load <= _NEAR_LOAD and cost.total(item.moved) < to_beat]
    for miss in sorted(misses, key=lambda item: item.load)[:_MOST_MISSES]:
        budget = noise.predict(miss.moved) * (_AIMED_LOAD / miss.load) ** 2
        ladder = make_ladder(cost, noise, miss.moved, problem.forced, problem.groups, 2 * budget)
        fitting = (rung.moved for rung in reversed(ladder) if rung.noise <= budget and rung.cost < to_beat)
        steps = (cheapest(cost, moved, problem.forced) for moved in fitting)
        if (step := next((step for step in steps if step.tobytes() not in tried), None)) is not None:
            yield step
