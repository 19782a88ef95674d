"""The records that a study holds beside its trials, and its note for the dashboard.

The dashboard renames a study by copying it, and copies user attributes but not system attributes. So each record
is kept as both, and a study is known by the identity in its description, whatever its name.
"""

import re
from functools import partial
from typing import Any, TypeVar

import optuna
from pydantic import BaseModel

from mpsearch.records.errors import InputError
from mpsearch.records.study import STUDY_FORMAT_VERSION, Description
from mpsearch.search.database import Database

METRIC_NAMES = "study:metric_names"
"""What `Study.set_metric_names` writes, which would also print a warning."""
_PREFIX = "mpsearch:"
_WINNER = re.compile(r"\*\*The winner is trial \d+\.\*\*")
R = TypeVar("R", bound=BaseModel)


def find_studies(database: Database) -> dict[str, Description]:
    """The mpsearch studies in a database, by name, oldest first."""
    descriptions = {}
    for study in database.retry(database.storage.get_all_studies):
        if stored := (study.user_attrs | study.system_attrs).get(f"{_PREFIX}description"):
            if stored["format_version"] > STUDY_FORMAT_VERSION:
                raise InputError(
                    f"The study in {database.label} has format version {stored['format_version']}, and this mpsearch "
                    f"reads up to {STUDY_FORMAT_VERSION}. Upgrade mpsearch."
                )
            descriptions[study.study_name] = Description.model_validate(stored)
    return descriptions


class StudyAttributes:
    def __init__(self, database: Database, name: str) -> None:
        self._storage, self._retry = database.storage, database.retry
        self.study = self._retry(lambda: optuna.load_study(study_name=name, storage=self._storage))
        self.id = self._retry(lambda: self._storage.get_study_id_from_name(name))

    def get(self, key: str) -> Any:
        system = self._retry(lambda: self._storage.get_study_system_attrs(self.id))
        key = _PREFIX + key
        return system[key] if key in system else self._retry(lambda: self.study.user_attrs).get(key)

    def record(self, kind: type[R]) -> R | None:
        stored = self.get(kind.__name__.lower())
        return None if stored is None else kind.model_validate(stored)

    def put(self, key: str, value: Any) -> None:
        self._put(_PREFIX + key, value)

    def save(self, record: BaseModel) -> None:
        self.put(type(record).__name__.lower(), record.model_dump(mode="json"))

    def name_objectives(self, names: list[str]) -> None:
        self._put(METRIC_NAMES, names)

    def complete_copies(self) -> None:
        """Adds the copy that a study of the first release, or a renamed one, lacks."""
        system = self._retry(lambda: self._storage.get_study_system_attrs(self.id))
        user = self._retry(lambda: self.study.user_attrs)
        for key, value in (user | system).items():
            if (key.startswith(_PREFIX) or key == METRIC_NAMES) and user.get(key) != system.get(key):
                self._put(key, value)

    def save_note(self, paragraphs: list[str]) -> None:
        """Puts `paragraphs` in place of those that were saved last, and keeps all that the user wrote."""
        import optuna_dashboard

        note: str = self._retry(lambda: optuna_dashboard.get_note(self.study))
        for paragraph in self.get("note") or ():
            note = note.replace(paragraph, "", 1)
        text = "\n\n".join([*paragraphs, _WINNER.sub("", note).strip("\r\n")]).rstrip("\n")
        self._retry(lambda: optuna_dashboard.save_note(self.study, text))
        self.put("note", paragraphs)

    def _put(self, key: str, value: Any) -> None:
        for write in (self._storage.set_study_user_attr, self._storage.set_study_system_attr):
            self._retry(partial(write, self.id, key, value))
