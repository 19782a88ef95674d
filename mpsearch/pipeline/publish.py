"""Turns a study into a manifest and the files beside it."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from mpsearch.backends.runtime import ENGINE_FILE, LAYERS_FILE
from mpsearch.export.reasons import explain_fp32
from mpsearch.export.report import Appraisal, render_report
from mpsearch.export.tables import figures, front_row, to_csv, trial_rows
from mpsearch.export.verdict import verdict
from mpsearch.model.graph import Model
from mpsearch.model.layers import to_layers
from mpsearch.pipeline import folder as files
from mpsearch.pipeline.apply import write_model
from mpsearch.pipeline.folder import OutputFolder
from mpsearch.pipeline.result import Result
from mpsearch.records.errors import InputError
from mpsearch.records.findings import Findings
from mpsearch.records.front import Choice, Point, choose, find_origin, judge
from mpsearch.records.manifest import Figures, Fingerprint, Manifest, Outcome
from mpsearch.records.study import Description, Request
from mpsearch.search.confirm import finalists, with_confirmations
from mpsearch.search.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Standing:
    """A study's results at one moment, judged by one request."""

    model: Model
    description: Description
    request: Request
    findings: Findings | None
    points: Sequence[Point]
    contenders: Sequence[Point]
    """FP32, then the rest of the front by first timings. Only these were timed again, so only these compete."""

    @classmethod
    def of(cls, model: Model, store: Store, request: Request) -> "Standing":
        points, confirmations = store.points(), store.confirmations()
        if (fp32 := find_origin(points, "fp32")) is None:
            raise InputError(f"The study in {store.database.label} has no finished trial yet. Run `mpsearch optimize`.")
        contenders = with_confirmations(finalists(points, fp32, request.goals), confirmations)
        return cls(
            model, store.description, request, store.findings(), with_confirmations(points, confirmations), contenders
        )

    def choose(self, trial: int | None = None) -> Choice:
        goals = self.request.goals
        choice = choose(self.contenders, self.contenders[0], goals)
        if trial is None:
            return choice
        point = next((point for point in self.points if point.trial == trial), None)
        if point is None or point.measurement.timing is None:
            front = ", ".join(str(point.trial) for point in choice.front)
            raise InputError(f"The study has no trial {trial} that ran. The front's trials are {front}.")
        if not point.assignment.saturate:
            raise InputError(
                f"Trial {trial} is the all-FP16 baseline, whose constants overflow or vanish. Pick another."
            )
        missed = [f"The {sentence}." for sentence in goals.shortfalls(point.measurement.scores)]
        if not missed and not point.qualifies(goals):
            missed = [f"Trial {trial} lacks the safety margin or range headroom, or breaks a pin or a guard."]
        return judge(point, choice.front, goals, *missed)

    def manifest(self, choice: Choice, appraisal: Appraisal | None = None) -> Manifest:
        description, goals, point = self.description, self.request.goals, choice.point
        timing = point.measurement.timing
        assert timing is not None
        reasons = explain_fp32(choice, self.points, goals, self.findings, description.held)
        outcome = Outcome(
            **figures(point.measurement).model_dump(),
            backend=description.environment.backend,
            objective=goals.objective,
            trial=point.trial,
            metric=description.metric,
            metric_settings=description.metric_settings,
            min_similarity=goals.min_similarity,
            output_floor=self.request.output_floor,
            headroom=description.headroom,
            target_qps=goals.target_qps,
            target_status=choice.target_status,
            samples_per_second=timing.qps * description.batch_size,
            latency_p50_ms=timing.latency_p50_ms,
            latency_p99_ms=timing.latency_p99_ms,
            validation_similarity=appraisal.validation.similarity if appraisal and appraisal.validation else None,
            fp32=_baseline(find_origin(self.points, "fp32")),
            all_fp16=_baseline(find_origin(self.points, "all-fp16")),
        )
        return Manifest(
            model=description.model,
            result=outcome,
            data=description.data,
            build=description.build,
            environment=description.environment,
            saturated_constants=tuple(self.model.saturated(point.assignment.fp16)),
            layers=to_layers(self.model, point.assignment, reasons),
        )

    def publish(self, choice: Choice, appraisal: Appraisal, source: OutputFolder, target: OutputFolder) -> Result:
        """Writes the results into `target`. `source` is the study's folder, which holds its engines."""
        manifest = self.manifest(choice, appraisal)
        front = [front_row(point, choice) for point in choice.front]
        report = render_report(
            self.model, manifest, choice, self.points, self.request, self.description.profile, appraisal
        )
        engine = source.engines / choice.point.assignment.key / ENGINE_FILE
        with target.publishing() as staging:
            for name, text in (
                (files.MANIFEST, manifest.to_json()),
                (files.PARETO, to_csv(front)),
                (files.REPORT, report),
            ):
                (staging / name).write_bytes(text.encode())
            write_model(self.model, manifest, staging / files.MIXED)
            if engine.exists():
                copy = shutil.copyfile(engine, staging / files.ENGINE)
                Fingerprint.of(copy, manifest.model.sha256, manifest, manifest.environment).write_beside(copy)
                if (layers := engine.with_name(LAYERS_FILE)).exists():
                    shutil.copyfile(layers, staging / files.ENGINE_LAYERS)
            elif manifest.result.backend == "tensorrt":
                log.warning(
                    "The engine of trial %d is not in this folder. `mpsearch build` makes one.", choice.point.trial
                )
        trials = pd.DataFrame(trial_rows(self.points, choice, self.request.goals))
        return Result(manifest, target.path, verdict(manifest, choice), choice.missed, pd.DataFrame(front), trials)


def _baseline(point: Point | None) -> Figures | None:
    return figures(point.measurement) if point else None


def study_note(result: Result) -> str:
    """For the dashboard, whose own list of best trials includes infeasible ones."""
    return "\n\n".join([f"**The winner is trial {result.manifest.result.trial}.**", result.verdict, *result.missed])
