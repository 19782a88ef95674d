"""Writes the chosen point: the manifest, and the files beside it."""

import logging
import shutil

import pandas as pd

from mpsearch.backends.runtime import ENGINE_FILE, LAYERS_FILE
from mpsearch.export.report import Appraisal, render_report
from mpsearch.export.tables import front_row, to_csv, trial_rows
from mpsearch.pipeline import folder as files
from mpsearch.pipeline.apply import write_model
from mpsearch.pipeline.folder import OutputFolder
from mpsearch.pipeline.result import Result
from mpsearch.pipeline.standing import Standing
from mpsearch.records.checks import BuildOutcome
from mpsearch.records.front import Choice
from mpsearch.records.manifest import Fingerprint
from mpsearch.search.store import Store

log = logging.getLogger(__name__)


def publish(
    standing: Standing,
    choice: Choice,
    build: BuildOutcome,
    appraisal: Appraisal,
    source: OutputFolder,
    target: OutputFolder,
) -> Result:
    """Writes the results into `target`. `source` is the study's folder, which holds its engines."""
    model, points, goals = standing.model, standing.points, standing.request.goals
    manifest = standing.manifest(choice, build, appraisal.warnings)
    verdict = "\n".join(standing.verdict(choice, manifest))
    for sentence in (rejections := standing.failed_validation(choice)):
        log.warning(sentence)
    missed = (*choice.missed, *build.missed, *appraisal.missed, *rejections)
    front = [front_row(point, choice, goals) for point in choice.front]
    validation = standing.checks.validations.get(choice.point.trial)
    report = render_report(
        model, manifest, choice, points, standing.request, standing.description.profile, appraisal,
        verdict=verdict, missed=missed, validation=validation.scores if validation else None,
    )  # fmt: skip
    engine = source.engines / choice.point.assignment.key / ENGINE_FILE
    with target.publishing() as staging:
        for name, text in ((files.MANIFEST, manifest.to_json()), (files.PARETO, to_csv(front)), (files.REPORT, report)):
            (staging / name).write_bytes(text.encode())
        write_model(model, manifest, staging / files.MIXED)
        if engine.exists():
            copy = shutil.copyfile(engine, staging / files.ENGINE)
            Fingerprint.of(copy, manifest.model.sha256, manifest, manifest.environment).write_beside(copy)
            if (layers := engine.with_name(LAYERS_FILE)).exists():
                shutil.copyfile(layers, staging / files.ENGINE_LAYERS)
        elif manifest.result.backend == "tensorrt":
            log.warning("The engine of trial %d is not in this folder. `mpsearch build` makes one.", choice.point.trial)
    trials = pd.DataFrame(trial_rows(points, choice, goals))
    return Result(manifest, target.path, verdict, missed, pd.DataFrame(front), trials)


def record_in_study(store: Store, folder: OutputFolder, choice: Choice, result: Result) -> None:
    """Notes the winner for the dashboard, whose own list of best trials includes infeasible ones."""
    winner = f"**The winner is trial {choice.point.trial}.**"
    store.attributes.save_note([winner, *result.verdict.splitlines(), *result.missed])
    if not store.database.shared:
        store.attributes.save(folder.published(choice.point.assignment.key))
