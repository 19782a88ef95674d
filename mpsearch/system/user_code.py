"""Users' own functions, which they name as `file.py:function` or give in Python."""

import dis
import functools
import hashlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from mpsearch.records.errors import InputError, brief, some, suggestion
from mpsearch.records.options import GivenFunction
from mpsearch.system.files import file_digest
from mpsearch.system.imports import imports_of, own_modules

FAILURES = Exception, SystemExit
"""What users' code can raise. Its `sys.exit(0)` must not become the exit status of a check."""
_imported: dict[Path, str] = {}
"""The hash that each of the user's modules had when a file that imports it was last run."""


def failure_of(error: BaseException) -> str:
    """Returns the end of a sentence about users' code."""
    if isinstance(error, SystemExit):
        return f"called sys.exit({error.code!r}). Remove that call, or put it under `if __name__ == '__main__'`"
    return f"raised {type(error).__name__}: {brief(error)}"


def split_reference(text: str) -> tuple[Path, str] | None:
    """The file and the function's name, or None if `text` has another form."""
    match = re.fullmatch(r"(.+\.py):(\w+)", text, re.IGNORECASE)
    return (Path(match[1]), match[2]) if match else None


def load_function(path: Path, name: str) -> Callable[..., Any]:
    """Runs the file as a module, which may import its neighbours, and returns its function."""
    spec = importlib.util.spec_from_file_location(f"_mpsearch_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"Cannot find the Python file {path}. Check the path.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.parent.resolve())) not in sys.path:
        sys.path.append(folder)
    _forget_if_changed(own_modules(imports_of(path)))
    try:
        spec.loader.exec_module(module)
    except FAILURES as error:
        raise InputError(f"Importing {path} {failure_of(error)}") from error
    functions: dict[str, Callable[..., Any]] = {key: item for key, item in vars(module).items() if callable(item)}
    if name not in functions:
        raise InputError(f"{path} has no function '{name}'.{suggestion(name, functions)}")
    return functions[name]


def _forget_if_changed(modules: Mapping[str, Path]) -> None:
    """Python keeps a module that it has imported, and a study must not take its old code for its new file."""
    now = {path: file_digest(path) for path in modules.values()}
    if any(_imported.get(path, digest) != digest for path, digest in now.items()):
        for name in modules:
            sys.modules.pop(name, None)
    _imported.update(now)


def function_name(text: str) -> str | None:
    """Returns the name of the user's function that a metric or a task is; None for a built-in one."""
    if reference := split_reference(text):
        return reference[1]
    return text.removeprefix(GivenFunction.PREFIX) if text.startswith(GivenFunction.PREFIX) else None


def function_of(text: str) -> Callable[..., Any]:
    if isinstance(text, GivenFunction):
        return text.function
    if (reference := split_reference(text)) is None:
        raise InputError(f"'{text}' names no file. Write file.py:function, or pass the function itself in Python.")
    return load_function(*reference)


def identify_function(text: str) -> str:
    """A user's function is known by its code, wherever a worker keeps the file. A built-in one is known by its name."""
    if isinstance(text, GivenFunction):
        digest = hashlib.sha256("\n".join(_essence(text.function, set(), set())).encode()).hexdigest()
    elif reference := split_reference(text):
        digest = file_digest(reference[0])
    else:
        return text
    return f"{function_name(text)}, sha256 {digest[:16]}"


def identify_imports(texts: Iterable[str]) -> str | None:
    """Names the user's own modules that these metrics and tasks import, with a hash of their code."""
    names: set[str] = set()
    for text in texts:
        if isinstance(text, GivenFunction):
            list(_essence(text.function, set(), names))
        elif reference := split_reference(text):
            names.update(imports_of(reference[0]))
    modules = own_modules(names)
    return f"{some(modules)}, sha256 {file_digest(*modules.values())[:16]}" if modules else None


def _essence(value: Any, seen: set[int], modules: set[str]) -> Iterator[str]:
    """Yields a function's code, with the plain values and the functions of its module that it refers to.

    The names of the other modules that it uses are added to `modules`.
    """
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
        return
    if id(value) in seen:
        return
    parts: list[Any] = []
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_consts, value.co_names]
        modules.update(step.argval for step in dis.get_instructions(value) if step.opname == "IMPORT_NAME")
    elif isinstance(value, ModuleType):
        modules.add(value.__name__)
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, *sorted(value.keywords.items())]
    elif code := getattr(value, "__code__", None):
        seen.add(id(value))
        named = [value.__globals__.get(name) for name in code.co_names]
        used = (value.__globals__.get(name) for name in _global_names(code))
        homes = {item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", None) for item in used}
        modules.update(home for home in homes - {value.__module__} if isinstance(home, str))
        parts = [code, value.__defaults__, *(value.__kwdefaults__ or {}).items()]
        parts += [item for item in named if not callable(item) or getattr(item, "__module__", "") == value.__module__]
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                parts.append(cell.cell_contents)
    elif callable(value) and not isinstance(value, type):
        seen.add(id(value))
        parts = [type(value).__call__, *getattr(value, "__dict__", {}).items()]
    for part in parts:
        yield from _essence(part, seen, modules)


def _global_names(code: CodeType) -> Iterator[str]:
    """Comprehensions and inner functions have their own code."""
    yield from code.co_names
    for inner in (item for item in code.co_consts if isinstance(item, CodeType)):
        yield from _global_names(inner)
