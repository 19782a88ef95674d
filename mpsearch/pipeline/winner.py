"""Settles on a winner that passes the build check, choosing again after each refusal."""

from collections.abc import Callable

from mpsearch.pipeline.buildcheck import BuildCheck
from mpsearch.pipeline.standing import Standing
from mpsearch.records.checks import BuildOutcome, Checks
from mpsearch.records.front import Choice

_MOST_ROUNDS = 8


def settle(
    standing_with: Callable[[Checks], Standing], checks: Checks, build_check: BuildCheck, trial: int | None = None
) -> tuple[Standing, Choice, BuildOutcome]:
    """`standing_with` gives the study's results once the refusals in its argument are allowed for."""
    for _ in range(_MOST_ROUNDS):
        standing = standing_with(checks)
        choice = standing.choose(trial)
        if choice.point.refused:
            return standing, choice, BuildOutcome(built=False)
        outcome = build_check.check(choice.point.assignment, checks)
        if isinstance(outcome, list):
            checks = checks.model_copy(update={"refusals": (*checks.refusals, *outcome)})
            continue
        if outcome.built and outcome.builder and not outcome.warnings:
            checks = checks.model_copy(update={"built": checks.built | {choice.point.assignment.key: outcome.builder}})
        return standing.with_checks(checks), choice, outcome
    missed = f"{_MOST_ROUNDS} winners in a row do not build. Run the same command again to go on."
    return standing.with_checks(checks), choice, BuildOutcome(built=False, missed=(missed,))
