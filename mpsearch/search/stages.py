"""The stages of a search: the baselines, then localization and trials for each move, then confirmation."""

import logging
import math
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from mpsearch.evidence.scoring import all_metrics, score_run
from mpsearch.mend.clamping import mask_makers
from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import CandidateError
from mpsearch.records.formats import QUANTIZED, Precision
from mpsearch.records.measurement import Point, find_origin
from mpsearch.records.study import Findings
from mpsearch.search.choice import with_checks
from mpsearch.search.confirm import Confirmation
from mpsearch.search.localization.localize import Localizer, without_emulation
from mpsearch.search.localization.noise import allowed_noise
from mpsearch.search.meters import Meter
from mpsearch.search.moves import next_problem
from mpsearch.search.planner import Planner
from mpsearch.search.problem import Problem
from mpsearch.search.setup import Setup
from mpsearch.search.space import Space
from mpsearch.search.trials import TrialLoop
from mpsearch.store.workers import Worker
from mpsearch.system.progress import OutOfTimeError

_LOCALIZATION_SHARE = 0.6
"""Localization may take this share of the time that is left."""
_MOVE_SHARE = 0.75
"""A move that is not the last may take this share of the time, and of the trials."""

log = logging.getLogger(__name__)


class Search:
    def __init__(self, setup: Setup, worker: Worker, meters: Sequence[Meter]) -> None:
        self.setup, self.meters, self.worker = setup, meters, worker
        self._study, self._deadline = worker.study, worker.deadline
        self._loop, self._policy, self._options = TrialLoop(setup, worker), meters[0].policy, setup.inputs.options
        self._goals = setup.problem.goals
        self._counterexamples = setup.reference.of_kind("counterexample")
        self.problems: dict[Precision, Problem] = {}
        """The problem of each move that it has come to."""
        self._allowed_noise = allowed_noise(setup.problem.goals, self._options.metric)

    def run(self) -> None:
        """Returns early, with all finished trials in the study, when the deadline passes."""
        problem, targets, spent = self.setup.problem, self.setup.problem.precisions[1:], 0
        with suppress(OutOfTimeError):
            if not self._measure_baselines():
                return
            for target, following in zip(targets, [*targets[1:], None], strict=True):
                with self._deadline.limited(_MOVE_SHARE if following else 1):
                    self.problems[target] = problem
                    is_final = not (following in QUANTIZED or self._counterexamples)
                    findings = self._localize(problem, orders_front=is_final and not self._policy.enough_points)
                    budget = self._budget(targets, findings, spent)
                    self._run_trials(problem, findings, range(spent, budget))
                if following:
                    points = with_checks(self._study.points(), self._study.checks(), self._goals)
                    problem, spent = next_problem(problem, following, findings, points), budget
            self._confirm()

    def keep_in_fp32(self, assignments: Iterable[Assignment], refused: Collection[int]) -> None:
        """Measures each assignment with the refused nodes in FP32, whatever is left of the budget."""
        problem, findings = self.setup.problem, self._study.findings(self.setup.problem.move.target)
        space, accepted = Space(problem, findings.faults if findings else ()), ~problem.model.mask(refused)
        with suppress(OutOfTimeError):
            for assignment in assignments:
                candidate = space.candidate(assignment.only(accepted), "build-check")
                self._loop.ensure(self.meters[0], candidate, sys.maxsize)
            self._confirm()

    def bounds_that_fail(self, point: Point) -> dict[str, float] | None:
        """Returns the similarity bounds of a trial that lacks the margin on counterexamples found after it."""
        if not (self._counterexamples and point.assignment.precisions):
            return None
        reference = replace(self.setup.reference, cases={case.id: case for case in self._counterexamples})
        with suppress(CandidateError, OutOfTimeError), closing(self.meters[0].build(point.assignment)) as engine:
            scores = score_run(engine.run, reference, self.setup.inputs.comparer).outputs
            bounds = {name: score.similarity_bound for name, score in scores.items() if self._goals.floors[name]}
            return None if self._goals.passes(point.measurement.scores.with_bounds(bounds)) else bounds
        return None

    def run_again(self, point: Point) -> tuple[dict[str, dict[str, float]], float | None]:
        """Returns the winner's similarity by every metric, and in its worst case, if there is time to find them."""
        meter, inputs = self.meters[0], self.setup.inputs
        if self._deadline.cancelled.is_set() or self._deadline.has_timed_out():
            return {}, None
        with suppress(CandidateError, OutOfTimeError), closing(meter.build(point.assignment)) as engine:
            metrics = all_metrics(engine.run, self.setup.reference, inputs.comparer, inputs.options)
            return metrics, meter.worst_case(point.assignment)
        return {}, None

    def _budget(self, targets: Sequence[Precision], findings: Findings, spent: int) -> int:
        """Returns how many trials the study may have after this move. By default, later moves add to the first's."""
        move, policy = targets.index(findings.precision), self._policy
        if self._options.trials:
            return math.ceil(policy.trials * _MOVE_SHARE ** (len(targets) - 1 - move))
        known = 2 + len(self.setup.survey.seeds)
        if findings.precision in QUANTIZED:
            return max(spent, known) + policy.quantized_trials
        if targets[-1] in QUANTIZED and policy.answer_is_free and findings.answer == findings.fastest:
            # Nothing faster is left to find in floats, and the front's trials are of more use in 8 bits.
            return max(spent, known) + 1
        return math.ceil(policy.trials * _MOVE_SHARE**-move)

    def _measure_baselines(self) -> bool:
        """Returns False if FP32 itself misses the floor, so that there is nothing to search."""
        problem, space, budget = self.setup.problem, Space(self.setup.problem), self._policy.trials
        self.worker.peers.reap()
        self.worker.progress.stage("Baselines", 2)
        # Without FP32 there would be nothing to export, so the timeout does not cut it short.
        with self._deadline.limited(None):
            self._loop.ensure(self.meters[0], space.candidate(problem.model.all_fp32(), "fp32"), budget)
        fp32 = find_origin(self._study.points(), "fp32")
        if fp32 and (shortfalls := problem.goals.shortfalls(fp32.measurement.scores)):
            log.warning(
                "The FP32 engine itself disagrees with the reference: the %s. This is no FP16 precision problem, and "
                "no search can mend it. Try --no-tf32, or find the cause with `mpsearch debug --precision fp32`.",
                shortfalls[0],
            )
            return False
        self._loop.ensure(self.meters[0], space.candidate(problem.model.all_fp16(), "all-fp16"), budget)
        if listed := self.setup.survey.listed:
            self._loop.ensure(self.meters[0], space.candidate(listed, "layer-precisions"), sys.maxsize)
        return True

    def _localize(self, problem: Problem, orders_front: bool) -> Findings:
        """Localizes once for a study and a move, whichever worker gets there first, and again for a counterexample."""
        study, move = self._study, problem.move
        if (screen := self.setup.screen) is None:
            study.save(findings := without_emulation(problem))
            return findings
        localizer = Localizer(problem, screen, self._allowed_noise, self.worker.progress)

        def is_done() -> bool:
            found = study.findings(move.target)
            if not (found and found.complete and move.starts_where(found.answer)):
                return False
            return not self._counterexamples or self._goals.passes(screen.score(found.answer))

        def localize() -> None:
            with self._deadline.limited(_LOCALIZATION_SHARE):
                study.save(localizer.localize(orders_front))

        self.worker.peers.once("localization", is_done, localize)
        stored = study.findings(move.target)
        assert stored is not None
        with self._deadline.limited(_LOCALIZATION_SHARE):
            if (findings := localizer.resume(stored, orders_front)) is not stored:
                study.save(findings)
        return findings

    def _run_trials(self, problem: Problem, findings: Findings, budget: range) -> None:
        masks = mask_makers(problem.model, self.setup.reference) & problem.move.moved(findings.in_range)
        problem = problem.widening(problem.model.mask(findings.wide)).pinning(masks)
        if self._policy.answer_is_free or self._counterexamples:
            space = Space(problem, findings.faults)
            answer = space.candidate(findings.answer, "mend" if self._counterexamples else "bisection")
            self._loop.ensure(self.meters[0], answer, sys.maxsize if self._counterexamples else budget.stop)
        planner = Planner(self.setup, problem, findings, self.meters[0], budget)
        self.worker.progress.stage("Trials", max(budget.stop - sum(trial.counts for trial in self._study.trials()), 0))
        with self._deadline.limited(1 - self._policy.confirmation_share):
            self._loop.search(planner, self.meters, budget.stop)
            if not self._deadline.remaining() and not self._deadline.cancelled.is_set():
                log.info("Stopped by --timeout. Run the same command again to go on.")

    def _confirm(self) -> None:
        if self._policy.confirmation_share and (fp32 := find_origin(self._study.points(), "fp32")):
            Confirmation(self.setup, self.worker, self.meters[0], fp32).run()
