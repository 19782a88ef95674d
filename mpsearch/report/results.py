"""A study's results at one moment: the choice among them, its manifest, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from mpsearch.cost.work import shares_of
from mpsearch.model.graph import Model
from mpsearch.model.layers import to_layers
from mpsearch.records.errors import InputError
from mpsearch.records.formats import FP16, PRECISIONS, Precision, format_version
from mpsearch.records.manifest import BuildSettings, Figures, Outcome, Scale
from mpsearch.records.measurement import Choice, OutputScore, Point, Scores, Timing, find_origin
from mpsearch.records.reasons import Reason
from mpsearch.records.study import BuildOutcome, Checks, Findings, Request
from mpsearch.report import verdict
from mpsearch.report.layer_reasons import explain_accumulators, explain_layers
from mpsearch.report.tables import figures
from mpsearch.search.choice import choose, finalists, judge, with_checks, with_confirmations
from mpsearch.similarity.task import task_outcome
from mpsearch.store.manifest import Manifest
from mpsearch.store.study import StoredStudy


@dataclass(frozen=True)
class StudyResults:
    """The results, as one request judges them."""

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
        points, confirmations = with_checks(study.points(), checks), study.confirmations()
        if (fp32 := find_origin(points, "fp32")) is None:
            raise InputError(f"The study in {study.database.label} has no finished trial yet. Run `mpsearch optimize`.")
        if (qps := study.description.qps_without_tf32) and not any(point.qualifies(request.goals) for point in points):
            exact = _as_reference(fp32, qps)
            return cls(model, study, request, checks, [exact if p is fp32 else p for p in points], [exact], True)
        contenders = with_confirmations(finalists(points, fp32, request.goals, confirmations), confirmations)
        points = with_checks(with_confirmations(points, confirmations), checks)
        return cls(model, study, request, checks, points, with_checks(contenders, checks))

    def build_settings(self, point: Point) -> BuildSettings:
        build = self.study.description.build
        return build.model_copy(update={"tf32": False}) if self.drops_tf32 and point.origin == "fp32" else build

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

    def reasons(self, choice: Choice) -> dict[int, Reason]:
        held = self.checks.refused | self.study.description.held_reasons
        model, goals, asked = self.model, self.request.goals, "accumulate" in self.study.description.identity.parts
        layers = explain_layers(model, choice, self.points, goals, self.findings, held, self.stopped_early)
        accumulators = explain_accumulators(choice.point.assignment, self.findings.get(FP16), asked)
        in_fp16 = choice.point.assignment.where(FP16)
        return accumulators | layers | {position: why for position, why in accumulators.items() if in_fp16[position]}

    def choose(self, trial: int | None = None) -> Choice:
        goals = self.request.goals
        choice = choose(self.contenders, self.contenders[0], goals)
        if trial is None:
            return replace(choice, buys_nothing=choice.buys_nothing and self._nothing_is_faster())
        front = [point for point in choice.front if point.qualifies(goals)]
        point = next((point for point in self.points if point.trial == trial), None)
        if point is None or point.measurement.timing is None:
            numbers = ", ".join(str(point.trial) for point in choice.front)
            raise InputError(f"The study has no trial {trial} that ran. The front's trials are {numbers}.")
        if not point.assignment.saturate:
            raise InputError(
                f"Trial {trial} is the all-FP16 baseline, whose constants overflow or vanish. Pick another."
            )
        missed = [f"The {sentence}." for sentence in goals.shortfalls(point.measurement.scores)]
        if not missed and (objection := point.objection(goals)):
            words = "lacks the safety margin or range headroom" if objection == "not safe" else objection
            missed = [f"Trial {trial} {words}."]
        return judge(point, front, goals, *missed)

    def manifest(self, choice: Choice, build: BuildOutcome, warnings: Sequence[str] = ()) -> Manifest:
        description, goals, point = self.study.description, self.request.goals, choice.point
        timing, validation = point.measurement.timing, self.checks.validations.get(point.trial)
        assert timing is not None
        profile, settings = description.profile, self.build_settings(point)
        fp32 = find_origin(self.points, "fp32")
        unusable = fp32.measurement.scores.unusable if fp32 else {}
        outcome = Outcome(
            **figures(point.measurement).model_dump(),
            format_shares={
                p: shares_of(point.assignment.where(p), profile.multiply_adds, profile.activations)
                for p in self.findings
            },
            backend=description.environment.backend,
            objective=goals.objective,
            trial=point.trial,
            metric=description.metric,
            metric_settings=description.metric_settings,
            output_kinds=description.output_kinds,
            task=task_outcome(
                description.metric_settings.task,
                goals,
                point.measurement.scores,
                validation.scores if validation else None,
            ),
            min_similarity=goals.min_similarity,
            floor_named=goals.floor_named,
            output_floor=self.request.output_floor,
            headroom=description.headroom,
            target_qps=goals.target_qps,
            target_status=choice.target_status,
            samples_per_second=timing.qps * description.batch_size,
            latency_p50_ms=timing.latency_p50_ms,
            latency_p99_ms=timing.latency_p99_ms,
            validation_similarity=validation.similarity if validation else None,
            tf32=description.tf32 and settings.tf32,
            worst_case_similarity=self.checks.worst_cases.get(point.trial),
            built=False if point.refused else build.built,
            builder=build.builder,
            variants=tuple(label for label in description.variants if label not in unusable),
            warnings=(
                *description.warnings,
                *[verdict.TF32_DROPPED] * (settings != description.build),
                *verdict.not_checked(unusable),
                *[verdict.STOPPED_EARLY] * self.stopped_early,
                *[verdict.CALIBRATION_UNCHECKED] * self._skipped_calibration(point),
                *self._convolution_warnings(point),
                *self._rare_error_warnings(point),
                *verdict.near_floor_warnings(point, self.checks, goals),
                *build.warnings,
                *warnings,
            ),
            fp32=_baseline(fp32),
            all_fp16=_baseline(find_origin(self.points, "all-fp16")),
        )
        if not any((clamped := self.model.saturated(point.assignment)).values()):
            settings = settings.model_copy(update={"clamp_to": None})

        def is_used(item: Scale) -> bool:
            return PRECISIONS[point.assignment.codes[self.model.by_name[item.layer].position]] is item.precision

        return Manifest(
            format_version=format_version(
                [*point.assignment.precisions, *(node.fixed for node in self.model.nodes if node.fixed)],
                point.assignment.wide_flags,
                description.exponents,
                settings.needs_version_2,
                self.model.fused and point.assignment.precisions,
            ),
            model=description.model,
            result=outcome,
            data=description.data,
            build=settings,
            environment=description.environment,
            saturated_constants=tuple(name for name in clamped if clamped[name]),
            underflowing_constants=tuple(name for name in clamped if not clamped[name]),
            exponents=description.exponents,
            scales=tuple(
                item if is_used(item) else item.without_smoothing()
                for item in description.scales
                if is_used(item) or item.method != "fit"
            ),
            layers=to_layers(self.model, point.assignment, self.reasons(choice)),
        )

    def failed_validation(self, choice: Choice) -> list[str]:
        validation = self.checks.validations.get(choice.point.trial)
        return validation.missed(self.request.goals) if validation else []

    def verdict(self, choice: Choice, manifest: Manifest, notes: Sequence[str] = ()) -> list[str]:
        """Returns the headline, what else was checked, what was left out, and what was not checked."""
        goals, rejected = self.request.goals, bool(self.failed_validation(choice))
        identity = self.study.description.identity
        warnings = [
            *manifest.result.warnings,
            *[verdict.FIRST_RELEASE if identity.is_first else verdict.EARLIER_RELEASE] * (not identity.is_current),
        ]
        return [
            verdict.headline(manifest, choice, self.points, goals, rejected=rejected),
            *verdict.checks_passed(manifest, choice, goals),
            *notes,
            *verdict.exclusions(choice, self.points, goals, self.checks),
            *(f"Warning: {text}" for text in warnings),
        ]

    def _skipped_calibration(self, point: Point) -> bool:
        needed = self.study.description.data.calibration and point.assignment.precisions
        return bool(needed) and not self.checks.ran_on_calibration(point.trial)

    def _rare_error_warnings(self, point: Point) -> list[str]:
        description, goals = self.study.description, self.request.goals
        if not point.assignment.precisions and not (description.tf32 and self.build_settings(point).tf32):
            return []
        validation = self.checks.validations.get(point.trial)
        is_open = any(goals.floors.values()) and not (validation and validation.texts >= description.missing_texts)
        missing = description.missing_texts if is_open else 0
        return list(verdict.rare_error_warnings(point, self.checks.rare_errors, goals, missing))

    def _convolution_warnings(self, point: Point) -> list[str]:
        description, worst = self.study.description, self.checks.worst_cases.get(point.trial)
        emulated = not description.identity.is_first and description.environment.similarity_source == "emulated"
        count = self.model.fixed_accumulators(point.assignment)
        if not emulated or not count or (worst is not None and worst >= self.request.goals.usual_floor):
            return []
        return [verdict.convolution_warning(count, worst)]

    def _nothing_is_faster(self) -> bool:
        """Tells whether the fastest assignments were timed, passing or not, and none beat FP32."""
        timed, flexible = {point.assignment for point in self.points if point.measurement.timing}, self.model.flexible
        everything = find_origin(self.points, "all-fp16")
        return (
            not self.stopped_early
            and all(f and (f.fastest in timed or f.fastest.narrowed[flexible].all()) for f in self.findings.values())
            and bool(everything and everything.measurement.timing)
            and not verdict.faster_than(self.contenders[0], self.points, self.request.goals)
        )


def _as_reference(fp32: Point, qps: float) -> Point:
    outputs = dict.fromkeys(fp32.measurement.scores.outputs, OutputScore(similarity=1, cautious=1))
    update = {"scores": Scores(outputs=outputs, noise=0), "timing": Timing(qps=qps, source="estimated")}
    return replace(fp32, measurement=fp32.measurement.model_copy(update=update))


def _baseline(point: Point | None) -> Figures | None:
    return figures(point.measurement) if point else None
