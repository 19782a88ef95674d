"""Proposes what Optuna's TPE sampler suggests."""

from collections.abc import Iterator

import optuna

from mpsearch.search.forecast import Forecast
from mpsearch.search.proposals import State
from mpsearch.store.study import Candidate


class Sampler:
    """Asks in a study of its own in memory, so that proposals that are not worth a build leave no trial."""

    def __init__(self, seed: int) -> None:
        self._seed, self._taught = seed, set[int]()
        self._study: optuna.Study | None = None

    def __call__(self, state: State, forecast: Forecast) -> Iterator[Candidate]:
        study, policy, move = self._learn(state), state.meter.policy, state.problem.move
        for _ in range(policy.sampler_asks):
            asked = study.ask(state.space.distributions)
            # Its result, if it gets one, comes back through `_learn`.
            study.tell(asked, state=optuna.trial.TrialState.FAIL)
            sampled, optimism = state.space.decode(asked.params, forecast.ladder), policy.sampler_optimism
            sampled = sampled if optimism is None else sampled & forecast.allowed
            for assignment in dict.fromkeys(map(move.apply, (forecast.trimmed(sampled), sampled))):
                if not state.is_new(assignment) or forecast.crowds_the_fastest(moved := move.moved(assignment)):
                    continue
                if optimism is None or (
                    forecast.promise(moved, optimism) >= policy.least_promise and state.passes_screen(assignment)
                ):
                    yield state.space.candidate(assignment, "sampler", asked.params)

    def _learn(self, state: State) -> optuna.Study:
        if self._study is None:
            # Workers and later runs start at other trial counts, and so do not repeat each other's proposals.
            seed = (self._seed + len(state.trials)) % 2**32
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=2, multivariate=True)
            self._study = optuna.create_study(directions=["maximize"] * 2, sampler=sampler)
        space, goals = state.space, state.problem.goals
        for trial in state.trials:
            if (
                (point := trial.point)
                and trial.number not in self._taught
                and state.problem.move.reaches(point.assignment)
            ):
                self._taught.add(trial.number)
                own = trial.origin == "sampler" and trial.parameters.keys() == space.distributions.keys()
                lesson = optuna.trial.create_trial(
                    params=dict(trial.parameters) if own else space.encode(point.assignment),
                    distributions=space.distributions,
                    values=[point.speed(goals.objective), 0 if point.measurement.scores.failure else point.similarity],
                    constraints={"load": min(goals.load(point.measurement.scores) - 1, 1e6)},
                )
                self._study.add_trial(lesson)
        return self._study
