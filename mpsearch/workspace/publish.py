"""Writes the chosen point: the manifest, and the files beside it."""

import logging
import shutil
from dataclasses import replace

import pandas as pd

from mpsearch.backends.isolation.runtime import ENGINE_FILE, LAYERS_FILE
from mpsearch.export.manifest import Fingerprint
from mpsearch.export.mixed import write_model
from mpsearch.export.reasons import find_patterns
from mpsearch.export.report import render_report
from mpsearch.export.tables import front_row, to_csv, trial_rows
from mpsearch.records.checks import FinalRun
from mpsearch.workspace import folder as files
from mpsearch.workspace.folder import OutputFolder
from mpsearch.workspace.result import SearchResult
from mpsearch.workspace.winner import Winner

log = logging.getLogger(__name__)


def publish(winner: Winner, final: FinalRun, source: OutputFolder, target: OutputFolder) -> SearchResult:
    """Writes the results into `target`, and what was checked into the study. `source` is the study's own folder."""
    results, choice, study = winner.results, winner.choice, winner.results.study
    if final.validation:
        results = replace(results, checks=results.checks.with_validation(choice.point.trial, final.validation))
    model, points, goals = results.model, results.points, results.request.goals
    manifest = results.manifest(choice, winner.build, final.warnings)
    verdict, patterns = (
        "\n".join(results.verdict(choice, manifest)),
        find_patterns(model, manifest, results.reasons(choice)),
    )
    for sentence in (rejections := results.failed_validation(choice)):
        log.warning(sentence)
    missed = (*choice.missed, *winner.build.missed, *final.missed, *rejections)
    front = [front_row(point, choice, goals) for point in choice.front]
    validation = results.checks.validations.get(choice.point.trial)
    report = render_report(
        model, manifest, choice, points, results.request, study.description.profile, metrics=final.metrics,
        patterns=patterns, verdict=verdict, missed=missed, validation=validation.scores if validation else None,
    )  # fmt: skip
    if results.checks != study.checks() and (target is source or final.validation):
        study.save(results.checks)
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
    if target is source:
        # The dashboard's own list of best trials includes those that do not qualify.
        study.save_note([f"**The winner is trial {choice.point.trial}.**", *verdict.splitlines(), *missed])
        if not study.database.shared:
            study.save(source.published(choice.point.assignment.key))
    trials = pd.DataFrame(trial_rows(points, choice, goals))
    return SearchResult(manifest, target.path, verdict, missed, pd.DataFrame(front), trials, patterns)
