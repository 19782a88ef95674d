"""What a running search exports: each promising trial's manifest, and at the end the winner."""

from dataclasses import replace
from functools import partial

from mpsearch.export.report import Appraisal
from mpsearch.model.graph import Model
from mpsearch.pipeline.appraisal import appraise
from mpsearch.pipeline.buildcheck import open_build_check
from mpsearch.pipeline.folder import MANIFEST, OutputFolder
from mpsearch.pipeline.publish import publish, record_in_study
from mpsearch.pipeline.result import Result
from mpsearch.pipeline.searching import Search
from mpsearch.pipeline.standing import Standing
from mpsearch.pipeline.winner import settle
from mpsearch.records.checks import BuildOutcome, Checks
from mpsearch.records.front import Point, judge
from mpsearch.records.progress import Deadline
from mpsearch.records.study import Request
from mpsearch.search.store import Store


def attach_manifest(model: Model, store: Store, request: Request, folder: OutputFolder, point: Point) -> None:
    """For the dashboard. A finished trial takes no artifact, so every trial that may reach the front gets one."""
    points, goals = store.points(), request.goals
    beaten = any(other.qualifies(goals) and other.dominates(point, goals.objective) for other in points)
    if point.assignment.saturate and point.measurement.timing and not beaten:
        standing = Standing(model, store.description, request, store.findings(), Checks(), [*points, point], [])
        unchecked = (
            f"Written during the search, with no build check. `mpsearch select --trial {point.trial}` makes one."
        )
        manifest = standing.manifest(judge(point, [], goals), BuildOutcome(warnings=(unchecked,)))
        store.attach(point.trial, folder.artifacts, MANIFEST, manifest.to_json())


def export_winner(search: Search, request: Request, folder: OutputFolder, warnings: tuple[str, ...]) -> Result:
    """Settles on a winner that builds, validates it, and writes the results. Only a signal cuts this short."""
    setup, store, deadline, options = search.setup, search.store, search.deadline, search.options
    model = setup.problem.model

    def standing_with(checks: Checks) -> Standing:
        if checks.refusals:
            store.attributes.save(checks)
            front = Standing.of(model, store, request, Checks()).contenders
            search.mend((point.assignment for point in front), checks.refused)
        return Standing.of(model, store, request, checks)

    with open_build_check(
        model, store.description, options, folder.scratch, deadline.part(None), search.progress
    ) as check:
        standing, choice, build = settle(standing_with, store.checks(), check)
    search.progress.stage("Exporting")
    with folder.exclusive():
        search.limit(Deadline())
        appraisal, validation = Appraisal(), None
        if deadline.cancelled.is_set():
            warnings += ("The run was interrupted, so --validate-data was not checked.",) * bool(setup.validation)
        elif deadline.remaining() or setup.validation:
            engine = partial(search.meters[0].build, choice.point.assignment)
            appraisal, validation = appraise(engine, setup.reference, setup.validation, setup.comparer, options)
        standing = standing.with_validation(choice, validation)
        store.attributes.save(standing.checks)
        warnings += search.meters[0].warnings
        result = publish(standing, choice, build, replace(appraisal, warnings=warnings), folder, folder)
        record_in_study(store, folder, choice, result)
    return result
