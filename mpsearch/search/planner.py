"""Decides what to measure next, from the study's trials alone, so that any worker or later run can go on."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpsearch.analysis.bisection import next_steps
from mpsearch.analysis.edge import Attempt
from mpsearch.analysis.examiner import Examiner
from mpsearch.analysis.groups import split_by
from mpsearch.analysis.noise import NoiseModel
from mpsearch.analysis.problem import Problem
from mpsearch.records.assignment import Assignment, Mask
from mpsearch.records.findings import Findings
from mpsearch.records.front import Origin, Point, find_origin
from mpsearch.search.forecast import Forecast
from mpsearch.search.space import Sampler, Space
from mpsearch.search.store import Candidate, Trial, barred

_SAMPLER_SHARE = 0.2
_ENGINE_LEAST_GAIN, _ENGINE_LEAST_PROMISE, _LEAST_PROMISE = 0.01, 0.01, 0.0003
_CORRECTED_TRIES, _MOST_REJECTIONS, _MOST_ASKS, _MOST_NEIGHBOUR_GROUPS = 3, 6, 24, 48


@dataclass(frozen=True)
class Budget:
    trials: int
    explicit: bool
    """The user asked for this many, so the search does not stop at the first sign that little is left."""


class Planner:
    def __init__(
        self,
        problem: Problem,
        findings: Findings,
        examiner: Examiner | None,
        *,
        measured: bool,
        budget: Budget,
        seed: int,
        allowed_noise: float,
        earlier: Sequence[tuple[Mask, Origin]] = (),
    ) -> None:
        """`measured` says that trials are engine builds; `earlier` holds the answers of other searches."""
        self._problem, self._findings, self._examiner, self._measured = problem, findings, examiner, measured
        self._budget, self._seed, self._allowed_noise, self._earlier = budget, seed, allowed_noise, earlier
        self._space = Space(problem, findings.faults)
        self._noise = replace(NoiseModel.prior(problem.model), site_noise=findings.site_noise)
        self._rejected: dict[Assignment, tuple[Attempt, float]] = {}
        self._forecast: tuple[tuple[int, int], Forecast] | None = None
        self._sampler: Sampler | None = None
        self._taught: set[int] = set()

    def propose(self, trials: Sequence[Trial]) -> Candidate | None:
        """None if nothing is worth a trial now; the results of running trials may change that."""
        taken = barred(trials)
        for trial in trials:
            if trial.status == "lost" and trial.assignment and trial.assignment not in taken:
                return self._space.candidate(trial.assignment, trial.origin)
        for assignment, origin in self._seeds():
            if assignment not in taken:
                return self._space.candidate(assignment, origin)
        points = [trial.point for trial in trials if trial.point]
        if self._settled(points):
            return None
        spent = sum(trial.counts for trial in trials)
        forecast, rejections = self._forecast_for(points), 0
        may_plan = self._measured or spent < self._budget.trials * (1 - _SAMPLER_SHARE)
        running = [trial.assignment.fp16 for trial in trials if trial.status == "running" and trial.assignment]
        for fp16, origin in itertools.chain(
            self._mend(forecast, points), self._fill(forecast, running) if may_plan else ()
        ):
            assignment = Assignment.of(fp16)
            if assignment not in taken and assignment not in self._rejected and rejections < _MOST_REJECTIONS:
                if self._worth_building(assignment):
                    return self._space.candidate(assignment, origin)
                rejections += 1
        return self._sample(forecast, trials, taken)

    def _seeds(self) -> Iterator[tuple[Assignment, Origin]]:
        yield self._problem.model.all_fp32(), "fp32"
        yield self._problem.model.all_fp16(), "all-fp16"
        yield self._findings.answer, "bisection"
        for fp16, origin in self._earlier:
            yield Assignment.of(self._problem.legal(fp16)), origin
        # Where the cost model sees no gain, the device may still disagree.
        if self._findings.answer.fp16.sum() * 2 < self._findings.in_range.fp16.sum():
            widest = self._findings.in_range.fp16.copy()
            widest[[node for fault in self._findings.faults for node in fault.nodes]] = False
            if self._worth_building(assignment := Assignment.of(widest)):
                yield assignment, "bisection"

    def _settled(self, points: Sequence[Point]) -> bool:
        """With no target to trade against, a passing all-FP16 that is also fastest ends an engine search."""
        goals, everything = self._problem.goals, find_origin(points, "all-fp16")
        if not self._measured or self._budget.explicit or goals.target_qps or not everything:
            return False
        least = max(point.speed_bounds(goals.objective)[0] for point in points)
        fast = [point for point in points if point.speed_bounds(goals.objective)[1] >= least]
        return goals.passes(everything.measurement.scores) and any(point.qualifies(goals) for point in fast)

    def _forecast_for(self, points: Sequence[Point]) -> Forecast:
        """Emulated trials of a long model are cheaper than a new ladder, so there several share one."""
        step = 1 if self._measured else 1 + len(self._problem.model.nodes) // 1500
        forecast = Forecast(
            self._problem,
            self._noise,
            self._findings.in_range.fp16,
            points,
            list(self._rejected.values()),
            self._allowed_noise,
        )
        state = len(points) // step, len(self._rejected)
        if self._forecast and self._forecast[0] == state:
            forecast.ladder = self._forecast[1].ladder
        self._forecast = state, forecast
        return forecast

    def _worth_building(self, assignment: Assignment) -> bool:
        """The screen: by emulation, and on an engine backend with every sample."""
        if self._examiner is None:
            return True
        if self._measured:
            scores = self._examiner.examine(assignment)
            fails = not self._problem.goals.passes(scores)
        else:
            fails = self._examiner.hopeless(scores := self._examiner.on(assignment, self._examiner.screen))
        if fails:
            self._rejected[assignment] = Attempt(assignment.fp16, self._problem.goals.load(scores)), scores.noise
        return not fails

    def _mend(self, forecast: Forecast, points: Sequence[Point]) -> Iterator[tuple[Mask, Origin]]:
        """When the engine fails what emulation passed: the corrected noise model first, then bisection."""
        problem, cost, answer = self._problem, forecast.cost, self._findings.answer
        failed = [point for point in points if point.eligible and not point.qualifies(problem.goals)]
        targets = [point for point in failed if point.origin == "bisection" or point.assignment == answer]
        if not self._measured or not targets:
            return
        target = min(targets, key=lambda point: cost.total(point.assignment.fp16))
        whole, top = target.assignment.fp16, cost.total(problem.forced)
        least = _ENGINE_LEAST_GAIN * (top - cost.total(whole))
        if least <= 0:
            return
        passed = [problem.forced, *(point.assignment.fp16 for point in points if point.qualifies(problem.goals))]
        tries = sum(point.origin == "engine-bisection" for point in points)
        if tries < _CORRECTED_TRIES and not forecast.is_gross(target, self._noise):
            best = min(map(cost.total, passed))
            fitting = [rung for rung in forecast.ladder if rung.noise <= forecast.budget and rung.cost < best - least]
            yield from ((forecast.trimmed(rung.fp16), "engine-bisection") for rung in fitting[-1:])
        weight = np.maximum(cost.gain, 0) + least / len(whole)
        good = max(passed, key=lambda fp16: weight[fp16].sum())
        failures = [point.assignment.fp16 for point in failed]
        for step in next_steps(good, whole, failures, problem.groups, weight, least):
            yield step, "engine-bisection"
        yield forecast.trimmed(good), "engine-bisection"

    def _fill(self, forecast: Forecast, running: Sequence[Mask]) -> Iterator[tuple[Mask, Origin]]:
        """The point that just reaches the target, then those that promise the most hypervolume."""
        rungs = [rung.fp16 for rung in forecast.ladder if rung.noise <= forecast.budget]
        if self._measured and (target := self._problem.goals.target_qps):
            best = max((p.similarity for p in forecast.front if p.speed_bounds("qps")[0] >= target), default=0.0)
            reaching = next((fp16 for fp16 in rungs if forecast.speed(fp16) >= 1.03 * target), None)
            if reaching is not None and 1 - forecast.similarity(reaching) < 0.8 * (1 - best):
                yield forecast.trimmed(reaching), "planned"
        least = _ENGINE_LEAST_PROMISE if self._measured and not self._budget.explicit else _LEAST_PROMISE
        forecast.expect(running)
        promising = [(forecast.promise(fp16), fp16) for fp16 in (*rungs, *self._neighbours(forecast))]
        for promise, fp16 in sorted(promising, key=lambda pair: -pair[0])[:16]:
            if promise >= least and not forecast.crowds_the_fastest(trimmed := forecast.trimmed(fp16)):
                yield trimmed, "planned"

    def _neighbours(self, forecast: Forecast) -> Iterator[Mask]:
        """Front points with one group switched, which fill the ladder's wide gaps in a model of few groups."""
        groups = split_by(np.flatnonzero(forecast.allowed & self._problem.free), self._problem.groups)
        for point in forecast.front if len(groups) <= _MOST_NEIGHBOUR_GROUPS else ():
            for group in groups:
                fp16 = point.assignment.fp16
                fp16[group] = not fp16[group].all()
                yield fp16

    def _sample(self, forecast: Forecast, trials: Sequence[Trial], taken: set[Assignment | None]) -> Candidate | None:
        goals = self._problem.goals
        # Workers and later runs start at other trial counts, and so do not repeat each other's proposals.
        self._sampler = self._sampler or Sampler(self._space, (self._seed + len(trials)) % 2**32)
        for trial in trials:
            if (point := trial.point) and trial.number not in self._taught:
                self._taught.add(trial.number)
                own = trial.origin == "sampler" and trial.parameters.keys() == self._space.distributions.keys()
                parameters = trial.parameters if own else self._space.encode(point.assignment.fp16)
                load = goals.load(point.measurement.scores)
                self._sampler.learn(parameters, point.speed(goals.objective), point.similarity, load)
        optimism, least = (0.3, _LEAST_PROMISE) if self._budget.explicit else (0.0, _ENGINE_LEAST_PROMISE)
        for _ in range(_MOST_ASKS * (4 if self._budget.explicit else 1)):
            parameters = self._sampler.ask()
            fp16 = self._space.decode(parameters, forecast.ladder)
            if self._measured:
                fp16 &= forecast.allowed
            for assignment in dict.fromkeys(map(Assignment.of, (forecast.trimmed(fp16), fp16))):
                if assignment in taken or assignment in self._rejected or forecast.crowds_the_fastest(assignment.fp16):
                    continue
                if not self._measured or (
                    forecast.promise(assignment.fp16, optimism) >= least and self._worth_building(assignment)
                ):
                    return self._space.candidate(assignment, "sampler", parameters)
        return None
