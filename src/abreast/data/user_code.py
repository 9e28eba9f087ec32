"""`file.py:function`, the way in which users hand over their own code."""

import functools
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from abreast.errors import InputError

_REFERENCE = re.compile(r"(.+\.py):(\w+)")


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def absolute_reference(reference: str) -> str:
    file, _, name = reference.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{name}"


def find_function(reference: str) -> Callable[..., Any]:
    file, _, name = absolute_reference(reference).rpartition(":")
    function: Callable[..., Any] | None = getattr(_import(Path(file)), name, None)
    if not callable(function):
        raise InputError(f"{file} has no function named {name!r}.")
    return function


def blame(reference: str, error: BaseException) -> str:
    """An error in the user's code, with the last line of their file that it passed through."""
    file = reference.rpartition(":")[0]
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]} of {file})" if lines else "")


@functools.cache
def _import(file: Path) -> ModuleType:
    if not file.is_file():
        raise InputError(f"{file} does not exist.")
    spec = importlib.util.spec_from_file_location(f"abreast_user_{file.stem}", file)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))  # so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} cannot be imported: {blame(f'{file}:', error)}") from None
    return module
