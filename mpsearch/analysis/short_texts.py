"""Decides whether the padded positions of the derived short texts are held to the floor.

In some encoders they amplify any rounding, TF32's too. Holding them would then cost TF32 and many layers for results
that are seldom read, and two texts would not show that others hold. So they need only be finite, with a warning.
"""

from dataclasses import replace

from mpsearch.analysis.scoring import EmulatedScorer

_FRAGILE_LOAD = 0.25
"""Where TF32 uses less of the allowed error, FP16 is likely to pass too."""
_MOSTLY = 2.0
"""They are left out only if they raise the error by this factor."""


def judging_short_texts(scorer: EmulatedScorer) -> tuple[EmulatedScorer, tuple[str, ...]]:
    """Returns a scorer that judges them whole, or else this one and a warning."""
    reference, comparer = scorer.reference, scorer.comparer
    if not reference.unread_padding:
        return scorer, ()
    strict = scorer.with_variants(replace(reference, unread_padding=frozenset()))
    whole, used = (
        item.afresh().with_tf32(True).on(scorer.model.all_fp32(), reference.unread_padding) for item in (strict, scorer)
    )
    if comparer.goals.load(whole) <= max(_FRAGILE_LOAD, _MOSTLY * comparer.goals.load(used)):
        return strict, ()
    return scorer, (
        "In texts of 2 or 3 tokens, only the used positions are held to the floor: the padded ones amplify rounding "
        f"(similarity {min(whole.lowest.values()):.6g} with TF32's alone, emulated). If you read those, add such texts "
        "to --data.",
    )
