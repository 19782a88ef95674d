"""`mpsearch dashboard`: optuna-dashboard on loopback, since it has no authentication and can delete studies."""

import errno
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import optuna
import optuna_dashboard

from mpsearch.records.errors import InputError, MpsearchError
from mpsearch.workspace.database import Database
from mpsearch.workspace.folder import OutputFolder
from mpsearch.workspace.store import StoredStudy, find_studies
from mpsearch.workspace.studies import open_study

HOST = "127.0.0.1"


def serve(source: str, port: int, storage: str | None = None) -> None:
    """Serves a study folder or a storage URL until interrupted."""
    with ExitStack() as stack:
        artifacts = None
        if "://" in source:
            database = stack.enter_context(closing(Database.at_url(source)))
        else:
            folder = OutputFolder(Path(source))
            database = stack.enter_context(open_study(folder, storage)).database
            artifacts = optuna.artifacts.FileSystemArtifactStore(folder.artifacts)
        # Renaming a study there keeps only its user attributes. A read-only study cannot be renamed either.
        with suppress(MpsearchError):
            for name, description in find_studies(database).items():
                StoredStudy(database, name, description).complete_copies()
        try:
            optuna_dashboard.run_server(database.uncached, HOST, port, artifacts)
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                raise InputError(
                    f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
                ) from None
            raise
