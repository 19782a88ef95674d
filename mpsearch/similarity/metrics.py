"""The metrics that a user can name, each on one output of one sample."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mpsearch.records.errors import InputError, some
from mpsearch.records.formats import Array, Floats, is_float
from mpsearch.records.options import Options
from mpsearch.records.signature import Sample
from mpsearch.similarity.task import copied
from mpsearch.system.user_code import FAILURES, failure_of, function_of

AUTO = "auto"
"""The default: relative L2 error, taken as suits each output. Where nothing is known of an output, it is `l2`."""
UNPADDED = "unpadded"
"""The same, but results at padded positions need only be finite."""
AUTOMATIC = (AUTO, UNPADDED)
DEFAULT_FLOORS = {
    AUTO: 0.99,
    UNPADDED: 0.99,
    "l2": 0.99,
    "cosine": 0.999975,  # what a relative L2 error of 0.01 scores
    "euclidean": 0.9,
    "relative": 0.95,  # elements near zero differ by over 10% in any healthy FP16 model
    "allclose": 0.95,
    "top1": 0.99,
}


@dataclass(frozen=True)
class Comparison:
    """The score of one output on one sample."""

    similarity: float
    noise: float
    pooled: int = 0
    """For a share that is pooled over samples, how many elements it counts."""


BROKEN = Comparison(0.0, 1.0)


def dot(first: Array, second: Array) -> Array:
    """Sums products along the last axis without BLAS, whose threads would spin beside the model's next run."""
    return np.asarray(np.einsum("...i,...i->...", first, second))


def norm(values: Array) -> float:
    return math.sqrt(dot(flat := values.ravel(), flat))


def relative_l2(reference: Floats, actual: Floats) -> float:
    """Against an all-zero reference, the absolute error."""
    return norm(actual - reference) / (norm(reference) or 1)


def _cosine(reference: Floats, actual: Floats) -> float:
    if np.array_equal(reference, actual):
        return 1.0
    lengths = norm(reference) * norm(actual)
    return 0.5 + 0.5 * float(dot(reference, actual) / lengths if lengths else 0)


def _top1(reference: Array, actual: Array, error: float) -> Comparison:
    """A single score per row has no arg max. It is a yes or a no, or a number if every row gives one answer."""
    if reference.ndim > 3 and reference.shape[1] > 1 and set(reference.shape[2:]) == {1}:
        reference, actual = (item.reshape(item.shape[:2]) for item in (reference, actual))
    if reference.ndim and reference.shape[-1] > 1:
        agree = reference.argmax(-1) == actual.argmax(-1)
        return Comparison(float(np.mean(agree)), error**2, np.size(agree))
    threshold = 0.5 if reference.min() >= 0 and reference.max() <= 1 else 0.0
    answers = reference > threshold
    share = float(np.mean(answers == (actual > threshold)))
    return Comparison(share if answers.any() != answers.all() else min(share, 1 - error), error**2, reference.size)


def compare(metric: str, reference: Array, actual: Array, options: Options) -> Comparison:
    """Compares by a built-in metric. Elements whose reference is not finite are left out."""
    if reference.shape != actual.shape:
        return BROKEN
    if not reference.size:
        return Comparison(1.0, 0.0)
    if not is_float(reference.dtype):
        share = float(np.mean(reference == actual))
        return Comparison(share, (1 - share) ** 2, reference.size)
    finite = np.isfinite(reference).ravel()
    want, got = (
        np.asarray(item.ravel() if finite.all() else item.ravel()[finite], float) for item in (reference, actual)
    )
    if not np.isfinite(got).all():
        return BROKEN
    error = min(relative_l2(want, got), 1.0)
    match metric if want.size else "l2":
        case "top1":
            return _top1(reference, actual, error)
        case "cosine":
            similarity = min(_cosine(want, got), 1.0)
        case "euclidean":
            similarity = 1 / (1 + norm(got - want))
        case "relative":
            similarity = float(np.mean((got == want) | (np.abs(got - want) < options.threshold * np.abs(want))))
        case "allclose":
            similarity = float(np.mean(np.isclose(got, want, rtol=options.rtol, atol=options.atol)))
        case _:
            similarity = 1 - error
    return Comparison(similarity, error**2)


class UserMetric:
    """`function(reference, candidate)`, which also gets `inputs` and `name` if it has such parameters."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._function: Callable[..., float] = function_of(text)
        self._extras = {"inputs", "name"} & set(inspect.signature(self._function).parameters)

    def __call__(self, reference: Array, actual: Array, sample: Sample, name: str) -> float:
        # Copies, because a function that edits its arguments would corrupt every later trial.
        extras = {"inputs": copied(sample), "name": name}
        try:
            score = float(self._function(reference.copy(), actual.copy(), **{key: extras[key] for key in self._extras}))
        except FAILURES as error:
            fix = "It must take (reference, candidate) and return a number." * isinstance(error, TypeError)
            if isinstance(error, KeyError) and "inputs" in self._extras:
                fix = f"The sample has {some(copied(sample), 12)}."
            raise InputError(
                f"The metric {self._text} fails on '{name}': it {failure_of(error)}. {fix}".strip()
            ) from error
        if score > 1 + 1e-6:
            raise InputError(f"The metric {self._text} returned {score:g}. A similarity is at most 1.")
        return min(max(score, 0.0), 1.0) if math.isfinite(score) else 0.0
