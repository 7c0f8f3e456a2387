"""Where a corpus lies: in a folder, or at a URL."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from patchmill.ingest.base.errors import PatchmillError

URL = re.compile(r"([a-z][a-z0-9+.-]+)://(?:([^/?#]*)@)?([^?#]*)(?:\?([^#]*))?(?:#.*)?", re.IGNORECASE | re.DOTALL)
WEB = ("http", "https")


@dataclass(frozen=True, repr=False)
class Url:
    """It prints without its password or query, which may be secret. `os.fspath` gives the whole of it."""

    scheme: str
    login: str
    address: str
    """The host and the path."""
    query: str

    def absolute(self) -> "Url":
        return self

    def __truediv__(self, name: str) -> "Url":
        return Url(self.scheme, self.login, f"{self.address}/{quote(name) if self.scheme in WEB else name}", self.query)

    def __fspath__(self) -> str:
        login = f"{self.login}@" if self.login else ""
        query = f"?{self.query}" if self.query else ""
        return f"{self.scheme}://{login}{self.address}{query}"

    def __repr__(self) -> str:
        # Off the web, a lone name before the @ is part of the address, such as an Azure container.
        if self.login and self.scheme not in WEB and ":" not in self.login:
            return f"{self.scheme}://{self.login}@{self.address}"
        return f"{self.scheme}://{self.address}"


Place = Path | Url


def place_of(path: str | os.PathLike[str]) -> Place:
    """Also the argparse `type` of a CORPUS, since `Path` would fold a URL's two slashes into one."""
    if (match := URL.fullmatch(os.fspath(path))) is None:
        return Path(path)
    scheme, login, address, query = match.groups("")
    return Url(scheme.lower(), login, address.rstrip("/"), query)


def folder_to_change(path: str | os.PathLike[str], remedy: str) -> Path:
    if isinstance(place := place_of(path), Url):
        raise PatchmillError(f"{place} is a URL, and Patchmill only reads from those; {remedy}")
    return place
