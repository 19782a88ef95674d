"""Settles on a winner that passes the build check, choosing again after each refusal."""

from dataclasses import dataclass, replace

from mpsearch.analysis.buildcheck import BuildCheck
from mpsearch.records.checks import BuildOutcome, Checks
from mpsearch.records.front import Choice
from mpsearch.search.stages import Search
from mpsearch.workspace.results import StudyResults

_MOST_ROUNDS = 8


@dataclass(frozen=True)
class Winner:
    results: StudyResults
    choice: Choice
    build: BuildOutcome


def settle(
    results: StudyResults, build_check: BuildCheck, trial: int | None = None, search: Search | None = None
) -> Winner:
    """With a `search`, the front is measured again with the refused nodes in FP32."""
    model, study, request, checks = results.model, results.study, results.request, results.checks
    for _ in range(_MOST_ROUNDS):
        if search and checks.refusals:
            study.save(checks)
            front = StudyResults.of(model, study, request, Checks()).contenders
            search.mend((point.assignment for point in front), checks.refused)
        results = StudyResults.of(model, study, request, checks) if checks.refusals else results
        choice = results.choose(trial)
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
