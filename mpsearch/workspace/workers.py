"""The running trials of the workers on one study: starting and ending them, heartbeats, and locks."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import TrialState

from mpsearch.records.errors import MpsearchError
from mpsearch.system.progress import Deadline
from mpsearch.workspace.store import StoredStudy

HEARTBEAT_SECONDS = 2.0
GRACE_SECONDS = 20.0
VALUES = "mpsearch:values"
_HEARTBEAT = "mpsearch:heartbeat"
log = logging.getLogger(__name__)


class Workers:
    def __init__(self, study: StoredStudy, deadline: Deadline) -> None:
        self._study, self._database, self._deadline = study, study.database, deadline
        self._storage, self._retry = study.database.storage, study.database.retry
        self.mine: dict[int, int] = {}
        """The storage's id of each trial that this process is running, by number."""
        self._beats: dict[int, tuple[object, float]] = {}

    def start(self, attributes: dict[str, Any], **parameters: Any) -> int:
        """Returns a new trial's number. It appears with its attributes at once, so no worker sees an empty claim."""
        template = optuna.trial.create_trial(state=TrialState.RUNNING, user_attrs=attributes, **parameters)
        trial_id = self._retry(lambda: self._storage.create_new_trial(self._study.id, template))
        number = self._retry(lambda: self._storage.get_trial_number_from_id(trial_id))
        self.mine[number] = trial_id
        return number

    def end(self, number: int, state: TrialState, values: Sequence[float] | None = None, why: str = "") -> None:
        trial_id = self._retry(lambda: self._storage.get_trial_id_from_study_id_trial_number(self._study.id, number))
        with suppress(UpdateFinishedTrialError):
            if why:
                self._retry(lambda: self._storage.set_trial_user_attr(trial_id, "ended", why))
            self._retry(lambda: self._storage.set_trial_state_values(trial_id, state, values))
        self.mine.pop(number, None)

    def reap(self) -> None:
        """Ends the trials of dead workers.

        A study in a folder is locked, so any other running trial is dead. In a shared study, a trial is dead if its
        heartbeat stood still while this worker watched, which needs no common clock and survives an outage.
        """
        for frozen in self._study.frozen_trials(TrialState.RUNNING):
            number, beat, now = frozen.number, frozen.system_attrs.get(_HEARTBEAT), time.monotonic()
            if number not in self._beats or self._beats[number][0] != beat:
                self._beats[number] = beat, now
            quiet = now - max(self._beats[number][1], self._database.last_outage)
            if number not in self.mine and (quiet > GRACE_SECONDS or not self._database.shared):
                if "measurement" in frozen.user_attrs:
                    values = frozen.system_attrs[VALUES]
                    self.end(number, TrialState.COMPLETE if values else TrialState.FAIL, values)
                else:
                    log.info("Trial %d died with its worker.", number)
                    self.end(number, TrialState.FAIL, why="its worker died")

    def once(self, job: str, done: Callable[[], bool], work: Callable[[], None]) -> None:
        """Does `work` unless it is `done`, or waits while another worker does it. The lock is a running trial."""

        def holder() -> int | None:
            return next((t.number for t in self._study.trials() if t.origin == job and t.status == "running"), None)

        while not done():
            if not self._database.shared:
                return work()
            if holder() is None:
                number = self.start({"origin": job})
                try:
                    if holder() == number:
                        return None if done() else work()
                finally:
                    self.end(number, TrialState.PRUNED, why=f"a lock for the {job}, not a candidate")
            self._deadline.check()
            time.sleep(0.5)
            self.reap()
        return None

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Tells other workers that this one's trials are alive. Optuna's own heartbeat ends at the first outage."""
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(HEARTBEAT_SECONDS):
                for trial_id in list(self.mine.values()):
                    with suppress(UpdateFinishedTrialError, MpsearchError):
                        self._retry(partial(self._storage.set_trial_system_attr, trial_id, _HEARTBEAT, time.time()))

        if self._database.shared:
            threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            stop.set()
