"""Finds where an error lies mostly at padded positions, whose results are seldom read."""

from collections.abc import Collection
from dataclasses import replace

from mpsearch.records.assignment import Assignment
from mpsearch.search.screen import EmulatedScorer

_MOSTLY = 2.0
"""The padded positions must raise the error by this factor."""


def spoiled_by_padding(
    whole: EmulatedScorer, used: EmulatedScorer, assignment: Assignment, ids: Collection[str], least_load: float
) -> tuple[float, float] | None:
    """Returns the similarities with and without them, if they cause most of an error that is above `least_load`."""
    goals, before = whole.comparer.goals, whole.on(assignment, ids)
    if (load := goals.load(before)) <= least_load:
        return None
    if load <= _MOSTLY * goals.load(after := used.on(assignment, ids)):
        return None
    return min(before.lowest.values()), min(after.lowest.values())


def judging_short_texts(scorer: EmulatedScorer) -> tuple[EmulatedScorer, tuple[str, ...]]:
    """Returns a scorer that judges the derived short texts whole, or else this one and a warning.

    In some encoders their padded positions amplify any rounding, TF32's too. Holding them would then cost TF32 and
    many layers, and two texts would not show that others hold. So they need only be finite.
    """
    cases = scorer.reference.cases
    if not (short := {key: replace(case, short_text=False) for key, case in cases.items() if case.short_text}):
        return scorer, ()
    strict = scorer.afresh(replace(scorer.reference, cases=cases | short))
    whole, used = (item.afresh().with_tf32(True) for item in (strict, scorer))
    if not (found := spoiled_by_padding(whole, used, scorer.model.all_fp32(), short, _MOSTLY**-2)):
        return strict, ()
    return scorer, (
        "In texts of 2 or 3 tokens, only the used positions are held to the floor: the padded ones amplify rounding "
        f"(similarity {found[0]:.6g} with TF32's alone, emulated). If you read those, add such texts to --data.",
    )
