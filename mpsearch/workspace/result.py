"""What `optimize` returns."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from mpsearch.export.manifest import Manifest
from mpsearch.export.reasons import Pattern


@dataclass(frozen=True, eq=False)
class Result:
    manifest: Manifest
    folder: Path
    """Holds manifest.json, mixed.onnx and the other results."""
    verdict: str
    """The result, and on further lines what else was checked and what was not."""
    missed: tuple[str, ...]
    """A sentence for each goal that was missed; empty if none was."""
    front: pd.DataFrame
    """The rows of pareto.csv, fastest first."""
    trials: pd.DataFrame
    """A row per finished trial: the columns of `front`, and `qualifies`, `objection` and `failure`."""


@dataclass(frozen=True, eq=False)
class SearchResult(Result):
    """Adds what the command line shows, and the public API leaves out."""

    patterns: list[Pattern]


class Interrupted(KeyboardInterrupt):
    """A search was stopped by a signal, and exported the best that it had."""

    def __init__(self, result: SearchResult) -> None:
        super().__init__(f"interrupted; the best so far is in {result.folder}")
        self.result = result
