"""`--log`: a detailed record of a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mpsearch.records.errors import InputError


@contextmanager
def logging_to(path: Path | None) -> Iterator[None]:
    """Appends every message of mpsearch to the file, each trial's measurement included."""
    if path is None:
        yield
        return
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
