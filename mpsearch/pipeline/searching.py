"""The stages of a search, in order: baselines, localization, trials, confirmation."""

import logging
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mpsearch.analysis.edge import allowed_noise
from mpsearch.analysis.localize import Localizer, without_emulation
from mpsearch.pipeline.preparation import Setup
from mpsearch.records.assignment import Assignment
from mpsearch.records.findings import Findings
from mpsearch.records.front import Point, find_origin
from mpsearch.records.options import Options
from mpsearch.records.progress import Deadline, OutOfTimeError, Progress
from mpsearch.search.confirm import Confirmation
from mpsearch.search.loop import TrialLoop
from mpsearch.search.measuring import EngineMeter, Meter
from mpsearch.search.planner import Budget, Planner
from mpsearch.search.space import Space
from mpsearch.search.store import Store

ENGINE_TRIALS = 30
_LOCALIZATION_SHARE, _TRIAL_SHARE = 0.6, 0.8
"""Of the time that is left when they start. Trials leave some only if there are engines to confirm."""
log = logging.getLogger(__name__)


@dataclass
class Search:
    setup: Setup
    store: Store
    meters: Sequence[Meter]
    options: Options
    deadline: Deadline
    progress: Progress
    before_finish: Callable[[Point], None]

    def run(self) -> None:
        """Returns early, with all finished trials in the store, when the deadline passes."""
        problem, first = self.setup.problem, self.meters[0]
        budget = self._budget()
        loop = TrialLoop(self.store, problem.goals, budget.trials, self.progress, self.before_finish)
        with self.store.beating(), suppress(OutOfTimeError):
            self.store.reap()
            self.progress.stage("Baselines", 2)
            # Without FP32 there would be nothing to export, so the timeout does not cut it short.
            self.limit(self.deadline.part(None))
            loop.ensure(first, Space(problem).candidate(problem.model.all_fp32(), "fp32"))
            if self._fp32_disagrees():
                return
            self._share_unusable_variants()
            self.limit(self.deadline)
            loop.ensure(first, Space(problem).candidate(problem.model.all_fp16(), "all-fp16"))
            findings = self._localize()
            if isinstance(first, EngineMeter):
                self._run_trials(loop, findings, budget, self.deadline.part(_TRIAL_SHARE))
                self.limit(self.deadline)
                self._confirm(self.deadline)
            else:
                # Localization has scored it already, so this takes no time.
                loop.ensure(first, Space(problem, findings.faults).candidate(findings.answer, "bisection"))
                self._run_trials(loop, findings, budget, self.deadline)

    def mend(self, assignments: Iterable[Assignment], refused: Collection[int]) -> None:
        """Measures each assignment with the refused nodes in FP32, whatever is left of the budget and the time."""
        problem, deadline, findings = self.setup.problem, self.deadline.part(None), self.store.findings()
        space = Space(problem, findings.faults if findings else ())
        loop = TrialLoop(self.store, problem.goals, sys.maxsize, self.progress, self.before_finish)
        self.limit(deadline)
        with self.store.beating(), suppress(OutOfTimeError):
            for assignment in assignments:
                mended = Assignment.of(assignment.fp16 & ~problem.model.mask(refused))
                loop.ensure(self.meters[0], space.candidate(mended, "build-check"))
            self._confirm(deadline)

    def _confirm(self, deadline: Deadline) -> None:
        if isinstance(first := self.meters[0], EngineMeter) and (fp32 := find_origin(self.store.points(), "fp32")):
            Confirmation(self.store, first, fp32, self.progress).run(deadline)

    def _share_unusable_variants(self) -> None:
        fp32 = find_origin(self.store.points(), "fp32")
        for meter in self.meters:
            if fp32 and isinstance(meter, EngineMeter):
                meter.unusable.update(fp32.measurement.scores.unusable)

    def _budget(self) -> Budget:
        if self.options.trials:
            return Budget(self.options.trials, explicit=True)
        if isinstance(self.meters[0], EngineMeter):
            return Budget(ENGINE_TRIALS, explicit=False)
        # Planning and storing a trial take about as long as six runs.
        reference = self.setup.reference
        runs = len(reference.samples) + 6
        affordable = self.setup.problem.runs_in(10, reference.extra_seconds(reference.variants) / runs) // runs
        return Budget(int(np.clip(affordable, 14, 40)), explicit=False)

    def limit(self, deadline: Deadline) -> None:
        if self.setup.examiner:
            self.setup.examiner.deadline = deadline
        for meter in self.meters:
            if isinstance(meter, EngineMeter):
                meter.backend.child.deadline = deadline

    def _fp32_disagrees(self) -> bool:
        fp32 = find_origin(self.store.points(), "fp32")
        if fp32 and (shortfalls := self.setup.problem.goals.shortfalls(fp32.measurement.scores)):
            log.warning(
                "The FP32 engine itself disagrees with the reference: the %s. This is no FP16 precision problem, and "
                "no search can mend it. Try --no-tf32, or find the cause with `mpsearch debug --precision fp32`.",
                shortfalls[0],
            )
            return True
        return False

    def _localize(self) -> Findings:
        """Done once for a study. Other floors than the stored ones cost only a new look for the edge."""
        problem, examiner = self.setup.problem, self.setup.examiner
        if examiner is None:
            self.store.attributes.save(findings := without_emulation(problem))
            return findings
        self.limit(self.deadline.part(_LOCALIZATION_SHARE))
        localizer = Localizer(problem, examiner, self._allowed_noise(), self.progress)

        def stored() -> bool:
            return bool((found := self.store.findings()) and found.complete)

        self.store.once("localization", stored, lambda: self.store.attributes.save(localizer.localize()), self.deadline)
        saved = self.store.findings()
        assert saved is not None
        examiner.screen = list(saved.screen)
        if saved.floors != problem.goals.floors:
            self.store.attributes.save(saved := localizer.adapt(saved))
        self.limit(self.deadline)
        return saved

    def _allowed_noise(self) -> float:
        return allowed_noise(self.setup.problem.goals, self.options.metric)

    def _run_trials(self, loop: TrialLoop, findings: Findings, budget: Budget, deadline: Deadline) -> None:
        planner = Planner(
            self.setup.problem,
            findings,
            self.setup.examiner,
            measured=isinstance(self.meters[0], EngineMeter),
            budget=budget,
            seed=self.options.seed,
            allowed_noise=self._allowed_noise(),
            earlier=self.setup.earlier,
        )
        self.progress.stage("Trials", max(budget.trials - sum(trial.counts for trial in self.store.trials()), 0))
        self.limit(deadline)
        loop.search(planner, self.meters, deadline)
        if not deadline.remaining() and not deadline.cancelled.is_set():
            log.info("Stopped by --timeout. Run the same command again to go on.")
