"""Localization by emulation: which ranges need FP32 and why, and the fastest assignment that then qualifies."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mpsearch.analysis.bisection import descend
from mpsearch.analysis.edge import LEAST_GAIN, Attempt, noise_budget
from mpsearch.analysis.examiner import Examiner
from mpsearch.analysis.groups import connected_parts
from mpsearch.analysis.noise import NoiseModel
from mpsearch.analysis.problem import Problem
from mpsearch.analysis.ranges import RangeSuspects
from mpsearch.analysis.reference import inner_tensors
from mpsearch.analysis.sensitivity import Sensitivity
from mpsearch.analysis.shadow import Evidence, weigh_evidence
from mpsearch.analysis.tradeoff import cheapest, make_ladder
from mpsearch.backends.emulator import Emulator
from mpsearch.records.assignment import Assignment, Mask
from mpsearch.records.errors import CandidateError
from mpsearch.records.findings import Fault, Findings
from mpsearch.records.progress import OutOfTimeError, Progress


def without_emulation(problem: Problem) -> Findings:
    """Nothing is known, so the engine's own bisection starts from all-FP16."""
    allowed = problem.legal(problem.model.flexible)
    fastest = Assignment.of(cheapest(problem.cost, allowed, problem.forced))
    return Findings(
        faults=(),
        in_range=Assignment.of(allowed),
        fastest=fastest,
        answer=fastest,
        site_noise=NoiseModel.prior(problem.model).site_noise,
        screen=(),
        evaluations=0,
        floors=problem.goals.floors,
        complete=True,
    )


class Localizer:
    """Every stage keeps `best` up to date, so running out of time leaves a usable answer."""

    def __init__(self, problem: Problem, examiner: Examiner, allowed_noise: float, progress: Progress) -> None:
        self._problem, self._examiner, self._allowed_noise, self._progress = problem, examiner, allowed_noise, progress
        self._learned = Sensitivity(problem, examiner, NoiseModel.prior(problem.model), progress)
        self._attempts: list[Attempt] = []
        self._evidence = Evidence({}, {})
        self._best = problem.forced

    def localize(self) -> Findings:
        problem, suspects, complete = self._problem, RangeSuspects(self._problem, self._examiner), False
        with suppress(OutOfTimeError):
            self._progress.stage("Value ranges")
            self._examiner.choose_screen(Assignment.of(suspects.in_range()))
            if suspects.tensors:
                self._attempt(self._trimmed(suspects.in_range()))
                suspects.prove(self._budget(seconds=30, runs_each=3, least=8, most=64))
            allowed = suspects.in_range()
            easy = self._attempt(self._trimmed(allowed)) & self._attempt(allowed, keep=False)
            if not easy:
                self._evidence = self._shadow(allowed)
            # With nothing left to mend, probes serve only to order the front.
            probes = self._budget(8, 2, 20, 48) if easy else self._budget(120, 2, 40, 240)
            self._progress.stage("Bisection", probes)
            underflowing = [problem.model.touching[name][0] for name in self._evidence.underflows]
            steering = [*list(self._evidence.jumps)[:4], *underflowing]
            self._learned.explore(allowed, steering, self._allowed_noise, probes)
            self._find_edge(allowed)
            complete = True
        return self._findings(suspects.in_range(), suspects.faults(), complete)

    def adapt(self, earlier: Findings) -> Findings:
        """The answer for other floors, from what an earlier localization learned."""
        self._learned.noise = replace(self._learned.noise, site_noise=earlier.site_noise)
        complete = False
        with suppress(OutOfTimeError):
            if not self._attempt(earlier.fastest.fp16):
                self._attempt(earlier.answer.fp16)
                self._find_edge(earlier.in_range.fp16)
            complete = True
        of_range = [fault for fault in earlier.faults if not earlier.in_range.fp16[list(fault.nodes)].any()]
        return self._findings(earlier.in_range.fp16, of_range, complete)

    def _budget(self, seconds: float, runs_each: int, least: int, most: int) -> int:
        extra = self._examiner.reference.extra_seconds(self._examiner.screen[:2]) / 2
        return int(np.clip(self._problem.runs_in(seconds, extra) // runs_each, least, most))

    def _trimmed(self, fp16: Mask) -> Mask:
        return cheapest(self._problem.cost, fp16, self._problem.forced)

    def _attempt(self, fp16: Mask, keep: bool = True) -> bool:
        scores = self._examiner.examine(Assignment.of(fp16))
        load = self._problem.goals.load(scores)
        self._attempts.append(Attempt(fp16, load))
        self._learned.observe(fp16, scores.noise)
        if keep and load <= 1 and self._problem.cost.total(fp16) < self._problem.cost.total(self._best):
            self._best = fp16
        return load <= 1

    def _shadow(self, fp16: Mask) -> Evidence:
        model, examiner = self._problem.model, self._examiner
        examiner.deadline.check()
        emulator = Emulator(model, examiner.custom_ops, exposed=inner_tensors(model))
        # A shadow run holds every tensor twice, which a corner of the shapes may be too large for.
        corners = [index for index, variant in examiner.reference.variants.items() if variant.kind == "corner"]
        sample = examiner.reference.samples[next((index for index in examiner.screen if index not in corners), 0)]
        try:
            return weigh_evidence(
                model, emulator.run(model.all_fp32(), sample), emulator.run(Assignment.of(fp16), sample)
            )
        except CandidateError:
            return Evidence({}, {})

    def _find_edge(self, allowed: Mask) -> None:
        """Climbs the ladder, correcting the noise model at each step; then bisects what is still FP32."""
        problem, cost, fastest = self._problem, self._problem.cost, self._trimmed(allowed)
        worthwhile = LEAST_GAIN * (cost.total(problem.forced) - cost.total(fastest))
        rounds = self._budget(50, 5, 5, 12)
        self._progress.stage("Fastest that passes", rounds)
        for _ in range(rounds):
            if cost.total(self._best) <= cost.total(fastest):
                return
            self._learned.refit()
            budget = noise_budget(self._attempts, self._learned.noise, self._allowed_noise)
            ladder = make_ladder(cost, self._learned.noise, allowed, problem.forced, problem.groups, 2 * budget)
            better = [rung for rung in ladder if rung.cost < cost.total(self._best)]
            steps = [rung for rung in better if rung.noise <= budget][::-1] or better[:1]
            tried = {attempt.fp16.tobytes() for attempt in self._attempts}
            step = next((mask for rung in steps if (mask := self._trimmed(rung.fp16)).tobytes() not in tried), None)
            if step is None:
                break
            self._attempt(step)
            self._progress.advance()
        weight = np.maximum(cost.gain, 0) + worthwhile / len(fastest)
        steps_left = self._budget(25, 4, 4, 32)
        reached = descend(self._attempt, self._best, fastest, problem.groups, weight, steps_left, worthwhile)
        self._attempt(self._trimmed(reached))
        self._learned.refit()

    def _findings(self, allowed: Mask, faults: list[Fault], complete: bool) -> Findings:
        fastest = self._trimmed(allowed)
        if complete:
            faults = [*faults, *self._rounding_faults(fastest & ~self._best)]
        return Findings(
            faults=tuple(sorted(faults, key=lambda fault: fault.nodes)),
            in_range=Assignment.of(allowed),
            fastest=Assignment.of(fastest),
            answer=Assignment.of(self._best),
            site_noise=self._learned.noise.site_noise,
            screen=tuple(self._examiner.screen),
            evaluations=self._examiner.evaluations,
            floors=self._problem.goals.floors,
            complete=complete,
        )

    def _rounding_faults(self, kept: Mask) -> list[Fault]:
        model, noise, faults = self._problem.model, self._learned.noise, []
        underflows, labels = self._evidence.underflows, self._examiner.reference.labels
        where = next(
            (f"; the hardest sample is one {labels[index]}" for index in self._examiner.screen[:1] if index in labels),
            "",
        )
        for part in connected_parts(model, kept):
            error = math.sqrt(min(noise.predict(self._best | model.mask(part)) - noise.predict(self._best), 1))
            effect = f"FP16 here adds an estimated relative error of {error:.2g}{where}"
            tiny = [name for position in part for name in model.nodes[position].writes if name in underflows]
            if tiny and len(part) <= 4 * len(tiny):
                reason = f"underflow: {underflows[tiny[0]]:.0%} of the values of '{tiny[0]}' are below 1e-06; {effect}"
                faults.append(Fault(kind="underflow", nodes=tuple(part.tolist()), reason=reason))
            else:
                faults.append(Fault(kind="rounding", nodes=tuple(part.tolist()), reason=f"rounding: {effect}"))
        return faults
