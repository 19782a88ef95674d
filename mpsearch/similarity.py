"""Similarity of a candidate's outputs to the reference: at most 1, and that of the worst output."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mpsearch.records.assignment import Array, Floats
from mpsearch.records.errors import InputError, brief, suggestion
from mpsearch.records.front import Goals
from mpsearch.records.measurement import OutputScore, Scores
from mpsearch.records.options import Options
from mpsearch.records.signature import Outputs, Sample
from mpsearch.records.user_code import load_function, split_reference

DEFAULT_FLOORS = {
    "l2": 0.99,
    "cosine": 0.999975,  # what a relative L2 error of 0.01 scores
    "euclidean": 0.9,
    "relative": 0.95,  # elements near zero differ by over 10% in any healthy FP16 model
    "allclose": 0.95,
    "top1": 0.99,
}
LEAST_MARGIN, _MOST_MARGIN, _DEVIATIONS = 1.25, 3.0, 4.0
"""On unseen data the error may reach its mean plus 4 standard deviations, taken as 1.25 to 3 times the worst seen."""


@dataclass(frozen=True)
class Comparison:
    """One output on one sample."""

    similarity: float
    noise: float
    pooled: int = 0
    """For a share that is pooled over samples, how many elements it counts."""


BROKEN = Comparison(0.0, 1.0)
Row = dict[str, Comparison]


def relative_l2(reference: Floats, actual: Floats) -> float:
    """Against an all-zero reference, the absolute error."""
    return float(np.linalg.norm(actual - reference) / (np.linalg.norm(reference) or 1))


def _cosine(reference: Floats, actual: Floats) -> float:
    if np.array_equal(reference, actual):
        return 1.0
    lengths = np.linalg.norm(reference) * np.linalg.norm(actual)
    return 0.5 + 0.5 * float(reference @ actual / lengths if lengths else 0)


def compare(metric: str, reference: Array, actual: Array, options: Options) -> Comparison:
    """By a built-in metric. Elements whose reference is not finite are left out."""
    if reference.shape != actual.shape:
        return BROKEN
    if not reference.size:
        return Comparison(1.0, 0.0)
    if reference.dtype.kind != "f":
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
            agree = np.atleast_1d(reference).argmax(-1) == np.atleast_1d(actual).argmax(-1)
            return Comparison(float(np.mean(agree)), error**2, np.size(agree))
        case "cosine":
            similarity = min(_cosine(want, got), 1.0)
        case "euclidean":
            similarity = 1 / (1 + float(np.linalg.norm(got - want)))
        case "relative":
            similarity = float(np.mean((got == want) | (np.abs(got - want) < options.threshold * np.abs(want))))
        case "allclose":
            similarity = float(np.mean(np.isclose(got, want, rtol=options.rtol, atol=options.atol)))
        case _:
            similarity = 1 - error
    return Comparison(similarity, error**2)


class Comparer:
    """Applies the options' metrics and floors to the named outputs."""

    def __init__(self, outputs: Sequence[str], options: Options) -> None:
        self._options = options
        self.goals = make_goals(outputs, options)
        self.metrics = {name: options.output_metric.get(name, options.metric) for name in self.goals.floors}
        self._custom = {text: _UserMetric(text) for text in set(self.metrics.values()) if text not in DEFAULT_FLOORS}
        # An output with a looser floor counts for less in the noise.
        allowed = {name: 1 - floor + 1e-9 for name, floor in self.goals.floors.items()}
        self._weights = {name: (min(allowed.values()) / share) ** 2 for name, share in allowed.items()}

    def row(self, sample: Sample, reference: Outputs, actual: Outputs) -> Row:
        row = {}
        for name, metric in self.metrics.items():
            row[name] = compare(metric, reference[name], actual[name], self._options)
            if metric in self._custom and row[name] is not BROKEN:
                similarity = self._custom[metric](reference[name], actual[name], sample, name)
                # A task score moves in steps, so a little of the plain error keeps the noise smooth.
                row[name] = Comparison(similarity, (1 - similarity) ** 2 + 0.01 * row[name].noise)
        return row

    def broken_row(self) -> Row:
        return dict.fromkeys(self.metrics, BROKEN)

    def noise(self, row: Row) -> float:
        return sum(self._weights[name] * comparison.noise for name, comparison in row.items())

    def scores(self, rows: Mapping[int, Row], failure: str | None = None) -> Scores:
        """Sums up the rows of some samples, given by sample index."""
        outputs = {name: summarize({index: row[name] for index, row in rows.items()}) for name in self.metrics}
        return Scores(outputs=outputs, noise=max(map(self.noise, rows.values())), failure=failure)


def summarize(comparisons: Mapping[int, Comparison]) -> OutputScore:
    errors = np.array([1 - item.similarity for item in comparisons.values()])
    counts = np.array([item.pooled for item in comparisons.values()])
    if counts.any() and all(item is not BROKEN for item in comparisons.values()):
        error = float(errors @ counts / counts.sum())
        bound = LEAST_MARGIN * error
    else:
        error = float(errors.max())
        bound = float(np.clip(errors.mean() + _DEVIATIONS * errors.std(), LEAST_MARGIN * error, _MOST_MARGIN * error))
    worst = sorted(((index, item.similarity) for index, item in comparisons.items()), key=lambda pair: pair[1])
    return OutputScore(similarity=1 - error, cautious=max(0.0, 1 - bound), worst_samples=tuple(worst[:3]))


def make_goals(outputs: Sequence[str], options: Options) -> Goals:
    """An output's floor is its own; else the general one, if it has the general metric; else its metric's default."""
    for flag in ("output_metric", "output_floor", "ignore_output"):
        for name in getattr(options, flag):
            if name not in outputs:
                hint = suggestion(name, outputs) or f" The outputs are {', '.join(outputs)}."
                raise InputError(f"--{flag.replace('_', '-')}: the model has no output '{name}'.{hint}")
    for metric in (options.metric, *options.output_metric.values()):
        if metric not in DEFAULT_FLOORS and not split_reference(metric):
            raise InputError(f"Unknown metric '{metric}'. Choose {', '.join(DEFAULT_FLOORS)} or file.py:function.")

    def floor(metric: str) -> float:
        if metric == options.metric and options.min_similarity is not None:
            return options.min_similarity
        return DEFAULT_FLOORS.get(metric, DEFAULT_FLOORS["l2"])

    floors = {
        name: options.output_floor.get(name, floor(options.output_metric.get(name, options.metric)))
        for name in outputs
        if name not in options.ignore_output
    }
    if not floors:
        raise InputError("--ignore-output leaves no output to compare. Keep at least one.")
    return Goals(
        objective=options.objective, target_qps=options.target_qps, min_similarity=floor(options.metric), floors=floors
    )


class _UserMetric:
    """`function(reference, candidate)`, which also gets `inputs` and `name` if it has such parameters."""

    def __init__(self, text: str) -> None:
        reference = split_reference(text)
        assert reference is not None
        self._text = text
        self._function: Callable[..., float] = load_function(*reference)
        self._extras = {"inputs", "name"} & set(inspect.signature(self._function).parameters)

    def __call__(self, reference: Array, actual: Array, sample: Sample, name: str) -> float:
        # Copies, because a function that edits its arguments would corrupt every later trial.
        extras = {"inputs": {key: value.copy() for key, value in sample.items()}, "name": name}
        try:
            score = float(self._function(reference.copy(), actual.copy(), **{key: extras[key] for key in self._extras}))
        except Exception as error:
            raise InputError(
                f"The metric {self._text} raised {type(error).__name__} on '{name}': {brief(error)}. "
                "It must take (reference, candidate) and return a number."
            ) from error
        if score > 1 + 1e-6:
            raise InputError(f"The metric {self._text} returned {score:g}. A similarity is at most 1.")
        return min(max(score, 0.0), 1.0) if math.isfinite(score) else 0.0
