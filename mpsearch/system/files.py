"""Reading text as editors save it, and writing files whole or not at all."""

import codecs
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from mpsearch.records.errors import InputError, MpsearchError

STAGING_PREFIX = ".mpsearch-staging-"
_LOCK, _FILES = "lock", "files"
_SQLITE = b"SQLite format 3\0"
_ABANDONED_SECONDS = 3600
"""The age from which a staging folder that never got its lock counts as abandoned."""


def read_text(path: Path) -> str:
    """The text of a UTF-8 or UTF-16 file, with or without a byte order mark."""
    try:
        raw = path.read_bytes()
        return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Check the path, or save the file as UTF-8.") from None


def file_digest(*paths: Path) -> str:
    """The SHA-256 of the files' bytes, one after another."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()


def refuse_database(path: Path, fix: str) -> None:
    """Raises InputError for an SQLite database or its journal, since `--storage` may keep a study under any name."""
    database = Path(re.sub(r"-(journal|shm|wal)$", "", os.path.realpath(path)))
    with suppress(OSError):
        if database.is_file():
            with database.open("rb") as file:
                if file.read(len(_SQLITE)) == _SQLITE:
                    raise InputError(f"Writing {path} would overwrite a database, which may hold a study. {fix}")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turns a full disk or a read-only folder into a message."""
    try:
        yield
    except OSError as error:
        raise MpsearchError(
            f"Cannot write to {folder}: {error.strerror or error}. Free some space or choose another folder; "
            "earlier results are unchanged."
        ) from None


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """Yields an empty folder within `folder`. If the process is killed, the next one to write there removes it."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        root = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=folder))
        try:
            with filelock.FileLock(root / _LOCK):
                (root / _FILES).mkdir()
                yield root / _FILES
        finally:
            shutil.rmtree(root, ignore_errors=True)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder. If the block succeeds, its files replace their namesakes in `folder`."""
    with scratch(folder) as staging:
        yield staging
        # A model's data file goes before the model that names it.
        files = sorted(staging.iterdir(), reverse=True)
        for path in files:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for path in files:
            path.replace(folder / path.name)


def _remove_abandoned(folder: Path) -> None:
    """Removes the staging folders of killed processes. A live process holds its lock from before `_FILES` exists."""
    for root in folder.glob(f"{STAGING_PREFIX}*"):
        with suppress(OSError):
            if (root / _FILES).exists() or time.time() - root.stat().st_mtime > _ABANDONED_SECONDS:
                with filelock.FileLock(root / _LOCK, timeout=0):
                    pass
                shutil.rmtree(root)


def write_atomically(path: Path, content: str | bytes) -> None:
    with staged(path.parent) as staging:
        (staging / path.name).write_bytes(content.encode() if isinstance(content, str) else content)
