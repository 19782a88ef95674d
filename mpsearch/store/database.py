"""Opens Optuna's storage, rides out outages, and keeps passwords out of every message."""

import json
import logging
import re
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, quote_plus

import optuna
import sqlalchemy
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from mpsearch.records.errors import InputError, MpsearchError, brief
from mpsearch.system.files import staged

OUTAGE_SECONDS = 300.0
"""How long a server may be away before a run gives up."""
_FIRST_CONTACT_SECONDS = 8.0
_FAILURES = (SQLAlchemyError, optuna.exceptions.StorageInternalError)
_SQLITE_FIXES = {
    sqlite3.SQLITE_FULL: "free some space",
    sqlite3.SQLITE_IOERR: "check the disk and its free space",
    sqlite3.SQLITE_READONLY: "make the file and its folder writable",
    sqlite3.SQLITE_BUSY: "close the program that holds it",
}
T = TypeVar("T")
log = logging.getLogger(__name__)


def _parse(text: str) -> sqlalchemy.URL:
    try:
        url = sqlalchemy.make_url(text.replace("postgres://", "postgresql://", 1))
        url.get_dialect()
        # Part of a password that is not encoded ends up in what messages show.
        shown = (url.host, *(url.database, *url.query) * (url.get_backend_name() != "sqlite"))
        if any(re.search("@|password=", part or "") for part in shown) or "password=" in (url.password or ""):
            raise ValueError
    except (ArgumentError, ValueError):
        raise InputError(
            "--storage is not a database URL. Write postgresql://USER:PASSWORD@HOST/DATABASE, "
            "with any @, / or ? in the password percent-encoded."
        ) from None
    return url.set(drivername="postgresql+psycopg") if url.drivername == "postgresql" else url


def without_password(text: str) -> str:
    url = _parse(text)
    safe = sqlalchemy.URL.create(url.get_backend_name(), url.username, None, url.host, url.port, url.database)
    return safe.render_as_string()


def sqlite_file(text: str | None) -> Path | None:
    """The file that a `sqlite:///` URL names."""
    url = _parse(text) if text else None
    return Path(url.database) if url and url.get_backend_name() == "sqlite" and url.database else None


def holds_mpsearch_study(path: Path) -> bool:
    """Looks without Optuna, which would add its tables to somebody else's database. Refuses a damaged file."""
    query = " UNION ".join(
        f"SELECT 1 FROM study_{kind}_attributes WHERE key LIKE 'mpsearch:%'" for kind in ("system", "user")
    )
    try:
        with closing(sqlite3.connect(path)) as connection:
            return bool(connection.execute(query).fetchone())
    except sqlite3.Error as error:
        _refuse_damaged(error, str(path))
        return False


def _root_cause(error: BaseException) -> BaseException:
    """The driver's own error, without the wrappers of Optuna and SQLAlchemy."""
    while error.__cause__ and not isinstance(error, DBAPIError):
        error = error.__cause__
    return getattr(error, "orig", None) or error


def _sqlite_code(error: BaseException) -> int:
    return int(getattr(_root_cause(error), "sqlite_errorcode", 0)) & 0xFF


def _refuse_damaged(error: BaseException, label: str) -> None:
    if _sqlite_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        raise InputError(
            f"{label} is damaged, or is no study: {_root_cause(error)}. Restore it from a copy, or start again in "
            "another folder. A manifest works without its study."
        ) from None


class Database:
    def __init__(self, url: sqlalchemy.URL, label: str, shared: bool, just_made: bool = False) -> None:
        self.label, self.shared = label, shared
        self.last_outage = -float("inf")
        self._is_server = url.get_backend_name() != "sqlite"
        passwords = [url.password, *url.normalized_query.get("password", ())]
        self._secrets = {form for text in passwords if text for form in (text, quote(text, safe=""), quote_plus(text))}
        arguments = {"timeout": 60} if not self._is_server else {"connect_timeout": 10}
        settings = {"pool_pre_ping": True, "connect_args": arguments}
        optuna.logging.set_verbosity(optuna.logging.ERROR)

        def connect() -> optuna.storages.RDBStorage:
            text = url.render_as_string(hide_password=False)
            return optuna.storages.RDBStorage(text, settings, just_made, skip_table_creation=just_made)

        # Workers that start together race to make the tables, and the losers fail in many ways.
        give_up = time.monotonic() + _FIRST_CONTACT_SECONDS * shared
        while True:
            try:
                self.uncached = connect()
                break
            except ImportError:
                raise InputError(
                    f"No database driver for {label}. For PostgreSQL, run `pip install 'psycopg[binary]'`."
                ) from None
            except Exception as error:
                _refuse_damaged(error, label)
                if time.monotonic() >= give_up or "authentication failed" in str(error):
                    raise InputError(f"Cannot open {label}: {self._describe(error)}") from None
                time.sleep(0.5)
        self.storage = optuna.storages.get_storage(self.uncached)

    @classmethod
    def at_url(cls, text: str) -> "Database":
        return cls(_parse(text), without_password(text), shared=True)

    @classmethod
    def in_file(cls, path: Path) -> "Database":
        """A new file appears whole, tables included."""

        def at(file: Path, just_made: bool = False) -> "Database":
            return cls(sqlalchemy.URL.create("sqlite", database=str(file.resolve())), str(path), False, just_made)

        if is_new := not path.exists():
            with staged(path.parent) as staging:
                try:
                    at(staging / path.name).close()
                except InputError as error:
                    raise MpsearchError(f"{error} Free some space, or choose another folder.") from None
        return at(path, just_made=is_new)

    def retry(self, action: Callable[[], T]) -> T:
        """`action` must be safe to repeat."""
        started = time.monotonic()
        while True:
            try:
                return action()
            except _FAILURES as error:
                _refuse_damaged(error, self.label)
                if not self._is_server or time.monotonic() - started > OUTAGE_SECONDS:
                    fix = (
                        "restore the database"
                        if self._is_server
                        else _SQLITE_FIXES.get(_sqlite_code(error), "check the file")
                    )
                    raise MpsearchError(
                        f"Cannot use {self.label}: {self._describe(error)}. Finished trials are kept: "
                        f"{fix}, and run again."
                    ) from None
                if time.monotonic() - self.last_outage > 30:
                    log.warning("%s does not answer; trying again for up to %g s.", self.label, OUTAGE_SECONDS)
                self.last_outage = time.monotonic()
                time.sleep(1)

    def update_finished_trials(self, attributes: Sequence[tuple[int, str, object]]) -> None:
        """Replaces system attributes by trial id and key. Optuna's own methods refuse a trial that has finished."""
        table = sqlalchemy.table("trial_system_attributes", *map(sqlalchemy.column, ("trial_id", "key", "value_json")))
        trial_id, key = table.c["trial_id"], table.c["key"]

        def write() -> None:
            with self.uncached.engine.begin() as connection:
                for trial, name, new in attributes:
                    connection.execute(
                        table.update().where(trial_id == trial, key == name), {"value_json": json.dumps(new)}
                    )

        self.retry(write)

    def close(self) -> None:
        self.uncached.remove_session()
        self.uncached.engine.dispose()

    def _describe(self, error: BaseException) -> str:
        text = str(_root_cause(error))
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return brief(Exception(text), 300)
