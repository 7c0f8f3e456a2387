"""Which columns say what a row is, by their names. A column is also an array, a tar's member or a JSON field."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from pathlib import Path

from patchmill.ingest.base.errors import AmbiguousSourceError
from patchmill.ingest.base.names import some_of


class Role(Enum):
    """Each with its names, in which case and punctuation do not count."""

    LABEL = r"labels?|identity|identities"
    CLASS = r"class|cls|(labels?|identity|identities|class|cls)(id|name)"
    BLOB = r"blob(s|ids?)?"
    POINT = r"(point|track)(ids?)?"
    VAGUE = r"ids?|targets?|classes|txt|y"
    BOARD_UID = r"boarduids?"
    BOARD = r"board(s|ids?)?"
    UID = r"uid"
    CONFUSER = r"(is)?(confuser|distractor|garbage)(s|patches|flags?|bits)?|negatives|untracked"
    SPLIT = r"split|subset|partition"


def folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


@lru_cache(1024)
def role_of(name: str) -> Role | None:
    return next((role for role in Role if re.fullmatch(role.value, folded(name))), None)


@dataclass(frozen=True)
class Choice:
    keys: tuple[str, ...] = ()
    """The label's columns, the board first."""
    rivals: tuple[str, ...] = ()
    """Other columns that are named like labels, though less plainly."""


def choose_labels(path: Path, what: str, names: dict[str, str]) -> Choice:
    """Among the keys of `names`, those most plainly named as the labels of `what`."""
    if "x" in map(folded, names.values()):  # then y is a coordinate
        names = {key: name for key, name in names.items() if folded(name) != "y"}

    def named(*roles: Role) -> list[str]:
        return [key for key, name in names.items() if role_of(name) in roles]

    def alone(*roles: Role) -> list[tuple[str, ...]]:
        return [(key,) for key in named(*roles)]

    def on(boards: list[str], role: Role) -> list[tuple[str, ...]]:
        return [(board, key) for board in boards for key in named(role)]

    # A blob's or a point's number is its own only within its board.
    boards = named(Role.BOARD_UID) or named(Role.BOARD)
    ranks = [
        on(named(Role.BOARD_UID), Role.BLOB),
        alone(Role.LABEL) + on(boards or named(Role.UID), Role.BLOB),
        alone(Role.CLASS, Role.BLOB) + (on(boards, Role.POINT) or alone(Role.POINT)),
        on(boards, Role.VAGUE) or alone(Role.VAGUE),
    ]
    best = next(filter(None, ranks), [()])
    if len(best) > 1:
        raise unclear_labels(path, what, [",".join(keys) for keys in best])
    plain = named(Role.LABEL, Role.CLASS, Role.BLOB, Role.POINT)
    return Choice(best[0], tuple(key for key in plain if key not in best[0]))


def unclear_labels(path: Path, what: str, candidates: Sequence[str]) -> AmbiguousSourceError:
    return AmbiguousSourceError(
        f"{path}: {some_of(candidates, 20)} could each label {what}. "
        "Choose with --labels-key K, or --labels-key K,K for a label of several fields"
    )
