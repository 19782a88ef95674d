"""The one guard that keeps a command from writing over a file that it reads, or over a stored study."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from mpsearch.records.errors import InputError
from mpsearch.records.options import Options
from mpsearch.system.user_code import split_reference

OWN_FOLDER, STUDY = ".mpsearch", "study.db"


def real(path: Path) -> Path:
    """Where a write would land, once the missing folders on the way are made."""
    return Path(os.path.realpath(path))


def refuse_overwrite(outputs: Iterable[Path], inputs: Iterable[Path], fix: str = "Choose another name.") -> None:
    """Raises InputError if an output is a folder, an input under any name, or the storage of a study."""
    sources = {real(path): path for path in inputs}
    for output in outputs:
        target = real(output)
        if os.path.isdir(target):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            raise InputError(f"{output} is a folder. {fix}")
        for source, name in sources.items():
            if target == source or _same_file(target, source):
                raise InputError(
                    f"Writing {output} would overwrite the input {name}, and no command may overwrite an input. {fix}"
                )
        if OWN_FOLDER in target.parent.parts or (target.name == STUDY and target.exists()):
            raise InputError(f"Writing {output} would overwrite part of a study. {fix}")


def files_read(options: Options) -> Iterator[Path]:
    """The files that the options name, and those in their folders of samples."""
    yield from (*options.plugins, *options.custom_ops)
    for source in (*options.data, *options.validate_data, options.metric, *options.output_metric.values()):
        if isinstance(source, str | os.PathLike):
            path = (split_reference(os.fspath(source)) or (Path(source),))[0]
            yield path
            for pattern in ("*.[nN][pP][yzYZ]", "*.json", "*.pb", "test_data_set_*/*.pb"):
                yield from path.glob(pattern)


def _same_file(first: Path, second: Path) -> bool:
    """True for hard links, and for two spellings on a file system that ignores case."""
    try:
        return first.samefile(second)
    except OSError:
        return False
