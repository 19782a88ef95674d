"""A study's points at one moment, with all that checks have shown of them, and the choice among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from mpsearch.model.graph import Model
from mpsearch.records.errors import InputError
from mpsearch.records.evidence import Checks, Look
from mpsearch.records.formats import Precision
from mpsearch.records.manifest import BuildSettings
from mpsearch.records.measurement import Choice, OutputScore, Point, Scores, Timing, faster_than, find_origin
from mpsearch.records.study import Findings, Request
from mpsearch.search.choice import choose, finalists, judge, with_checks, with_confirmations
from mpsearch.store.study import StoredStudy


@dataclass(frozen=True)
class Standings:
    """The points, as one request judges them."""

    model: Model
    study: StoredStudy
    request: Request
    checks: Checks
    points: Sequence[Point]
    contenders: Sequence[Point]
    """FP32, then the rest of the front by first timings. Only these were timed again, so only these compete.

    Empty while the search is still running.
    """
    drops_tf32: bool = False
    """No trial qualifies, so the FP32 point stands for the reference itself, which has no TF32."""

    @classmethod
    def of(cls, model: Model, study: StoredStudy, request: Request, checks: Checks) -> Self:
        goals, confirmations = request.goals, study.confirmations()
        points = with_checks(study.points(), checks, goals)
        if (fp32 := find_origin(points, "fp32")) is None:
            raise InputError(f"The study in {study.database.label} has no finished trial yet. Run `mpsearch optimize`.")
        if (qps := study.description.qps_without_tf32) and not any(point.qualifies(goals) for point in points):
            exact = _as_reference(fp32, qps)
            return cls(model, study, request, checks, [exact if p is fp32 else p for p in points], [exact], True)
        both = points, finalists(points, fp32, goals, confirmations)
        points, contenders = (with_checks(with_confirmations(item, confirmations), checks, goals) for item in both)
        return cls(model, study, request, checks, points, contenders)

    def knowing(self, checks: Checks) -> "Standings":
        return self.of(self.model, self.study, self.request, checks)

    def is_reference(self, point: Point) -> bool:
        return self.drops_tf32 and point.origin == "fp32"

    def build_settings(self, point: Point) -> BuildSettings:
        build = self.study.description.build
        return build.model_copy(update={"tf32": False}) if self.is_reference(point) else build

    def has_tf32(self, point: Point) -> bool:
        return self.study.description.tf32 and self.build_settings(point).tf32

    def is_exact(self, point: Point) -> bool:
        """Tells whether the point is the original model in FP32, with TF32 off."""
        description = self.study.description
        changed = description.rescaling or description.build.fp16_io or description.build.replaces_pairs
        return not (point.assignment.precisions or changed or self.has_tf32(point))

    def looks_at(self, point: Point) -> list[Look]:
        return self.checks.looks_at(point.trial, self.is_reference(point))

    def unnamed_steering(self, point: Point) -> int:
        """Returns how many samples had a part in choosing the point, and were stored without their keys."""
        study = self.study.description
        return self.checks.unnamed.get(point.origin, 0) if study.identity.is_current else study.data.real_count

    def concluded(self, point: Point, look: Look) -> Look:
        """Returns a look with every failure that is known of its point. No later look erases one."""
        goals = self.request.goals
        own = tuple(f"The {text}." for text in goals.shortfalls(point.measurement.scores)), ()
        known = [(look.refutations, look.rejections), own, *(item.judged_by(goals) for item in self.looks_at(point))]
        refutations, rejections = (next(filter(None, column), ()) for column in zip(*known, strict=True))
        found = {"refutations": refutations, "rejections": rejections, "goals": goals}
        found |= {"status": "failed", "doubt": ""} if refutations or rejections else {}
        return look.model_copy(update=found | {"trial": point.trial, "drops_tf32": self.is_reference(point)})

    @cached_property
    def findings(self) -> dict[Precision, Findings | None]:
        return {precision: self.study.findings(precision) for precision in self.study.description.precisions[1:]}

    @property
    def stopped_early(self) -> bool:
        """Whether time or trials ran out before the answer of each localization was measured."""
        # No search starts if FP32 itself fails.
        if not self.contenders or not (any(self.findings.values()) or self.contenders[0].qualifies(self.request.goals)):
            return False
        measured = {point.assignment for point in self.points}
        return not all(found and found.complete and found.answer in measured for found in self.findings.values())

    def choose(self, trial: int | None = None) -> Choice:
        goals = self.request.goals
        choice = choose(self.contenders, self.contenders[0], goals)
        if trial is None:
            return replace(choice, buys_nothing=choice.buys_nothing and self._nothing_is_faster())
        point = next((point for point in self.points if point.trial == trial), None)
        if point is None or point.measurement.timing is None:
            numbers = ", ".join(str(point.trial) for point in choice.front)
            raise InputError(f"The study has no trial {trial} that ran. The front's trials are {numbers}.")
        if not point.assignment.saturate:
            raise InputError(
                f"Trial {trial} is the all-FP16 baseline, whose constants overflow or vanish. Pick another."
            )
        objections = {"breaks a guard or pin": not point.eligible, "does not build": point.refused}
        missed = (f"Trial {trial} {words}." for words, applies in objections.items() if applies)
        return judge(point, [item for item in choice.front if item.qualifies(goals)], goals, *missed)

    def _nothing_is_faster(self) -> bool:
        """Tells whether the fastest assignments were timed, passing or not, and none beat FP32."""
        timed, flexible = {point.assignment for point in self.points if point.measurement.timing}, self.model.flexible
        everything = find_origin(self.points, "all-fp16")
        return (
            not self.stopped_early
            and all(f and (f.fastest in timed or f.fastest.narrowed[flexible].all()) for f in self.findings.values())
            and bool(everything and everything.measurement.timing)
            and not faster_than(self.contenders[0], self.points, self.request.goals)
        )


def _as_reference(fp32: Point, qps: float) -> Point:
    outputs = dict.fromkeys(fp32.measurement.scores.outputs, OutputScore(similarity=1, similarity_bound=1))
    update = {"scores": Scores(outputs=outputs, noise=0), "timing": Timing(qps=qps, source="estimated")}
    return replace(fp32, measurement=fp32.measurement.model_copy(update=update), refutation=None)
