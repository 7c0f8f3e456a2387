"""Settings that come from environment variables, so that they hold for every command and rank."""

import argparse
import math
import os
import re
import tempfile
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError


def byte_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; write it like 256MB or 1GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def cache_folder() -> Path:
    """Where Patchmill keeps what it can fetch or work out again."""
    if chosen := os.environ.get("PATCHMILL_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "patchmill"


def kernel_cache() -> Path:
    """Triton names what it builds by its content and renames it into place, so jobs and nodes can share the folder."""
    return Path(os.environ.get("TRITON_CACHE_DIR") or cache_folder() / "triton")


def compiler_cache() -> Path:
    """What `torch.compile` has built. Its own default is under /tmp, which a cluster empties after each job."""
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")
    if chosen and not chosen.startswith(f"{tempfile.gettempdir()}/torchinductor_"):  # torch itself sets it to that
        return Path(chosen)
    return cache_folder() / "inductor"


def cache_size() -> int:
    """The cap on the cached files of remote corpora, in bytes."""
    try:
        return byte_size(os.environ.get("PATCHMILL_CACHE_SIZE") or "50GB")
    except argparse.ArgumentTypeError as error:
        raise PatchmillError(f"PATCHMILL_CACHE_SIZE: {error}") from None


def stall_seconds() -> float:
    return _number("PATCHMILL_TIMEOUT", default=30, least=0.01)


def retries() -> int:
    return int(_number("PATCHMILL_RETRIES", default=6, least=0))


def _number(name: str, default: float, least: float) -> float:
    try:
        value = float(os.environ.get(name) or default)
    except ValueError:
        value = math.nan
    if not least <= value <= 10**6:
        raise PatchmillError(f"{name} is {os.environ[name]!r}; set it to a number from {least:g} to a million")
    return value
