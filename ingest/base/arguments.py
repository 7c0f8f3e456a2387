"""Converting the value of a flag, or of the same keyword in Python, to a plain value."""

import argparse
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from patchmill.ingest.base.environment import byte_size
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.text import composed

Value = TypeVar("Value")


def converted(name: str, convert: Callable[[Any], Value], given: object) -> Value | None:
    try:
        return None if given is None else convert(given)
    except (argparse.ArgumentTypeError, TypeError, ValueError, OverflowError) as error:
        raise PatchmillError(f"{name} cannot be {given!r}: {error}") from None


def whole_number(given: Any) -> int:
    if isinstance(given, bool) or float(given) != int(given):
        raise ValueError("give a whole number")
    return int(given)


def shard_size(given: Any) -> int:
    if isinstance(given, str) and given.strip().isdecimal() and int(given) < 4096:
        raise argparse.ArgumentTypeError(f"{given} bytes is less than one sample; give a unit, like {given}MB")
    return byte_size(given) if isinstance(given, str) else whole_number(given)


def patch_size(given: Any) -> tuple[int, int]:
    if isinstance(given, str):
        if (match := re.fullmatch(r"(\d+)(?:[x×](\d+))?", given.strip().lower())) is None:
            raise argparse.ArgumentTypeError(
                f"{given!r} is not a patch size; write it like 64, or 64x32 for height and width"
            )
        return int(match[1]), int(match[2] or match[1])
    if np.shape(given) not in ((), (2,)):
        raise ValueError("give one side, or the height and the width")
    height, width = map(whole_number, np.broadcast_to(given, 2).tolist())
    return height, width


def radii(given: Any) -> tuple[float, float]:
    try:
        inner, outer = map(float, given.split(",") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"{given!r} is not a pair of radii; write --radii like 2,96") from None
    return inner, outer


def names(given: Any) -> tuple[str, ...]:
    """From a list of names, or from one text with commas between them."""
    if isinstance(given, str):
        return tuple(name.strip() for name in given.split(","))
    return tuple(map(str, given if isinstance(given, Iterable) else [given]))


def boards(given: Any) -> tuple[str, ...]:
    return tuple(map(composed, names(given)))


def splits(given: Any) -> str | dict[str, str]:
    if isinstance(given, Mapping):
        return {os.fsdecode(source): str(name) for source, name in given.items()}
    if not isinstance(given, str):
        raise TypeError("give a split's name, or a mapping from sources to names")
    return str(given)
