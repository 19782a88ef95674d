"""How long jobs report their progress, and learn that they should stop."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    """Reports nothing; the command line subclasses it to draw bars."""

    def stage(self, title: str, total: int | None = None) -> None:
        """Ends the current stage and starts another of `total` steps."""

    def advance(self) -> None:
        """One step of the current stage is done."""


class OutOfTimeError(Exception):
    """The deadline passed in the middle of a stage, which keeps what it has found."""


class Deadline:
    """Says when work must stop: after `--timeout`, or at once when the run is interrupted.

    A job makes one and gives it to everything that runs for long. A stage changes it only for its own `with` block.
    """

    def __init__(self, seconds: float | None = None) -> None:
        self.cancelled = threading.Event()
        self._end = self._timeout = time.monotonic() + (seconds or math.inf)

    def has_timed_out(self) -> bool:
        """Tells whether `--timeout` has passed, in a block that it does not end too."""
        return time.monotonic() > self._timeout

    def remaining(self) -> float:
        return 0.0 if self.cancelled.is_set() else max(0.0, self._end - time.monotonic())

    def check(self) -> None:
        if not self.remaining():
            raise OutOfTimeError

    @contextmanager
    def limited(self, share: float | None) -> Iterator[None]:
        """Gives the block that share of the time left. With None, only an interruption ends it."""
        before, self._end = self._end, math.inf if share is None else time.monotonic() + share * self.remaining()
        try:
            yield
        finally:
            self._end = before
