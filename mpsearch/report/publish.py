"""Settles on a winner that passes the build check, and writes its manifest and the files beside it."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from mpsearch.backends.isolation.runtime import ENGINE_FILE, LAYERS_FILE
from mpsearch.evidence.buildcheck import BuildCheck
from mpsearch.records.measurement import Choice
from mpsearch.records.study import BuildOutcome, Checks, FinalRun
from mpsearch.report.engine_layers import about_engine
from mpsearch.report.layer_reasons import Pattern, find_patterns
from mpsearch.report.page import Conclusion, render_report
from mpsearch.report.results import StudyResults
from mpsearch.report.tables import front_row, to_csv, trial_rows
from mpsearch.report.verdict import goals_in_words, why_chosen
from mpsearch.search.stages import Search
from mpsearch.store import folder as files
from mpsearch.store.folder import OutputFolder
from mpsearch.store.manifest import Fingerprint, Manifest, write_model
from mpsearch.system.files import read_text

_MOST_ROUNDS = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Result:
    manifest: Manifest
    folder: Path
    """Holds manifest.json, mixed.onnx and the other results."""
    verdict: str
    """The result, and on further lines what else was checked and what was not."""
    missed: tuple[str, ...]
    """A sentence for each goal that was missed; empty if none was."""
    front: pd.DataFrame
    """The rows of pareto.csv, fastest first."""
    trials: pd.DataFrame
    """A row per finished trial: the columns of `front`, and `qualifies`, `objection` and `failure`."""


@dataclass(frozen=True, eq=False)
class SearchResult(Result):
    """Adds what the command line shows, and the public API leaves out."""

    patterns: list[Pattern]


class Interrupted(KeyboardInterrupt):
    """A search was stopped by a signal, and exported the best that it had."""

    def __init__(self, result: SearchResult) -> None:
        super().__init__(f"interrupted; the best so far is in {result.folder}")
        self.result = result


@dataclass(frozen=True)
class Winner:
    results: StudyResults
    choice: Choice
    build: BuildOutcome


def checked_further(results: StudyResults, search: Search) -> StudyResults:
    """A winner that fails on the search's calibration samples or on shifted ones gives way to the next."""
    while grown := search.check_further(results.choose().point, results.checks):
        results = StudyResults.of(results.model, results.study, results.request, grown)
    return results


def settle(
    results: StudyResults, build_check: BuildCheck, trial: int | None = None, search: Search | None = None
) -> Winner:
    """With a `search`, each winner is checked further, and the front is measured again with refused nodes in FP32."""
    model, study, request, checks = results.model, results.study, results.request, results.checks
    for _ in range(_MOST_ROUNDS):
        if search and checks.refusals:
            study.save(checks)
            front = StudyResults.of(model, study, request, Checks()).contenders
            search.mend((point.assignment for point in front), checks.refused)
        results = StudyResults.of(model, study, request, checks) if checks.refusals else results
        results = checked_further(results, search) if search else results
        choice, checks = results.choose(trial), results.checks
        if choice.point.refused:
            return Winner(results, choice, BuildOutcome(built=False))
        outcome = build_check.check(choice.point.assignment, checks)
        if isinstance(outcome, list):
            checks = checks.model_copy(update={"refusals": (*checks.refusals, *outcome)})
            continue
        if outcome.built and outcome.builder and not outcome.warnings:
            checks = checks.model_copy(update={"built": checks.built | {choice.point.assignment.key: outcome.builder}})
        return Winner(replace(results, checks=checks), choice, outcome)
    missed = f"{_MOST_ROUNDS} winners in a row do not build. Run the same command again to go on."
    return Winner(replace(results, checks=checks), choice, BuildOutcome(built=False, missed=(missed,)))


def publish(
    winner: Winner, final: FinalRun, source: OutputFolder, target: OutputFolder, select: Sequence[str]
) -> SearchResult:
    """Writes the results into `target`, and what was checked into the study.

    `source` is the study's own folder, and `select` the command that exports from it again.
    """
    results, choice, study = winner.results, winner.choice, winner.results.study
    results = replace(results, checks=final.added_to(results.checks, choice.point.trial))
    model, points, goals = results.model, results.points, results.request.goals
    engine = source.engines(study.description.identity) / choice.point.assignment.key / ENGINE_FILE
    layers = engine.with_name(LAYERS_FILE)
    notes, unfused = about_engine(read_text(layers) if layers.exists() else None, model, choice.point.assignment)
    manifest = results.manifest(choice, winner.build, (*final.warnings, *unfused))
    verdict = "\n".join(results.verdict(choice, manifest, (*notes, *final.notes)))
    patterns = find_patterns(model, manifest, reasons := results.reasons(choice))
    for sentence in (rejections := results.failed_validation(choice)):
        log.warning(sentence)
    missed = (*choice.missed, *winner.build.missed, *final.missed, *rejections)
    front = [front_row(point, choice, goals, study.description) for point in choice.front]
    validation = results.checks.validations.get(choice.point.trial)
    why = why_chosen(choice, results.choose(), goals)
    unseen = validation.scores if validation else None
    conclusion = Conclusion(verdict, missed, why, reasons, final.metrics, unseen, [*select, "--trial"])
    report = render_report(model, manifest, choice, points, results.request, study.description, conclusion)
    if results.checks != study.checks() and (target is source or final.validation):
        study.save(results.checks)
    with target.publishing() as staging:
        for name, text in ((files.MANIFEST, manifest.to_json()), (files.PARETO, to_csv(front)), (files.REPORT, report)):
            (staging / name).write_bytes(text.encode())
        write_model(model, manifest, staging / files.MIXED)
        # The engine of a trial has fixed noise in place of random nodes.
        if engine.exists() and not model.random:
            copy = shutil.copyfile(engine, staging / files.ENGINE)
            Fingerprint.of(copy, manifest.model.sha256, manifest, manifest.environment).write_beside(copy)
            if layers.exists():
                shutil.copyfile(layers, staging / files.ENGINE_LAYERS)
        elif manifest.result.backend == "tensorrt":
            log.warning("The engine of trial %d is not in this folder. `mpsearch build` makes one.", choice.point.trial)
    if target is source:
        # The dashboard's own list of best trials includes those that do not qualify.
        winning = f"**The winner is trial {choice.point.trial}.**"
        study.save_note([winning, f"{goals_in_words(goals, manifest)} {why}", *verdict.splitlines(), *missed])
        study.judge_again(points, goals)
        if not study.database.shared:
            study.save(source.published(choice.point.assignment.key))
    trials = pd.DataFrame(trial_rows(points, choice, goals, study.description))
    return SearchResult(manifest, target.path, verdict, missed, pd.DataFrame(front), trials, patterns)
