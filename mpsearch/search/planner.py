"""Asks the strategies in turn what to measure next. They see only the trials, so any worker or later run can go on."""

from collections.abc import Sequence
from dataclasses import replace

from mpsearch.mend.clamping import masked_nodes
from mpsearch.records.measurement import Point, find_origin
from mpsearch.records.study import Findings
from mpsearch.search.forecast import Forecast
from mpsearch.search.localization.noise import NoiseModel, allowed_noise
from mpsearch.search.meters import Meter
from mpsearch.search.problem import Problem
from mpsearch.search.proposals import Rejections, State, Strategy
from mpsearch.search.proposals.ladder import fill_front
from mpsearch.search.proposals.near_misses import work_back
from mpsearch.search.proposals.repair import repair
from mpsearch.search.proposals.sampler import Sampler
from mpsearch.search.proposals.seeds import seeds
from mpsearch.search.proposals.target import reach_target
from mpsearch.search.setup import Setup
from mpsearch.search.space import Space
from mpsearch.store.study import Candidate, Trial

_PLANNED: tuple[Strategy, ...] = (repair, work_back, reach_target, fill_front)


class Planner:
    def __init__(self, setup: Setup, problem: Problem, findings: Findings, meter: Meter, budget: range) -> None:
        """`budget` holds the counts of trials that belong to this move."""
        self._problem, self._findings, self._meter, self._policy = problem, findings, meter, meter.policy
        self._allowed_noise = allowed_noise(problem.goals, setup.inputs.options.metric)
        self._earlier, self._sampler = setup.survey.seeds, Sampler(setup.inputs.options.seed)
        self._planned_trials = budget.start + len(budget) * (1 - meter.policy.sampler_share)
        self._space = Space(problem, findings.faults)
        self._noise = replace(NoiseModel.prior(problem.model, problem.move.target), site_noise=findings.site_noise)
        self._masked = masked_nodes(problem.model, setup.reference) & problem.move.moved(findings.answer)
        self._rejected: Rejections = {}
        self._last: tuple[tuple[int, int], Forecast] | None = None

    def propose(self, trials: Sequence[Trial]) -> Candidate | None:
        """Returns None if nothing is worth a trial now. The results of running trials may change that."""
        state = State(self._problem, self._findings, self._space, self._meter, trials, self._rejected, self._masked)
        for assignment, origin in seeds(state, self._earlier):
            if assignment not in state.taken:
                return self._space.candidate(assignment, origin)
        points = [trial.point for trial in trials if trial.point]
        policy, in_floats = self._policy, not self._problem.move.quantizes
        if in_floats and policy.ends_at_all_fp16 and _all_fp16_is_enough(points, self._problem):
            return None
        forecast = self._forecast(trials, points)
        may_plan = sum(trial.counts for trial in trials) < self._planned_trials
        strategies: tuple[Strategy, ...] = (*(_PLANNED if may_plan else ()), self._sampler)
        if in_floats and 0 < policy.enough_points <= len(forecast.front):
            strategies = (work_back,)
        candidates = (candidate for strategy in strategies for candidate in strategy(state, forecast))
        return next((candidate for candidate in candidates if candidate.assignment not in state.taken), None)

    def _forecast(self, trials: Sequence[Trial], points: Sequence[Point]) -> Forecast:
        moved, rejected = self._problem.move.moved, list(self._rejected.values())
        running = [moved(trial.assignment) for trial in trials if trial.status == "running" and trial.assignment]
        in_range = moved(self._findings.in_range)
        forecast = Forecast(self._problem, self._noise, in_range, points, rejected, self._allowed_noise, running)
        progress = len(points) // self._policy.trials_per_ladder, len(rejected)
        if self._last and self._last[0] == progress:
            forecast.ladder = self._last[1].ladder
        self._last = progress, forecast
        return forecast


def _all_fp16_is_enough(points: Sequence[Point], problem: Problem) -> bool:
    """Tells whether all-FP16 passes, and a point that qualifies is as fast as any that the guards allow could be."""
    goals = problem.goals
    if not (everything := find_origin(points, "all-fp16")) or not goals.passes(everything.measurement.scores):
        return False
    if any(point.eligible and point.assignment.narrowed[problem.free].all() for point in points):
        points = [point for point in points if point.eligible]
    least = max(point.speed_bounds(goals.objective)[0] for point in points)
    return any(point.qualifies(goals) for point in points if point.speed_bounds(goals.objective)[1] >= least)
