"""A study's results at one moment: the choice among them, its manifest, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mpsearch.export import verdict
from mpsearch.export.reasons import explain_fp32
from mpsearch.export.tables import figures
from mpsearch.model.graph import Model
from mpsearch.model.layers import to_layers
from mpsearch.records.checks import BuildOutcome, Checks, Validation
from mpsearch.records.errors import InputError
from mpsearch.records.findings import Findings
from mpsearch.records.front import Choice, Point, choose, find_origin, judge
from mpsearch.records.manifest import Figures, Manifest, Outcome
from mpsearch.records.study import Description, Request
from mpsearch.search.confirm import finalists, with_confirmations, with_refusals
from mpsearch.search.store import Store


@dataclass(frozen=True)
class Standing:
    """Judged by one request."""

    model: Model
    description: Description
    request: Request
    findings: Findings | None
    checks: Checks
    points: Sequence[Point]
    contenders: Sequence[Point]
    """FP32, then the rest of the front by first timings. Only these were timed again, so only these compete.

    Empty while the search is still running.
    """

    @classmethod
    def of(cls, model: Model, store: Store, request: Request, checks: Checks) -> "Standing":
        points, confirmations = with_refusals(store.points(), checks), store.confirmations()
        if (fp32 := find_origin(points, "fp32")) is None:
            raise InputError(f"The study in {store.database.label} has no finished trial yet. Run `mpsearch optimize`.")
        contenders = with_confirmations(finalists(points, fp32, request.goals, confirmations), confirmations)
        points = with_confirmations(points, confirmations)
        return cls(model, store.description, request, store.findings(), checks, points, contenders)

    def with_checks(self, checks: Checks) -> "Standing":
        return replace(self, checks=checks)

    def with_validation(self, choice: Choice, validation: Validation | None) -> "Standing":
        return self.with_checks(self.checks.with_validation(choice.point.trial, validation)) if validation else self

    @property
    def stopped_early(self) -> bool:
        """Whether time or trials ran out before localization's answer was measured."""
        if not self.contenders:
            return False
        if self.findings is None:
            # No search starts if FP32 itself fails.
            return all(point.qualifies(self.request.goals) for point in self.points if point.origin == "fp32")
        return not self.findings.complete or all(point.assignment != self.findings.answer for point in self.points)

    def choose(self, trial: int | None = None) -> Choice:
        goals = self.request.goals
        choice = choose(self.contenders, self.contenders[0], goals)
        if trial is None:
            return replace(choice, fp16_buys_nothing=choice.fp16_buys_nothing and self._nothing_is_faster())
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
        description, goals, point = self.description, self.request.goals, choice.point
        timing, validation = point.measurement.timing, self.checks.validations.get(point.trial)
        assert timing is not None
        held = self.checks.refused | description.held
        reasons = explain_fp32(choice, self.points, goals, self.findings, held, self.stopped_early)
        fp32 = find_origin(self.points, "fp32")
        unusable = fp32.measurement.scores.unusable if fp32 else {}
        outcome = Outcome(
            **figures(point.measurement).model_dump(),
            backend=description.environment.backend,
            objective=goals.objective,
            trial=point.trial,
            metric=description.metric,
            metric_settings=description.metric_settings,
            output_kinds=description.output_kinds,
            min_similarity=goals.min_similarity,
            output_floor=self.request.output_floor,
            headroom=description.headroom,
            target_qps=goals.target_qps,
            target_status=choice.target_status,
            samples_per_second=timing.qps * description.batch_size,
            latency_p50_ms=timing.latency_p50_ms,
            latency_p99_ms=timing.latency_p99_ms,
            validation_similarity=validation.similarity if validation else None,
            built=False if point.refused else build.built,
            builder=build.builder,
            variants=tuple(label for label in description.variants if label not in unusable),
            warnings=(
                *description.warnings,
                *(f"A sample {label} could not be checked: {why}." for label, why in unusable.items()),
                *[verdict.STOPPED_EARLY] * self.stopped_early,
                *build.warnings,
                *warnings,
            ),
            fp32=_baseline(fp32),
            all_fp16=_baseline(find_origin(self.points, "all-fp16")),
        )
        clamped = self.model.saturated(point.assignment.fp16)
        return Manifest(
            model=description.model,
            result=outcome,
            data=description.data,
            build=description.build,
            environment=description.environment,
            saturated_constants=tuple(filter(self.model.overflows, clamped)),
            underflowing_constants=tuple(name for name in clamped if not self.model.overflows(name)),
            layers=to_layers(self.model, point.assignment, reasons),
        )

    def failed_validation(self, choice: Choice) -> list[str]:
        validation = self.checks.validations.get(choice.point.trial)
        return validation.missed(self.request.goals) if validation else []

    def verdict(self, choice: Choice, manifest: Manifest) -> list[str]:
        """The headline, what else was checked, what was left out, and what was not checked."""
        goals, rejected = self.request.goals, bool(self.failed_validation(choice))
        warnings = [*manifest.result.warnings, *[verdict.EARLIER_RELEASE] * (not self.description.identity.is_current)]
        return [
            verdict.headline(manifest, choice, self.points, goals, rejected=rejected),
            *verdict.checks_passed(manifest, choice, goals),
            *verdict.exclusions(choice, self.points, goals),
            *(f"Warning: {text}" for text in warnings),
        ]

    def _nothing_is_faster(self) -> bool:
        """Whether the fastest FP16 assignments were timed, passing or not, and none beat FP32."""
        if self.stopped_early or self.findings is None:
            return False
        timed = {point.assignment for point in self.points if point.measurement.timing}
        everything = find_origin(self.points, "all-fp16")
        tried = self.findings.fastest in timed or self.findings.fastest.fp16.sum() == self.model.flexible.sum()
        return (
            tried
            and bool(everything and everything.measurement.timing)
            and not verdict.faster_than(self.contenders[0], self.points, self.request.goals)
        )


def _baseline(point: Point | None) -> Figures | None:
    return figures(point.measurement) if point else None
