"""Libraries that the base install leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager

from patchmill.ingest.base.errors import PatchmillError


@contextmanager
def needing_the_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise PatchmillError(f"this needs {error.name}; `pip install 'patchmill[{extra}]'` brings it") from error
