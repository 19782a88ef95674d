"""Which inputs count as evidence, and what a candidate gives on each."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mpsearch.data.pool import digest
from mpsearch.evidence.bounds import drop_bound
from mpsearch.observe.batches import Batch
from mpsearch.observe.reference import Case, Reference, Run, task_score
from mpsearch.records.measurement import Scores, error_ratio
from mpsearch.records.signature import CaseInput, Outputs
from mpsearch.similarity.comparer import Comparer, Row
from mpsearch.similarity.metrics import AUTOMATIC, BROKEN


def keys_of(given: CaseInput, batch: Batch) -> list[int]:
    """Returns the key of each independent row of a sample, or else its own. A row alone in a batch keeps its key."""
    digests = [digest(batch.rows_of(given.sample, np.array([row]))) for row in range(batch.size_of(given.sample))]
    return [int(text[:8], 16) for text in digests or [given.id]]


def keys_among(samples: Iterable[CaseInput], batch: Batch) -> frozenset[int]:
    """The samples' own keys are among them, for a later job that finds no rows."""
    return frozenset(key for given in samples for key in (*keys_of(given, Batch()), *keys_of(given, batch)))


@dataclass(frozen=True)
class Reading:
    id: str
    label: str
    is_sample: bool
    row: Row
    error_ratio: float
    """The share of the allowed error that its worst output uses. A figure over all samples is not judged on one."""
    is_fatal: bool
    """No failure rate excuses it: it is a stress case that fails, or it is not finite."""
    inputs: int
    misses: int
    unseen: int
    failures: int
    """How many of the `unseen` inputs are among the `misses`."""
    for_task: tuple[Case, Outputs] | None


@dataclass
class Reader:
    """Runs a candidate on cases, and keeps only what the evidence needs."""

    reference: Reference
    comparer: Comparer
    run: Run
    by_row: bool = field(init=False)
    """Whether each independent row of a batch has a score of its own, and so is an input."""

    def __post_init__(self) -> None:
        rowwise = (name in self.reference.batch.outputs and m in AUTOMATIC for name, m in self.comparer.metrics.items())
        self.by_row = all(rowwise) and not self.reference.feedback

    def unseen_rows(self, samples: Iterable[CaseInput], known: set[int]) -> dict[str, list[int]]:
        """Returns the rows that count, by sample. Their keys then join `known`.

        Unless the metrics score `by_row`, a sample is one input, and counts only if all of its rows are new.
        """
        found = {}
        for given in samples:
            (own,), keys = keys_of(given, Batch()), keys_of(given, self.reference.batch)
            rows = list({key: row for row, key in enumerate(keys) if key not in known}.values())
            if rows and own not in known and (self.by_row or known.isdisjoint(keys)):
                found[given.id] = rows if self.by_row else [0]
            known.update([own, *keys])
        return found

    def read(self, case: Case, unseen_rows: Sequence[int] = ()) -> Reading:
        """Raises CandidateError if the candidate does not run."""
        (row, actual), is_sample = self.reference.judge(self.comparer, case, self.run), case.kind == "sample"
        inputs, ratio = max(self.reference.batch.size_of(case.sample) * self.by_row, 1), self._error_ratio(row)
        # The batch as a whole may fail where no row does.
        missed = (list(self._missed_rows(case, actual, range(inputs))) or [*unseen_rows, 0][:1]) if ratio > 1 else []
        infinite = (row[n] is BROKEN and (case.calls or actual[n].shape == case.outputs[n].shape) for n in row)
        is_fatal = ratio > 1 and (not is_sample or any(infinite))
        counts = inputs, len(missed), len(unseen_rows), len(set(missed).intersection(unseen_rows))
        for_task = (case, actual) if self.comparer.task and is_sample else None
        return Reading(case.id, case.label, is_sample, row, ratio, is_fatal, *counts, for_task)

    def _error_ratio(self, row: Row) -> float:
        floors = self.comparer.goals.floors
        single = ((item.similarity, floors[name]) for name, item in row.items() if not item.pooled)
        return max((error_ratio(*pair) if pair[0] else math.inf for pair in single), default=0.0)

    def _missed_rows(self, case: Case, actual: Outputs, rows: range) -> Iterator[int]:
        """Bisects rows of which some fail, with FP32's results in place of the others."""
        if len(rows) == 1 or any(actual[name].shape != case.outputs[name].shape for name in self.comparer.metrics):
            yield from rows
            return
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            mixed = {name: values.copy() for name, values in case.outputs.items()}
            for name, axis in self.reference.batch.outputs.items():
                np.moveaxis(mixed[name], axis, 0)[half] = np.moveaxis(actual[name], axis, 0)[half]
            if self._error_ratio(self.reference.compare(self.comparer, case, mixed)) > 1:
                yield from self._missed_rows(case, actual, half)


def scores_of(readings: Sequence[Reading], comparer: Comparer, with_task: bool = True) -> Scores | None:
    if not readings:
        return None
    kept = [item.for_task for item in readings if item.for_task and with_task]
    task = task_score(comparer, [case for case, _ in kept], {case.id: actual for case, actual in kept})
    stress = {item.id: item.label for item in readings if not item.is_sample}
    return comparer.scores({item.id: item.row for item in readings}, stress, task)


def open_drops(readings: Sequence[Reading], comparer: Comparer, risk: float) -> Iterator[str]:
    """Names each figure over all samples whose drop these readings do not show to be within its limit."""
    bounds, goals, scores = [], comparer.goals, scores_of(readings, comparer)
    if scores and (found := scores.task) and comparer.task and goals.max_drop is not None:
        groups = len(comparer.task.fp32_figures[tuple(item.id for item in readings)]) - 1
        answers = math.inf if comparer.task.is_users else groups
        bound = drop_bound(found.drop, found.drop_error, groups, answers, risk)
        bounds.append(("the task's figure", bound, goals.max_drop))
    for name in (name for name, floor in goals.floors.items() if floor):
        if shares := [item.row[name] for item in readings if item.row[name].pooled]:
            errors, weights = np.array([(1 - item.similarity, item.pooled) for item in shares]).T
            drop = float(np.average(errors, weights=weights))
            spread = float(np.linalg.norm(weights * (errors - drop)) / weights.sum())
            bound = drop_bound(drop, spread, len(shares), weights.sum(), risk)
            bounds.append((f"the similarity of '{name}'", bound, 1 - goals.floors[name]))
    for what, bound, limit in bounds:
        if bound > limit:
            amount = f"{bound:.2g}" if bound < math.inf else "any amount"
            yield f"on so few inputs, {what} may still fall by {amount}, and {limit:.2g} is allowed"
