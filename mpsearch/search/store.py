"""The study as Optuna stores it. No other module reads or writes trials.

Workers share nothing but this. A worker claims an assignment by creating a running trial that carries it; of two
claims on one assignment, the lower trial number holds. docs/studies.md lists the attributes.
"""

import logging
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution
from optuna.exceptions import DuplicatedStudyError, UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from mpsearch.records.assignment import Assignment
from mpsearch.records.checks import Checks
from mpsearch.records.errors import MpsearchError
from mpsearch.records.files import writing
from mpsearch.records.findings import Findings
from mpsearch.records.front import Goals, Origin, Point
from mpsearch.records.measurement import Measurement
from mpsearch.records.progress import Deadline
from mpsearch.records.study import Description, Published, Request
from mpsearch.search.attributes import StudyAttributes
from mpsearch.search.database import Database

HEARTBEAT_SECONDS, GRACE_SECONDS = 2.0, 20.0
_HEARTBEAT, _VALUES, _CONSTRAINT = "mpsearch:heartbeat", "mpsearch:values", "constraints:error over the allowance"
Status = Literal["running", "measured", "failed", "lost", "dropped"]
"""`failed` did not build or run. `lost` died with its worker. `dropped` was given up, and counts for nothing."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    assignment: Assignment
    origin: Origin
    eligible: bool
    parameters: Mapping[str, Any]
    distributions: Mapping[str, BaseDistribution]


@dataclass(frozen=True)
class Trial:
    number: int
    status: Status
    origin: Any
    """An `Origin`, or the name of a job that one worker does for all."""
    assignment: Assignment | None
    point: Point | None
    parameters: Mapping[str, Any]

    @property
    def counts(self) -> bool:
        """Whether it uses up budget, and bars its assignment from another trial."""
        return self.assignment is not None and self.status in ("running", "measured", "failed")


def barred(trials: Sequence[Trial]) -> set[Assignment | None]:
    """What gets no new trial: all that counts, and what died with two workers, unless it is the FP32 baseline."""
    deaths = Counter(trial.assignment for trial in trials if trial.status == "lost" and trial.origin != "fp32")
    return {trial.assignment for trial in trials if trial.counts or deaths[trial.assignment] > 1}


class Store:
    def __init__(self, database: Database, name: str, description: Description) -> None:
        self.database, self.description = database, description
        self.attributes = StudyAttributes(database, name)
        self._storage, self._retry = database.storage, database.retry
        self._study, self._id = self.attributes.study, self.attributes.id
        self._finished: dict[int, Trial] = {}
        self._mine: dict[int, int] = {}
        """The storage's id of each trial that this process is running, by number."""
        self._beats: dict[int, tuple[object, float]] = {}

    @classmethod
    def create(cls, database: Database, description: Description, objectives: Sequence[str]) -> "Store":
        storage, name = database.storage, description.identity.name
        with suppress(DuplicatedStudyError):
            database.retry(lambda: optuna.create_study(storage=storage, study_name=name, directions=["maximize"] * 2))
        store = cls(database, name, description)
        store.attributes.name_objectives(list(objectives))
        store.attributes.save(description)
        return store

    def findings(self) -> Findings | None:
        return self.attributes.record(Findings)

    def request(self) -> Request | None:
        return self.attributes.record(Request)

    def checks(self) -> Checks:
        return self.attributes.record(Checks) or Checks()

    def published(self) -> Published | None:
        return self.attributes.record(Published)

    def confirmations(self) -> dict[int, Measurement]:
        stored = self.attributes.get("confirmations") or {}
        return {int(number): Measurement.model_validate(item) for number, item in stored.items()}

    def save_confirmations(self, measurements: Mapping[int, Measurement]) -> None:
        merged = {**self.confirmations(), **measurements}
        self.attributes.put("confirmations", {str(key): item.model_dump(mode="json") for key, item in merged.items()})

    def trials(self) -> list[Trial]:
        trials = []
        for frozen in self._frozen():
            trial = self._finished.get(frozen.number) or _parse(frozen)
            if trial.status != "running":
                self._finished[trial.number] = trial
            trials.append(trial)
        return trials

    def points(self) -> list[Point]:
        return [trial.point for trial in self.trials() if trial.point]

    def claim(self, candidate: Candidate, budget: int) -> int | None:
        """The number of a new running trial; None if another worker was first, or the budget is spent."""
        attributes = {"origin": candidate.origin, "eligible": candidate.eligible}
        number = self._start(attributes | {"assignment": candidate.assignment.encode()}, candidate)
        earlier = [trial for trial in self.trials() if trial.number < number and trial.counts]
        if len(earlier) >= budget or any(trial.assignment == candidate.assignment for trial in earlier):
            self.drop(number, "another worker was first")
            return None
        return number

    @contextmanager
    def finishing(self, point: Point, goals: Goals) -> Iterator[None]:
        """Stores a result, which counts from then on even if the worker dies. The trial ends with the block."""
        trial_id, storage, measurement = self._mine[point.trial], self._storage, point.measurement
        # The dashboard reads only the older form of constraints, and draws nothing if one is infinite.
        violation = min(max(goals.load(measurement.scores) - 1, -1 if point.eligible else 1), 1e6)
        values = [point.speed(goals.objective), point.similarity] if measurement.timing else None
        system: dict[str, Any] = {"constraints": [violation], _CONSTRAINT: violation, _VALUES: values}
        user: dict[str, Any] = {"fp32 layers": measurement.fp32_layers}
        user |= {"failure": measurement.scores.failure} if measurement.scores.failure else {}
        user |= {"measurement": measurement.model_dump(mode="json")}  # last, since it says that the rest is there

        def write() -> None:
            try:
                for key, value in system.items():
                    storage.set_trial_system_attr(trial_id, key, value)
                for key, value in user.items():
                    storage.set_trial_user_attr(trial_id, key, value)
            except UpdateFinishedTrialError:
                # Taken for dead by another worker. The measurement is still good, unless a retry has one too.
                if not any(other.assignment == point.assignment for other in self.points()):
                    mine = storage.get_trial(trial_id)
                    again = optuna.trial.create_trial(
                        state=TrialState.COMPLETE if values else TrialState.FAIL,
                        values=values,
                        params=mine.params,
                        distributions=mine.distributions,
                        user_attrs={key: value for key, value in mine.user_attrs.items() if key != "ended"} | user,
                        system_attrs=system,
                    )
                    self._study.add_trial(again)

        self._retry(write)
        try:
            yield
        finally:
            self._complete(trial_id, values)
            del self._mine[point.trial]

    def attach(self, number: int, folder: Path, name: str, text: str) -> None:
        """Adds an artifact to a trial that is still running."""
        with writing(folder), tempfile.TemporaryDirectory() as temporary, suppress(UpdateFinishedTrialError):
            folder.mkdir(exist_ok=True)
            Path(temporary, name).write_text(text, encoding="utf-8")
            self._retry(
                lambda: optuna.artifacts.upload_artifact(
                    artifact_store=optuna.artifacts.FileSystemArtifactStore(folder),
                    file_path=str(Path(temporary, name)),
                    study_or_trial=self._storage.get_trial(self._mine[number]),
                    storage=self._storage,
                )
            )

    def drop(self, number: int, why: str) -> None:
        self._end(self._mine.pop(number), TrialState.PRUNED, why)

    def reap(self) -> None:
        """Fails the trials of dead workers.

        A study in a folder is locked, so any other running trial is dead. In a shared study, a trial is dead if its
        heartbeat stood still while this worker watched, which needs no common clock and survives an outage.
        """
        for frozen in self._frozen(TrialState.RUNNING):
            beat, now = frozen.system_attrs.get(_HEARTBEAT), time.monotonic()
            if frozen.number not in self._beats or self._beats[frozen.number][0] != beat:
                self._beats[frozen.number] = beat, now
            quiet = now - max(self._beats[frozen.number][1], self.database.last_outage)
            if frozen.number not in self._mine and (quiet > GRACE_SECONDS or not self.database.shared):
                if "measurement" in frozen.user_attrs:
                    self._complete(self._trial_id(frozen.number), frozen.system_attrs[_VALUES])
                else:
                    log.info("Trial %d died with its worker.", frozen.number)
                    self._end(self._trial_id(frozen.number), TrialState.FAIL, "its worker died")

    def once(self, job: str, done: Callable[[], bool], work: Callable[[], None], deadline: Deadline) -> None:
        """Does `work` unless it is `done`, or waits while another worker does it."""
        while not done():
            if not self.database.shared:
                return work()
            if not any(trial.origin == job and trial.status == "running" for trial in self.trials()):
                number = self._start({"origin": job})
                try:
                    if not any(t.origin == job and t.status == "running" and t.number < number for t in self.trials()):
                        return None if done() else work()
                finally:
                    self.drop(number, f"a lock for the {job}, not a candidate")
            deadline.check()
            time.sleep(0.5)
            self.reap()
        return None

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Tells other workers that this one's trials are alive. Optuna's own heartbeat ends at the first outage."""
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(HEARTBEAT_SECONDS):
                for trial_id in list(self._mine.values()):
                    with suppress(UpdateFinishedTrialError, MpsearchError):
                        self._retry(partial(self._storage.set_trial_system_attr, trial_id, _HEARTBEAT, time.time()))

        if self.database.shared:
            threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def _start(self, attributes: dict[str, Any], candidate: Candidate | None = None) -> int:
        """The trial and its attributes appear in one transaction, so no worker sees an empty claim."""
        template = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params=dict(candidate.parameters) if candidate else {},
            distributions=dict(candidate.distributions) if candidate else {},
            user_attrs=attributes,
        )
        trial_id = self._retry(lambda: self._storage.create_new_trial(self._id, template))
        number = self._retry(lambda: self._storage.get_trial_number_from_id(trial_id))
        self._mine[number] = trial_id
        return number

    def _complete(self, trial_id: int, values: Sequence[float] | None) -> None:
        state = TrialState.COMPLETE if values else TrialState.FAIL
        with suppress(UpdateFinishedTrialError):
            self._retry(lambda: self._storage.set_trial_state_values(trial_id, state, values))

    def _end(self, trial_id: int, state: TrialState, why: str) -> None:
        with suppress(UpdateFinishedTrialError):
            self._retry(lambda: self._storage.set_trial_user_attr(trial_id, "ended", why))
            self._retry(lambda: self._storage.set_trial_state_values(trial_id, state))

    def _trial_id(self, number: int) -> int:
        return self._retry(lambda: self._storage.get_trial_id_from_study_id_trial_number(self._id, number))

    def _frozen(self, *states: TrialState) -> list[FrozenTrial]:
        return self._retry(lambda: self._storage.get_all_trials(self._id, deepcopy=False, states=states or None))


def _parse(frozen: FrozenTrial) -> Trial:
    attributes, point = frozen.user_attrs, None
    assignment = Assignment.decode(attributes["assignment"]) if "assignment" in attributes else None
    status: Status
    if frozen.state is TrialState.RUNNING:
        status = "running"
    elif assignment and "measurement" in attributes:
        measurement = Measurement.model_validate(attributes["measurement"])
        point = Point(frozen.number, attributes["origin"], assignment, measurement, attributes["eligible"])
        status = "measured" if measurement.timing else "failed"
    else:
        status = "lost" if frozen.state is TrialState.FAIL else "dropped"
    return Trial(frozen.number, status, attributes.get("origin"), assignment, point, frozen.params)
