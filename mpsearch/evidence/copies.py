"""Rolled copies of the samples, which stand in as stress cases where real inputs are too few.

A model with a near-hard choice inside, such as attention with very large scores, goes wrong where two values almost
tie. A shift keeps a signal or an image as real as it was, and text nearly so, and draws such ties anew.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np

from mpsearch.observe.feedback import likely_states
from mpsearch.observe.reference import Case, Reference
from mpsearch.records.signature import CaseInput, annotated, extras_of
from mpsearch.similarity.comparer import expected_worst

LEAST_COPIES, _MOST_COPIES = 16, 512
"""The most show an error of one input in 170 with a chance of 95%."""
_SECONDS = 0.4, 2, 100
"""The time on two cores for copies whose errors are far under the floor, for those that are only tight, and for all."""
_TIGHT = 2.0
"""Errors have no tail while the largest is within this factor of their median."""


def rolled_copies(reference: Reference, seed: int = 0) -> Iterator[CaseInput]:
    """Yields a copy of each of the samples in turn, until they have no new shift left."""
    cases, rng = [] if reference.feedback else reference.samples[:_MOST_COPIES], np.random.default_rng(seed)
    return filter(None, chain.from_iterable(zip_longest(*(_copies(reference, case, rng) for case in cases))))


def rolled_copy(reference: Reference, key: str) -> CaseInput | None:
    """Makes the copy of this id again. Returns None for any other id."""
    original, _, amount = key.partition("+")
    case = reference.cases.get(original)
    return next(_copies(reference, case, np.random.default_rng(0), int(amount))) if case and amount else None


def _copies(reference: Reference, case: Case, rng: np.random.Generator, only: int = 0) -> Iterator[CaseInput]:
    # A state is the model's own work, and its axes may be in any order.
    first = reference.samples[:LEAST_COPIES]
    states = {name for item in first for name in likely_states(item.sample, item.outputs).values()}
    for amount, sample in reference.padding.shifted(case.sample, rng, states, only):
        label = f"with the values of {case.label} shifted by {amount}"
        yield CaseInput(label, "counterexample", annotated(sample, extras_of(case.sample)), id=f"{case.id}+{amount}")


def are_enough(error_ratios: Sequence[float], run_seconds: float) -> bool:
    """Tells whether the copies have had their time, which is the shorter the tighter and smaller their errors are."""
    limits = _MOST_COPIES / 4, _MOST_COPIES, _MOST_COPIES
    least, usual, most = np.clip(np.divide(_SECONDS, 2 * run_seconds), LEAST_COPIES, limits)
    if (count := len(ratios := np.array(error_ratios))) < least:
        return False
    is_tight = ratios.max() <= _TIGHT * np.median(ratios)
    return bool(expected_worst(ratios) <= 1 or count >= (usual if is_tight else most))
