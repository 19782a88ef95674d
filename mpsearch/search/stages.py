"""The stages of a search: the baselines, then localization and trials for each move, then confirmation."""

import logging
import math
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from mpsearch.evidence.scoring import Screen, final_run
from mpsearch.mend.clamping import keeping_the_clamp
from mpsearch.observe.reference import open_outputs, with_variant
from mpsearch.records.assignment import Assignment
from mpsearch.records.formats import QUANTIZED, Precision
from mpsearch.records.measurement import Origin, Point, find_origin
from mpsearch.records.signature import Variant
from mpsearch.records.study import Checks, FinalRun, Findings
from mpsearch.search.calibration_check import CalibrationCheck
from mpsearch.search.confirm import Confirmation
from mpsearch.search.localization.localize import Localizer, without_emulation
from mpsearch.search.localization.noise import allowed_noise
from mpsearch.search.meters import Meter
from mpsearch.search.moves import next_problem
from mpsearch.search.planner import Planner
from mpsearch.search.problem import Problem
from mpsearch.search.rare_errors import RareErrorCheck
from mpsearch.search.setup import Setup
from mpsearch.search.space import Space
from mpsearch.search.trials import TrialLoop
from mpsearch.store.trials import Worker
from mpsearch.system.progress import OutOfTimeError

_LOCALIZATION_SHARE = 0.6
"""Localization may take this share of the time that is left."""
_MOVE_SHARE = 0.75
"""A move that is not the last may take this share of the time, and of the trials."""
_MOST_LESSONS = 3
"""The 8-bit layers are chosen again for this many calibration samples and shifted copies that rule winners out."""
log = logging.getLogger(__name__)


class Search:
    def __init__(self, setup: Setup, worker: Worker, meters: Sequence[Meter]) -> None:
        self.setup, self.meters, self.worker = setup, meters, worker
        self._study, self._deadline = worker.study, worker.deadline
        self._loop, self._policy, self._options = TrialLoop(setup, worker), meters[0].policy, setup.inputs.options
        self._trials, self._lessons = self._policy.trials, list[Variant]()
        self._rare_errors = RareErrorCheck(setup, worker, meters[0], self._lessons)
        self._calibration = CalibrationCheck(setup, worker, meters[0], self._lessons)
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
                    findings = self._localize(problem, orders_front=following not in QUANTIZED)
                    if findings.has_rounding_faults and not problem.move.quantizes:
                        self._trials = max(self._trials, self._policy.trials_for_rounding)
                    budget = self._budget(targets, findings, spent)
                    self._run_trials(
                        problem.widening(problem.model.mask(findings.wide)), findings, range(spent, budget)
                    )
                if following:
                    problem, spent = next_problem(problem, following, findings, self._study.points()), budget
            self._confirm()

    def mend(self, assignments: Iterable[Assignment], refused: Collection[int]) -> None:
        """Measures each assignment with the refused nodes in FP32, whatever is left of the budget."""
        accepted = ~self.setup.problem.model.mask(refused)
        with suppress(OutOfTimeError):
            self._add(self.setup.problem, (assignment.only(accepted) for assignment in assignments), "build-check")

    def check_further(self, point: Point, checks: Checks) -> Checks | None:
        """Runs a winner on the calibration samples, or else on shifted ones. Returns None if nothing new is learned."""
        known, grown = len(self._lessons), self._calibration.run(point, checks)
        if not grown and (shifted := self._rare_errors.run(point, checks.rare_errors)):
            grown = checks.model_copy(update={"rare_errors": checks.rare_errors | {point.trial: shifted}})
        if grown and known < len(self._lessons) <= _MOST_LESSONS:
            # Confirmation reads from the study which points are still on the front.
            self._study.save(grown)
            self._choose_pairs_again(point)
        return grown

    def run_again(self, point: Point) -> FinalRun:
        """Runs the winner once more. After the timeout, that is done only for the sake of `--validate-data`."""
        setup, meter, assignment, final = self.setup, self.meters[0], point.assignment, FinalRun()
        if not self._deadline.cancelled.is_set() and (self._deadline.remaining() or setup.validation):
            with self._deadline.limited(None), suppress(OutOfTimeError):
                final = final_run(
                    lambda: meter.build(assignment), setup.reference, setup.validation, setup.comparer, self._options
                )
                final = final.model_copy(update={"worst_case": meter.worst_case(assignment)})
        unchecked = bool(setup.validation and not final.validation and not final.missed)
        interrupted = ("The run was interrupted, so --validate-data was not checked.",) * unchecked
        return final.model_copy(update={"warnings": (*setup.survey.validation_warnings, *interrupted, *meter.warnings)})

    def _choose_pairs_again(self, failed: Point) -> None:
        """Adds a trial whose 8-bit layers also suit the samples that have ruled winners out."""
        moves = (item for item in self.problems.values() if item.move.moved(failed.assignment).any())
        if problem := next((item for item in moves if item.move.quantizes), None):
            with self._deadline.until_timeout(), suppress(OutOfTimeError):
                self._deadline.check()
                localizer = Localizer(problem, self._screen_with_lessons(), self._allowed_noise, self.worker.progress)
                origin: Origin = "calibration-check" if self._lessons[-1].kind == "calibration" else "copy-check"
                self._add(problem, [localizer.localize().answer], origin)

    def _screen_with_lessons(self) -> Screen:
        """They count on it as derived samples do, with a margin."""
        setup, reference = self.setup, self.setup.reference
        assert setup.screen is not None
        exact = open_outputs(setup.problem.model, self._options.custom_ops)
        for variant in self._lessons:
            reference = with_variant(setup.problem.model, reference, variant, exact, setup.comparer)
        return Screen(setup.screen.scorer.with_variants(replace(reference, peaks=setup.reference.peaks)))

    def _add(self, problem: Problem, assignments: Iterable[Assignment], origin: Origin) -> None:
        """Measures more trials after the search has ended, whatever is left of the budget."""
        findings = self._study.findings(problem.move.target)
        space = Space(problem, findings.faults if findings else ())
        for assignment in assignments:
            self._loop.ensure(self.meters[0], space.candidate(assignment, origin), sys.maxsize)
        self._confirm()

    def _budget(self, targets: Sequence[Precision], findings: Findings, spent: int) -> int:
        """Returns how many trials the study may have after this move. By default, later moves add to the first's."""
        move, policy = targets.index(findings.precision), self._policy
        if self._options.trials:
            return math.ceil(self._trials * _MOVE_SHARE ** (len(targets) - 1 - move))
        known = 2 + bool(self.setup.survey.listed) + len(self.setup.seeds)
        if findings.precision in QUANTIZED:
            return max(spent, known) + policy.quantized_trials
        if targets[-1] in QUANTIZED and policy.answer_is_free and findings.answer == findings.fastest:
            # Nothing faster is left to find in floats, and the front's trials are of more use in 8 bits.
            return max(spent, known) + 1
        return math.ceil(self._trials * _MOVE_SHARE**-move)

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
        """Localizes once for a study and a move, whichever worker or run gets there first."""
        study, move = self._study, problem.move
        if self.setup.screen is None:
            study.save(findings := without_emulation(problem))
            return findings
        localizer = Localizer(problem, self.setup.screen, self._allowed_noise, self.worker.progress)

        def is_done() -> bool:
            found = study.findings(move.target)
            return bool(found and found.complete and move.starts_where(found.answer))

        def localize() -> None:
            with self._deadline.limited(_LOCALIZATION_SHARE):
                study.save(localizer.localize(orders_front))

        self.worker.peers.once("localization", is_done, localize)
        stored = study.findings(move.target)
        assert stored is not None
        with self._deadline.limited(_LOCALIZATION_SHARE):
            if (findings := localizer.resume(stored)) is not stored:
                study.save(findings)
        return findings

    def _run_trials(self, problem: Problem, findings: Findings, budget: range) -> None:
        problem = keeping_the_clamp(problem, self.setup.reference, problem.move.moved(findings.in_range))
        if self._policy.answer_is_free:
            self._loop.ensure(
                self.meters[0], Space(problem, findings.faults).candidate(findings.answer, "bisection"), budget.stop
            )
        planner = Planner(
            problem, findings, self.meters[0], budget, self._options.seed, self._allowed_noise, self.setup.seeds
        )
        self.worker.progress.stage("Trials", max(budget.stop - sum(trial.counts for trial in self._study.trials()), 0))
        with self._deadline.limited(1 - self._policy.confirmation_share):
            self._loop.search(planner, self.meters, budget.stop)
            if not self._deadline.remaining() and not self._deadline.cancelled.is_set():
                log.info("Stopped by --timeout. Run the same command again to go on.")

    def _confirm(self) -> None:
        if self._policy.confirmation_share and (fp32 := find_origin(self._study.points(), "fp32")):
            Confirmation(self.setup, self.worker, self.meters[0], fp32).run()
