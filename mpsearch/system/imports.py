"""Finds the user's own Python files that some code imports, without running any of them."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path


def imports_of(path: Path, package: str = "") -> Iterator[str]:
    """Yields each name that a file may import as a module, within its functions too."""
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def own_modules(names: Iterable[str]) -> dict[str, Path]:
    """Returns the files of these modules and of all that they import, by name. Installed packages are left out."""
    found: dict[str, Path] = {}
    pending = list(names)
    for wanted in pending:
        for name, path in _files_of(wanted):
            if name not in found:
                found[name] = path
                pending += imports_of(path, name if path.stem == "__init__" else name.rpartition(".")[0])
    return dict(sorted(found.items()))


def _files_of(dotted: str) -> Iterator[tuple[str, Path]]:
    """Yields the packages on the way to a module, and the module."""
    name, *rest = dotted.split(".")
    if name == "mpsearch" or name in sys.builtin_module_names:
        return
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return
    while spec:
        if spec.has_location and spec.origin:
            if _is_installed(path := Path(spec.origin)):
                return
            yield name, path
        if not rest or not spec.submodule_search_locations:
            return
        # `find_spec` would import the package to look inside it.
        spec = PathFinder.find_spec(rest[0], list(spec.submodule_search_locations))
        name = f"{name}.{rest.pop(0)}"


def _is_installed(path: Path) -> bool:
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return any(map(path.is_relative_to, folders))
