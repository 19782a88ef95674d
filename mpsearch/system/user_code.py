"""Functions that users name as `file.py:function`."""

import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mpsearch.records.errors import InputError, brief, suggestion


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
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"Importing {path} raised {type(error).__name__}: {brief(error)}") from error
    functions: dict[str, Callable[..., Any]] = {key: item for key, item in vars(module).items() if callable(item)}
    if name not in functions:
        raise InputError(f"{path} has no function '{name}'.{suggestion(name, functions)}")
    return functions[name]
