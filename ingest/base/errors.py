"""The errors that are the user's to mend."""

from collections.abc import Iterator
from contextlib import contextmanager


class PatchmillError(Exception):
    """Bad input or settings. The message names the cause and the remedy; the command line exits with 2."""


class NoPatchesError(PatchmillError):
    """A sound file that holds no patches. A folder passes over it."""


class AmbiguousSourceError(PatchmillError):
    """A sound source that can be read in several ways. The message names the flag that chooses."""


class DamagedSourceError(PatchmillError):
    """A source, or a part of it that is needed, cannot be read whatever the flags."""


class RefusedPatchesError(PatchmillError):
    """Sources that were read to their end cannot enter a corpus as they are, so there is nothing to carry on with."""


class DamagedCorpusError(PatchmillError):
    """Stored bytes differ from what the manifest or the index recorded."""


@contextmanager
def needing_the_extra(extra: str) -> Iterator[None]:
    """Around the imports of libraries that the base install leaves out."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise PatchmillError(f"this needs {error.name}; `pip install 'patchmill[{extra}]'` brings it") from error
