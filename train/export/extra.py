"""ONNX's libraries are an extra."""

from collections.abc import Iterator
from contextlib import contextmanager

from patchmill.ingest.base.errors import PatchmillError


@contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise PatchmillError(f"this needs {error.name}; `pip install 'patchmill[export]'` brings it") from error
