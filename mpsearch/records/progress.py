"""How long jobs report their progress, and learn that they should stop."""

import math
import threading
import time
from dataclasses import dataclass, field


class Progress:
    """Reports nothing; the command line subclasses it to draw bars."""

    def stage(self, title: str, total: int | None = None) -> None:
        """Ends the current stage and starts another of `total` steps."""

    def advance(self) -> None:
        """One step of the current stage is done."""


class OutOfTimeError(Exception):
    """The deadline passed in the middle of a stage, which keeps what it has found."""


@dataclass
class Deadline:
    """When a search must end: after `--timeout`, or at once when it is interrupted."""

    seconds: float | None = None
    started: float = field(default_factory=time.monotonic)
    cancelled: threading.Event = field(default_factory=threading.Event)

    def remaining(self) -> float:
        if self.cancelled.is_set():
            return 0.0
        return math.inf if self.seconds is None else max(0.0, self.started + self.seconds - time.monotonic())

    def part(self, share: float | None) -> "Deadline":
        """Ends after that share of the time left; with None, only when this one is cancelled."""
        seconds = None if share is None or self.seconds is None else share * self.remaining()
        return Deadline(seconds, cancelled=self.cancelled)

    def check(self) -> None:
        if not self.remaining():
            raise OutOfTimeError
