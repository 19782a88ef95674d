"""Records the trials of a search. docs/studies.md lists their attributes.

Workers share nothing but the study. A worker claims an assignment by starting a trial that carries it; of two claims
on one assignment, the lower trial number holds.
"""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import TrialState

from mpsearch.model.graph import Model
from mpsearch.records.checks import BuildOutcome, Checks
from mpsearch.records.front import Point
from mpsearch.records.study import Request
from mpsearch.search.choice import judge
from mpsearch.search.study import Candidate
from mpsearch.system.files import writing
from mpsearch.workspace.folder import MANIFEST
from mpsearch.workspace.results import StudyResults
from mpsearch.workspace.store import StoredStudy
from mpsearch.workspace.workers import VALUES, Workers

_CONSTRAINT = "constraints:error over the allowance"


class TrialRecorder:
    def __init__(self, study: StoredStudy, workers: Workers, model: Model, request: Request, artifacts: Path) -> None:
        self._study, self._workers, self._model, self._request, self._artifacts = (
            study,
            workers,
            model,
            request,
            artifacts,
        )
        self._storage, self._retry = study.database.storage, study.database.retry

    def claim(self, candidate: Candidate, budget: int) -> int | None:
        number = self._workers.start(
            {"origin": candidate.origin, "eligible": candidate.eligible, "assignment": candidate.assignment.encode()},
            params=dict(candidate.parameters),
            distributions=dict(candidate.distributions),
        )
        earlier = [trial for trial in self._study.trials() if trial.number < number and trial.counts]
        if len(earlier) >= budget or any(trial.assignment == candidate.assignment for trial in earlier):
            self.drop(number, "another worker was first")
            return None
        return number

    def drop(self, number: int, why: str) -> None:
        self._workers.end(number, TrialState.PRUNED, why=why)

    def finish(self, point: Point) -> None:
        """Stores the result first, which counts from then on even if the worker dies."""
        trial_id, storage, measurement = self._workers.mine[point.trial], self._storage, point.measurement
        goals = self._request.goals
        # The dashboard reads only the older form of constraints, and draws nothing if one is infinite.
        violation = min(max(goals.load(measurement.scores) - 1, -1 if point.eligible else 1), 1e6)
        values = [point.speed(goals.objective), point.similarity] if measurement.timing else None
        state = TrialState.COMPLETE if values else TrialState.FAIL
        system: dict[str, Any] = {"constraints": [violation], _CONSTRAINT: violation, VALUES: values}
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
                if not any(other.assignment == point.assignment for other in self._study.points()):
                    mine = storage.get_trial(trial_id)
                    again = optuna.trial.create_trial(
                        state=state,
                        values=values,
                        params=mine.params,
                        distributions=mine.distributions,
                        user_attrs={key: value for key, value in mine.user_attrs.items() if key != "ended"} | user,
                        system_attrs=system,
                    )
                    self._study.optuna.add_trial(again)

        self._retry(write)
        try:
            self._attach_manifest(trial_id, point)
        finally:
            self._workers.end(point.trial, state, values)

    def _attach_manifest(self, trial_id: int, point: Point) -> None:
        """A finished trial takes no artifact, so every trial that may reach the front gets one for the dashboard."""
        points, goals, folder = self._study.points(), self._request.goals, self._artifacts
        beaten = any(other.qualifies(goals) and other.dominates(point, goals.objective) for other in points)
        if beaten or not point.assignment.saturate or not point.measurement.timing:
            return
        results = StudyResults(self._model, self._study, self._request, Checks(), [*points, point], [])
        unchecked = (
            f"Written during the search, with no build check. `mpsearch select --trial {point.trial}` makes one."
        )
        manifest = results.manifest(judge(point, [], goals), BuildOutcome(warnings=(unchecked,)))
        with writing(folder), tempfile.TemporaryDirectory() as temporary, suppress(UpdateFinishedTrialError):
            folder.mkdir(exist_ok=True)
            Path(temporary, MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
            self._retry(
                lambda: optuna.artifacts.upload_artifact(
                    artifact_store=optuna.artifacts.FileSystemArtifactStore(folder),
                    file_path=str(Path(temporary, MANIFEST)),
                    study_or_trial=self._storage.get_trial(trial_id),
                    storage=self._storage,
                )
            )
