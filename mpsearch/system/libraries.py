"""Users' native libraries. A manifest or a study knows them by name and hash, and never makes mpsearch load one."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mpsearch.records.errors import InputError, some
from mpsearch.records.manifest import BuildSettings, Library, LibraryKind
from mpsearch.records.options import Options
from mpsearch.system.files import file_digest


def find_library(path: Path) -> Path | None:
    """A bare name may be left to the loader's search path."""
    folders = ("", *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return next((found for folder in folders if (found := Path(folder, path)).is_file()), None)


def with_libraries(build: BuildSettings, options: Options) -> BuildSettings:
    """Returns the settings with a record of the libraries that the options name."""
    libraries = (*_identify("plugins", options.plugins), *_identify("custom_ops", options.custom_ops))
    return build.model_copy(update={"plugins": tuple(path.name for path in options.plugins), "libraries": libraries})


def libraries_loaded_by(backend: str) -> tuple[LibraryKind, ...]:
    """The reference needs the custom operators on any backend."""
    return ("custom_ops", "plugins") if backend == "tensorrt" else ("custom_ops",)


def require_named(build: BuildSettings, options: Options, *kinds: LibraryKind) -> list[str]:
    """Raises InputError unless the options name libraries of each of these kinds that the search had.

    Returns a sentence for each recorded library whose code is not among them.
    """
    changed = []
    for kind in kinds:
        recorded, flag = [item for item in build.libraries if item.kind == kind], f"--{kind.replace('_', '-')}"
        names = build.plugins if kind == "plugins" else [item.name for item in recorded]
        if names and not getattr(options, kind):
            raise InputError(f"The search loaded {some(names)}. To run that code, name it with {flag}.")
        named = {item.sha256 for item in _identify(kind, getattr(options, kind))}
        changed += [
            f"{flag} does not name the {item.name} of the search, whose sha256 starts with {item.sha256[:12]}."
            for item in recorded
            if item.sha256 and item.sha256 not in named
        ]
    return changed


def require_same(build: BuildSettings, options: Options, *kinds: LibraryKind) -> None:
    """What is measured with other code must not go into a study."""
    if changed := require_named(build, options, *kinds):
        raise InputError(f"{changed[0]} Name that one, or search again.")


def _identify(kind: LibraryKind, paths: Sequence[Path]) -> Iterator[Library]:
    for path in paths:
        yield Library(kind=kind, name=path.name, sha256=file_digest(found) if (found := find_library(path)) else None)
