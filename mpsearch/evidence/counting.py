"""Which inputs count as evidence: each real one that has not steered the search, once, by its hash."""

from collections.abc import Iterable

import numpy as np

from mpsearch.data.pool import digest
from mpsearch.observe.batches import Batch
from mpsearch.records.signature import CaseInput


def keys_of(given: CaseInput, batch: Batch) -> list[int]:
    """Returns the key of each independent row of a sample, or else its own. A row alone in a batch keeps its key."""
    rows = range(batch.size_of(given.sample))
    return [
        int(text[:8], 16)
        for text in [digest(batch.rows_of(given.sample, np.array([row]))) for row in rows] or [given.id]
    ]


def keys_among(samples: Iterable[CaseInput], batch: Batch) -> frozenset[int]:
    """The samples' own keys are among them, for a later job that finds no rows."""
    return frozenset(key for given in samples for key in (*keys_of(given, Batch()), *keys_of(given, batch)))


def unseen_rows(samples: Iterable[CaseInput], batch: Batch, by_row: bool, known: set[int]) -> dict[str, list[int]]:
    """Returns the rows that count, by sample. Their keys then join `known`.

    Unless the metrics score `by_row`, a sample is one input, and counts only if all of its rows are new.
    """
    found = {}
    for given in samples:
        (own,), keys = keys_of(given, Batch()), keys_of(given, batch)
        rows = list({key: row for row, key in enumerate(keys) if key not in known}.values())
        if rows and own not in known and (by_row or known.isdisjoint(keys)):
            found[given.id] = rows if by_row else [0]
        known.update([own, *keys])
    return found
