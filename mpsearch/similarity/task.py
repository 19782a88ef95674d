"""The user's own measure: one figure over all samples, such as accuracy, with its sampling error."""

import inspect
import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mpsearch.records.errors import InputError
from mpsearch.records.formats import Array, Floats, is_float
from mpsearch.records.manifest import TaskOutcome
from mpsearch.records.measurement import Goals, Scores, TaskScore
from mpsearch.records.signature import Outputs, Sample, extras_of, show_shape
from mpsearch.system.user_code import FAILURES, failure_of, function_name, function_of

ACCURACY = "accuracy"
_GROUPS = 10
"""The jackknife leaves out each of this many groups of samples in turn."""
_MOST_CHANCE = 0.6
"""An accuracy above this is skill, even if nearly all labels are of one class."""


class Task:
    def __init__(self, name: str | None, labels: str | None, outputs: Sequence[str]) -> None:
        self.name, self._labels, self._outputs = name or ACCURACY, labels, outputs
        if self.name != ACCURACY and function_name(self.name) is None:
            raise InputError(f"Unknown task '{self.name}'. Choose {ACCURACY} or file.py:function.")
        if self.name == ACCURACY and not labels:
            raise InputError("Accuracy needs labels. Save them in your samples, and name their key with --labels.")
        self.is_users = self.name != ACCURACY
        self._function = None if self.name == ACCURACY else function_of(self.name)
        self.fp32_figures: dict[tuple[str, ...], Floats] = {}
        """What `figures` gave for the reference, by the ids of the samples."""
        self.drop_when_broken: float | None = None
        """How far the figure falls for outputs that say nothing, once `fit` has found that."""

    def figures(self, samples: Sequence[Sample], outputs: Sequence[Outputs]) -> Floats:
        """Returns the figure, and then pseudo-values, whose mean has the figure's standard error.

        Those of accuracy are the single answers. Those of any other task come from the jackknife.
        """
        if self._function is None:
            hits = np.equal(*self._answers_and_labels(samples, outputs))
            return np.append(hits.mean(), hits)
        everything, groups = range(len(samples)), min(len(samples), _GROUPS)
        whole = self._call(samples, outputs, everything)
        parts = ([i for i in everything if i % groups != group] for group in range(groups if groups > 1 else 0))
        try:
            rest = [self._call(samples, outputs, part) for part in parts]
        except InputError:
            # A task may need every class among its samples.
            rest = []
        return np.array([whole, *(groups * whole - (groups - 1) * figure for figure in rest)])

    def score(self, fp32: Floats, figures: Floats | None) -> TaskScore:
        """`figures` is None for a candidate whose outputs are not fit to be scored."""
        if not math.isfinite(fp32[0]):
            raise InputError(f"The task {self.name} gives {fp32[0]} for the FP32 model. It must return a number.")
        if figures is None or not math.isfinite(figures[0]):
            return TaskScore(fp32=fp32[0], value=None, fp32_error=_standard_error(fp32[1:]))
        paired = _standard_error((fp32 - figures)[1:]) if len(figures) == len(fp32) else None
        return TaskScore(fp32=fp32[0], value=figures[0], fp32_error=_standard_error(fp32[1:]), drop_error=paired)

    def fit(self, samples: Sequence[Sample], outputs: Sequence[Outputs]) -> None:
        """Finds from FP32's outputs which of them the labels belong to, and what a broken model would lose on them.

        It refuses labels on which FP32 does no better than chance. The first samples that it sees settle the output.
        """
        if self._function:
            self.drop_when_broken = self._own_drop_when_broken(samples, outputs)
            return
        accuracies = {}
        for name in self._outputs:
            with suppress(InputError):
                accuracies[name] = np.mean(np.equal(*self._answers_and_labels(samples, outputs, [name])))
        self._outputs = [max(accuracies, key=accuracies.__getitem__)] if accuracies else self._outputs
        answers, labels = self._answers_and_labels(samples, outputs)
        classes, counts = np.unique(labels, return_counts=True)
        given = np.sort(answers)
        chance = (np.searchsorted(given, classes, "right") - np.searchsorted(given, classes)) @ counts / len(given) ** 2
        accuracy, error = np.mean(answers == labels), math.sqrt(chance * (1 - chance) / len(labels))
        if accuracy <= min(chance + 3 * error, _MOST_CHANCE):
            raise InputError(
                f"--labels: FP32 has an accuracy of {accuracy:.3g} on '{self._labels}', and guessing has {chance:.3g}, "
                "so a broken model would pass. Check that the labels count from 0, in the order of the samples."
            )
        # A broken model may well give one answer to everything.
        self.drop_when_broken = float(accuracy - counts.max() / len(labels))

    def _own_drop_when_broken(self, samples: Sequence[Sample], outputs: Sequence[Outputs]) -> float | None:
        """Tries zeros, and shuffled values. A task that refuses either is not blind to them."""
        rng, everything = np.random.default_rng(0), range(len(samples))
        fp32 = self._call(samples, outputs, everything)
        try:
            figures = [
                self._call(
                    samples, [{name: spoil(array) for name, array in item.items()} for item in outputs], everything
                )
                for spoil in (np.zeros_like, lambda array: rng.permutation(array.ravel()).reshape(array.shape))
            ]
        except InputError:
            return None
        return fp32 - min(figures) if np.isfinite([fp32, *figures]).all() else None

    def _call(self, samples: Sequence[Sample], outputs: Sequence[Outputs], indices: Sequence[int]) -> float:
        assert self._function is not None
        # Copies, because a function that edits its arguments would corrupt every later trial.
        results = [{name: array.copy() for name, array in outputs[index].items()} for index in indices]
        labels = [extras_of(samples[index])[self._labels].copy() if self._labels else None for index in indices]
        more = {}
        if "inputs" in inspect.signature(self._function).parameters:
            more["inputs"] = [copied(samples[index]) for index in indices]
        try:
            return float(self._function(results, labels, **more))
        except FAILURES as error:
            raise InputError(
                f"The task {self.name} {failure_of(error)}. It is called with a list of "
                "each sample's outputs by name and a list of their labels, and must return a number."
            ) from error

    def _answers_and_labels(
        self, samples: Sequence[Sample], outputs: Sequence[Outputs], names: Sequence[str] = ()
    ) -> tuple[Array, Array]:
        given = [extras_of(sample)[str(self._labels)] for sample in samples]
        if any(item.dtype.kind not in "biuf" for item in given):
            raise InputError(f"--labels: '{self._labels}' holds no numbers. Save class numbers, or write a --task.")
        one_hot = all(item.ndim and np.allclose(item.sum(-1), 1, atol=0.01) for item in given)
        pairs = [self._matched(*pair, one_hot, names or self._outputs) for pair in zip(given, outputs, strict=True)]
        answers, labels = (np.concatenate([item.ravel() for item in column]) for column in zip(*pairs, strict=True))
        if np.array_equal(np.unique(labels), [-1, 1]):
            raise InputError(f"--labels: '{self._labels}' is -1 or +1, and -1 stands for no label. Save 0 and 1.")
        if not (known := labels >= 0).any():
            raise InputError(f"--labels: every '{self._labels}' is negative, which stands for no label.")
        answers = answers[known]
        if is_float(answers.dtype):
            # One score for two classes is a probability or a logit.
            answers = answers > (0.5 if 0 <= answers.min() <= answers.max() <= 1 else 0)
        return answers.astype(np.int64), labels[known]

    def _matched(self, labels: Array, outputs: Outputs, one_hot: bool, names: Sequence[str]) -> tuple[Array, Array]:
        """Returns the answers of the first output that fits a sample's labels, and those labels as class numbers."""
        highest = labels.max(initial=0) if not (labels % 1 != 0).any() else math.inf
        for scores in map(outputs.__getitem__, names):
            answers, wanted = scores, labels
            if is_float(scores.dtype) and scores.ndim and scores.shape[-1] > 1:
                answers = scores.argmax(-1)
                if labels.size == scores.size and labels.shape[-1:] == scores.shape[-1:]:
                    answers, wanted = (answers, labels.argmax(-1)) if one_hot else (scores, labels)
                elif highest >= scores.shape[-1]:
                    continue
            if wanted.size == answers.size and (highest <= 1 or not is_float(answers.dtype)):
                return answers, wanted
        shapes = ", ".join(f"'{name}' is {show_shape(outputs[name].shape)}" for name in names)
        raise InputError(
            f"--labels: '{self._labels}' is {show_shape(labels.shape)} with values up to {labels.max(initial=0):g}, "
            f"which is no class number, from 0, for each row of an output: {shapes}. Mend them, or write a --task."
        )


def require_useful_drop(max_drop: float, drop_when_broken: float | None) -> None:
    if drop_when_broken is not None and max_drop >= drop_when_broken:
        raise InputError(
            f"--max-drop {max_drop:g} would pass a broken model: outputs that say nothing lose at most "
            f"{max(drop_when_broken, 0):.3g} of the task's figure. Give a smaller drop in the figure's own units, such "
            "as 0.01 or 1%, labels of several classes, or --min-similarity too."
        )


def copied(sample: Sample) -> Sample:
    """Returns a copy of a sample's inputs and its other arrays, for a user's function."""
    return {key: value.copy() for key, value in {**extras_of(sample), **sample}.items()}


def _standard_error(values: Floats) -> float | None:
    if len(values) < 2 or not np.isfinite(values).all():
        return None
    return float(values.std(ddof=1) / math.sqrt(len(values)))


def task_outcome(name: str | None, goals: Goals, scores: Scores, unseen: Scores | None = None) -> TaskOutcome | None:
    """Returns what a manifest says of the task. `unseen` are the scores on the validation samples."""
    if scores.task is None or goals.max_drop is None:
        return None
    validation = unseen.task.drop if unseen and unseen.task and unseen.task.value is not None else None
    return TaskOutcome(
        **scores.task.model_dump(), metric=name or ACCURACY, max_drop=goals.max_drop, validation=validation
    )
