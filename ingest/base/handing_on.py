"""Names and messages as they go into files that are handed on: without the folders and hosts of this machine."""

import os
import re
from pathlib import Path, PurePosixPath

from patchmill.ingest.base.url import Url, place_of

FOLDERS = re.compile(r"""(?<=')/[^'\n]*/|(?<=")/[^"\n]*/|(?<![\w./-])(?:\w+:/|~|\.\.)?/[^\s'"]*/""")
"""What precedes a file's name in a path or a URL. Only between quotes can a path be told to have spaces."""


def bare_name(place: str | os.PathLike[str]) -> str:
    """The last part of a path or a URL."""
    if isinstance(found := place_of(place), Url):
        return found.address.partition("/")[2].rpartition("/")[2] or "a URL"
    return Path(os.path.abspath(found)).name  # noqa: PTH100 (a link keeps its own name)


def inner_path(path: str) -> str:
    """A path stays whole only if it leads down from its folder."""
    pure = PurePosixPath(path)
    return pure.name if pure.is_absolute() or ".." in pure.parts else path


def without_folders(message: str, *places: str | os.PathLike[str]) -> str:
    """`places` are those that it may name. They are found whatever their spelling, and other paths by their look."""
    hidden = {str(Path.home()): "~"}
    for place in map(place_of, places):
        if isinstance(place, Url):
            hidden |= {str(place): bare_name(place), place.address.partition("/")[0].partition(":")[0]: "the server"}
        else:
            hidden |= {str(path): path.name for path in (place, place.absolute(), place.resolve()) if path.name}
    for text in sorted(hidden.keys() - {"/", ""}, key=len, reverse=True):
        message = re.sub(rf"(?<![\w/]){re.escape(text)}(?![\w-])", hidden[text].replace("\\", r"\\"), message)
    return FOLDERS.sub("", message)
