"""`--log`: a detailed record of a run."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from mpsearch.model.load import read_proto
from mpsearch.model.weights import data_files
from mpsearch.records.errors import InputError
from mpsearch.records.options import Options
from mpsearch.store.database import sqlite_file
from mpsearch.store.folder import OWN_FOLDER, RESULTS, SIMPLIFIED_FILES, STUDY, files_read, real, refuse_overwrite


@contextmanager
def logging_to(options: Options, model: Path, also_read: Sequence[Path] = ()) -> Iterator[None]:
    """Appends every message of mpsearch to `options.log`, each trial's measurement included."""
    if (path := options.log) is None:
        yield
        return
    _guard(path, options, model, also_read)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--log: cannot write {path}: {error.strerror}. Choose another file.") from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("mpsearch")
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    except Exception:
        logger.debug("The run failed.", exc_info=True)
        raise
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        handler.close()


def _guard(path: Path, options: Options, model: Path, also_read: Sequence[Path]) -> None:
    inputs = [
        model,
        *also_read,
        *files_read(options),
        *filter(None, [options.from_manifest, sqlite_file(options.storage)]),
    ]
    # A model that cannot be read gets its own message later, and that belongs in the log.
    with suppress(InputError):
        inputs += data_files(read_proto(model), model)
    refuse_overwrite([path], inputs, "Choose another --log.")
    target = real(path)
    in_results = (target.parent / OWN_FOLDER).exists() or (options.out and real(options.out) == target.parent)
    if in_results and target.name in (*RESULTS, *SIMPLIFIED_FILES, STUDY):
        raise InputError(f"{path} is one of the results. Choose another --log.")
