"""Fits the constants of the cost model to timings."""

from collections.abc import Callable, Mapping

import numpy as np
import scipy

from mpsearch.records.formats import Floats

_USUAL_ERROR = 0.2
"""In logarithms. A timing that is further off than this counts less than its square."""
_PULL = 0.05
"""A constant that no timing tells anything about stays where it started."""
_REACH = 25.0
"""No constant moves further than this, in logarithms."""


def fit(
    start: Mapping[str, float],
    predict: Callable[[dict[str, float]], Floats],
    seconds: Floats,
    weights: Floats | float = 1.0,
) -> dict[str, float]:
    """Returns the positive constants whose predictions are off from `seconds` by the smallest factors."""

    def constants(steps: Floats) -> dict[str, float]:
        return {name: float(value * np.exp(step)) for (name, value), step in zip(start.items(), steps, strict=True)}

    def errors(steps: Floats) -> Floats:
        return np.concatenate([weights * np.log(predict(constants(steps)) / seconds), _PULL * steps])

    settings = {"loss": "soft_l1", "f_scale": _USUAL_ERROR, "ftol": 1e-4, "bounds": (-_REACH, _REACH)}
    return constants(scipy.optimize.least_squares(errors, np.zeros(len(start)), **settings).x)
