"""A user's own network or loss: a function, or its name as `FILE.py:NAME` or `package.module:NAME`."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from patchmill.ingest.base.errors import PatchmillError

Function = Callable[..., Any]


def name_of(code: str | Function) -> str:
    """What a run's settings record of it."""
    if isinstance(code, str):
        return code
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"


def same_name(first: str | None, second: str | None) -> bool:
    """A file may be moved, or named from another folder, and a run of it still resumes."""
    return str(first).rpartition(":")[2] == str(second).rpartition(":")[2]


def load(flag: str, code: str | Function) -> Function:
    """This runs the user's file, so `code` must be what the user gave, and never what a checkpoint says."""
    if not isinstance(code, str):
        return code
    place, _, name = code.rpartition(":")
    if not (place and name.isidentifier()):
        raise PatchmillError(f"{flag} cannot be {code!r}; name a function, as FILE.py:NAME or package.module:NAME")
    if place.endswith(".py") and not Path(place).is_file():
        raise PatchmillError(f"{flag} {code}: there is no file {place}")
    with blamed(f"{flag} {code}"):
        module = _run_file(Path(place).resolve()) if place.endswith(".py") else _import(place)
    if not callable(function := getattr(module, name, None)):
        raise PatchmillError(f"{flag} {code}: {place} has no function {name}")
    return function  # type: ignore[no-any-return]


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """Turn an error in a user's code into a message that says where it arose."""
    try:
        yield
    except (PatchmillError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        libraries = "<", sys.prefix, sys.base_prefix, str(Path(__file__).parent)
        own = [f" at {frame.filename}:{frame.lineno}" for frame in frames if not frame.filename.startswith(libraries)]
        raise PatchmillError(f"{what} raised {type(error).__name__}{''.join(own[-1:])}: {error}") from error


def _import(name: str) -> ModuleType:
    _search_also(Path.cwd())
    return importlib.import_module(name)


def _run_file(path: Path) -> ModuleType:
    """It may import its neighbours, as a script would, and its own name shadows no library."""
    _search_also(path.parent)
    spec = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
