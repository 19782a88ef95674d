"""Applies a job's metrics and floors to all outputs of a sample, and sums up over the samples."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from mpsearch.records.errors import InputError
from mpsearch.records.formats import Array, Floats
from mpsearch.records.manifest import OutputKind
from mpsearch.records.measurement import LEAST_MARGIN, MOST_MARGIN, Goals, OutputScore, Scores, TaskScore
from mpsearch.records.names import by_name
from mpsearch.records.options import DEFAULT_MAX_DROP, GivenFunction, Options
from mpsearch.records.signature import Outputs, Sample
from mpsearch.similarity.metrics import (
    AUTO,
    AUTOMATIC,
    BROKEN,
    DEFAULT_FLOORS,
    UNPADDED,
    Comparison,
    UserMetric,
    compare,
)
from mpsearch.similarity.parts import PADDED_WEIGHT, compare_parts, padded_elements
from mpsearch.similarity.provenance import Provenance, nearest_alternative
from mpsearch.similarity.rows import NEAR_TIE, align
from mpsearch.similarity.task import ACCURACY, Task, require_useful_drop
from mpsearch.system.user_code import function_name

_RELATIVE_L2 = {*AUTOMATIC, "l2"}
_DEVIATIONS = 4.0
"""On unseen data the error may lie this many standard deviations above its mean, on a linear or a log scale."""
Row = dict[str, Comparison]


def default_floor(metric: str) -> float:
    return DEFAULT_FLOORS.get(metric, DEFAULT_FLOORS[AUTO])


def same_scale(first: str, second: str) -> bool:
    """Whether a floor for one metric means the same for the other. A user's function may have moved."""
    same_function = function_name(first) is not None and function_name(first) == function_name(second)
    return first == second or {first, second} <= _RELATIVE_L2 or same_function


def with_output_names(options: Options, outputs: Sequence[str]) -> Options:
    """Returns the options with each output's own name in place of globs."""
    update: dict[str, object] = {}
    for key in ("output_metric", "output_floor", "ignore_output"):
        if given := getattr(options, key):
            table = given if isinstance(given, dict) else dict.fromkeys(given)
            found = by_name(table, outputs, f"--{key.replace('_', '-')}", "output")
            update[key] = {name: given[found[name]] for name in found} if table is given else tuple(found)
    return options.model_copy(update=update)


def make_goals(outputs: Sequence[str], options: Options) -> Goals:
    """An output's floor is its own; else the one that the user named; else its metric's default.

    With a task, that default is 0. A named floor never loosens the default of a metric with another scale.
    """
    options, max_drop = with_output_names(options, outputs), options.max_drop
    for metric in (options.metric, *options.output_metric.values()):
        if metric not in DEFAULT_FLOORS and function_name(metric) is None:
            raise InputError(f"Unknown metric '{metric}'. Choose {', '.join(DEFAULT_FLOORS)} or file.py:function.")
    if max_drop is None and (options.labels or options.task):
        max_drop = DEFAULT_MAX_DROP

    if max_drop is not None and (options.task or ACCURACY) == ACCURACY:
        require_useful_drop(max_drop, 1.0)

    def floor(metric: str) -> float:
        default = default_floor(metric) if max_drop is None else 0.0
        if options.min_similarity is None:
            return default
        same = metric == options.metric or {metric, options.metric} <= _RELATIVE_L2
        return options.min_similarity if same else max(options.min_similarity, default)

    floors = {
        name: options.output_floor.get(name, floor(options.output_metric.get(name, options.metric)))
        for name in outputs
        if name not in options.ignore_output
    }
    if not floors:
        raise InputError("--ignore-output leaves no output to compare. Keep at least one.")
    return Goals(
        objective=options.objective,
        target_qps=options.target_qps,
        min_similarity=floor(options.metric),
        floors=floors,
        max_drop=max_drop,
        max_failure_rate=options.max_failure_rate,
        floor_named=options.min_similarity is not None,
    )


class Comparer:
    """Applies the options' metrics and floors to the named outputs."""

    def __init__(self, outputs: Sequence[str], options: Options) -> None:
        self._options = options = with_output_names(options, outputs)
        self.goals = make_goals(outputs, options)
        self.metrics = {name: options.output_metric.get(name, options.metric) for name in self.goals.floors}
        self.task = None if self.goals.max_drop is None else Task(options.task, options.labels, list(self.metrics))
        self.kinds: dict[str, OutputKind] = {}
        self.tolerated = 0
        """So many of the worst samples are left out of `scores`, unless they are broken."""
        own = {name: text for name, text in self.metrics.items() if text not in DEFAULT_FLOORS}
        # A file is run once, however many outputs name it. Functions that were given in Python may share a name.
        files = {text: UserMetric(text) for text in set(own.values()) if not isinstance(text, GivenFunction)}
        self._custom = {name: files.get(text) or UserMetric(text) for name, text in own.items()}
        # An output with a looser floor counts for less in the noise.
        allowed = {name: 1 - floor + 1e-9 for name, floor in self.goals.floors.items()}
        self._weights = {name: (min(allowed.values()) / share) ** 2 for name, share in allowed.items()}

    @property
    def automatic(self) -> list[str]:
        """The outputs that have the default metric, with or without their padding."""
        return [name for name, metric in self.metrics.items() if metric in AUTOMATIC]

    @property
    def has_user_metric(self) -> bool:
        return bool(self._custom)

    @property
    def skips_padding(self) -> bool:
        """Whether some output has padded positions, and no output's are judged."""
        return any(kind.positions for kind in self.kinds.values()) and set(self.metrics.values()) == {UNPADDED}

    def knowing(self, kinds: Mapping[str, OutputKind]) -> Self:
        """A copy whose default metric knows what the outputs are."""
        informed = copy.copy(self)
        informed.kinds = {name: kinds[name] for name in self.automatic if name in kinds}
        return informed

    def tolerating(self, samples: int) -> Self:
        """A copy that leaves out as many of so many samples as may well miss the floor at `max_failure_rate`."""
        lenient = copy.copy(self)
        lenient.tolerated = math.ceil(samples * (self.goals.max_failure_rate or 0) - 0.25)
        return lenient

    def unpadded(self) -> Self:
        """A copy whose default metric leaves out padded positions."""
        lenient = copy.copy(self)
        lenient.metrics = self.metrics | dict.fromkeys(self.automatic, UNPADDED)
        return lenient

    def allows_near_ties(self, outputs: Iterable[str]) -> bool:
        """Only the default metric does, and no floor that allows less error than a near tie stands for."""
        judged = (name for name in outputs if name in self.metrics)
        return all(self.metrics[name] in AUTOMATIC and self.goals.floors[name] <= 1 - NEAR_TIE for name in judged)

    def row(
        self,
        sample: Sample,
        reference: Outputs,
        actual: Outputs,
        provenance: Provenance | None = None,
        used_rows: Mapping[str, Array] | None = None,
        batch_axes: Mapping[str, int] | None = None,
    ) -> Row:
        """Compares one sample's outputs. See `compare_parts` for `used_rows` and `batch_axes`."""
        provenance = provenance or Provenance()
        for node, ranked in provenance.rankings.items():
            axes = {
                n: kind.ranking.axis for n, kind in self.kinds.items() if kind.ranking and kind.ranking.node == node
            }
            actual = actual | align(ranked, axes, reference, actual)
        row, used_rows = {}, used_rows or {}
        for name, metric in self.metrics.items():
            want, got = reference[name], actual[name]
            if name in self.kinds and want.size and want.shape == got.shape:
                kind, batch_axis, padded = self.kinds[name], (batch_axes or {}).get(name), None
                if (at := kind.positions) and at.marker in used_rows:
                    padded = padded_elements(want.shape, used_rows[at.marker], at.axis, batch_axis or 0)
                if self.allows_near_ties([name]):
                    want = nearest_alternative(want, got, provenance.alternatives.get(name, ()), kind.kind == "labels")
                level, weight = provenance.levels.get(name), PADDED_WEIGHT * (metric == AUTO)
                row[name] = compare_parts(kind, want, got, list(used_rows.values()), batch_axis, padded, weight, level)
            else:
                row[name] = compare(metric, want, got, self._options)
            if name in self._custom and row[name] is not BROKEN:
                similarity = self._custom[name](want, got, sample, name)
                # A task score moves in steps, so a little of the plain error keeps the noise smooth.
                row[name] = Comparison(similarity, (1 - similarity) ** 2 + 0.01 * row[name].noise)
        return row

    def finite_row(self, reference: Outputs, actual: Outputs) -> Row:
        """Scores a sample whose results nobody reads, and so need only be finite where the reference is."""
        return {
            name: BROKEN if compare("l2", reference[name], actual[name], self._options) is BROKEN else Comparison(1, 0)
            for name in self.metrics
        }

    def noise(self, row: Row) -> float:
        return sum(self._weights[name] * comparison.noise for name, comparison in row.items())

    def scores(
        self, rows: Mapping[str, Row], stress: Mapping[str, str] | None = None, task: TaskScore | None = None
    ) -> Scores:
        """Sums up the rows of some cases, given by id. `stress` labels those that are not the user's samples."""
        labels, outputs = stress or {}, {}
        noises = {key: self.noise(row) for key, row in rows.items()}
        finite = (key for key, row in rows.items() if key not in labels and all(x is not BROKEN for x in row.values()))
        excused = sorted(finite, key=noises.__getitem__, reverse=True)[: min(self.tolerated, len(rows) - 1)]
        for name in self.metrics:
            given = {key: row[name] for key, row in rows.items() if key not in labels}
            given = {key: item for key, item in given.items() if item.pooled or key not in excused}
            derived = [(labels[key], row[name]) for key, row in rows.items() if key in labels]
            outputs[name] = _with_stress(given, derived) if derived else summarize(given)
        return Scores(outputs=outputs, noise=max(noises[key] for key in rows if key not in excused), task=task)


def worst_of_calls(rows: Iterable[Row]) -> Row:
    """Sums up the calls of a loop. A share that is pooled counts over all calls, or at the last if that is worse."""
    worst: Row = {}
    errors: dict[str, float] = defaultdict(float)
    for count, row in enumerate(rows, 1):
        for name, item in row.items():
            errors[name] += 1 - item.similarity
            if item.pooled:
                error = max(errors[name] / count, 1 - item.similarity)
                worst[name] = Comparison(1 - error, error**2, item.pooled)
            elif item is BROKEN or name not in worst or item.similarity < worst[name].similarity:
                worst[name] = item
    return worst


def summarize(comparisons: Mapping[str, Comparison]) -> OutputScore:
    errors = np.array([1 - item.similarity for item in comparisons.values()] or [0.0])
    counts = np.array([item.pooled for item in comparisons.values()])
    if counts.any() and all(item is not BROKEN for item in comparisons.values()):
        error = bound = float(errors @ counts / counts.sum())
    else:
        error, bound = float(errors.max()), expected_worst(errors)
    bound = float(np.clip(bound, LEAST_MARGIN * error, MOST_MARGIN * error))
    worst = sorted(((key, item.similarity) for key, item in comparisons.items()), key=lambda pair: pair[1])
    return OutputScore(similarity=1 - error, similarity_bound=max(0.0, 1 - bound), worst_samples=tuple(worst[:3]))


def expected_worst(errors: Floats) -> float:
    """Returns a prediction bound on the error of other inputs. Errors have long tails, so a log scale counts too."""
    bound = float(errors.mean() + _DEVIATIONS * errors.std())
    if len(logs := np.log(errors[errors > 0])) > 1:
        bound = max(bound, float(np.exp(logs.mean() + _DEVIATIONS * logs.std(ddof=1) * np.sqrt(1 + 1 / len(logs)))))
    return bound


def _with_stress(given: Mapping[str, Comparison], stress: Sequence[tuple[str, Comparison]]) -> OutputScore:
    """The similarity stays that of the user's samples. The worst stress case gets the least margin."""
    score = summarize(given)
    similarity, label = min(
        (summarize({**given, "": item}).similarity if item.pooled else item.similarity, label) for label, item in stress
    )
    bound = min(score.similarity_bound, max(0.0, 1 - LEAST_MARGIN * (1 - similarity)))
    return score.model_copy(update={"similarity_bound": bound, "worst_stress": (label, similarity)})
