"""Finds where an error lies mostly at padded positions, whose results are seldom read."""

from collections.abc import Collection
from dataclasses import replace

from mpsearch.evidence.copies import NOTABLE_LOAD
from mpsearch.evidence.scoring import EmulatedScorer
from mpsearch.records.assignment import Assignment

_MOSTLY = 2.0
"""The padded positions must raise the error by this factor."""


def spoiled_by_padding(
    whole: EmulatedScorer, used: EmulatedScorer, assignment: Assignment, indices: Collection[int], least_load: float
) -> tuple[float, float] | None:
    """Returns the similarities with and without them, if they cause most of an error that is above `least_load`."""
    goals, before = whole.comparer.goals, whole.on(assignment, indices)
    if (load := goals.load(before)) <= least_load:
        return None
    if load <= _MOSTLY * goals.load(after := used.on(assignment, indices)):
        return None
    return min(before.lowest.values()), min(after.lowest.values())


def judging_short_texts(scorer: EmulatedScorer) -> tuple[EmulatedScorer, tuple[str, ...]]:
    """Returns a scorer that judges the derived short texts whole, or else this one and a warning.

    In some encoders their padded positions amplify any rounding, TF32's too. Holding them would then cost TF32 and
    many layers, and two texts would not show that others hold. So they need only be finite.
    """
    if not (short := scorer.reference.unread_padding):
        return scorer, ()
    strict = scorer.with_variants(replace(scorer.reference, unread_padding=frozenset()))
    whole, used = (item.afresh().with_tf32(True) for item in (strict, scorer))
    if not (found := spoiled_by_padding(whole, used, scorer.model.all_fp32(), short, NOTABLE_LOAD)):
        return strict, ()
    return scorer, (
        "In texts of 2 or 3 tokens, only the used positions are held to the floor: the padded ones amplify rounding "
        f"(similarity {found[0]:.6g} with TF32's alone, emulated). If you read those, add such texts to --data.",
    )
