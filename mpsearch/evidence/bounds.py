"""What a number of unseen inputs shows. The bounds assume only that these are independent, and like production's."""

import math

from scipy.special import betaincinv, stdtrit

from mpsearch.records.evidence import CONFIDENCE

USUAL_RATE = 0.05
"""With no --max-failure-rate, a result has passed once its failure rate is shown to be at most this."""


def risk_of(look: int) -> float:
    """Returns the chance that the bound of a look, counted from 0, is false. These add up to 1 - `CONFIDENCE`."""
    return (1 - CONFIDENCE) * (0.8 if look == 0 else 0.2 / 2**look)


def rate_bound(failures: int, inputs: int, risk: float) -> float:
    """Returns the exact upper bound of a binomial rate (Clopper and Pearson)."""
    return 1.0 if failures >= inputs else float(betaincinv(failures + 1, inputs - failures, 1 - risk))


def inputs_needed(rate: float, risk: float) -> int:
    """Returns how many inputs show this rate if none of them fails."""
    return math.ceil(math.log(risk) / math.log1p(-rate))


def drop_bound(drop: float, standard_error: float | None, groups: int, answers: float, risk: float) -> float:
    """Returns the upper bound of a mean drop, whose standard error comes from so many `groups`.

    Where few answers change, that error is near 0. So the share that this many `answers` may have missed is added.
    """
    if standard_error is None or groups < 2:
        return math.inf
    return float(drop + stdtrit(groups - 1, 1 - risk) * standard_error + 1 - risk ** (1 / answers))
