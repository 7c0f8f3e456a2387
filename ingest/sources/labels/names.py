"""Which columns say what a row is, by their names. A column is also an array, a tar's member or a JSON field."""

import re
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from pathlib import Path

from patchmill.ingest.base.errors import AmbiguousSourceError
from patchmill.ingest.base.text import some_of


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


def name_in(key: str) -> str:
    """`json/blob_id` and `blob_id.txt` are both named `blob_id`."""
    return key.rpartition("/")[2].partition(".")[0]


def choose_labels(path: Path, what: str, names: dict[str, str]) -> tuple[str, ...]:
    """The keys of `names` that label `what`, the board first. Where two could, the user has to choose."""
    if "x" in map(folded, names.values()):  # then y is a coordinate
        names = {key: name for key, name in names.items() if folded(name) != "y"}

    def named(*roles: Role) -> list[str]:
        return [key for key, name in names.items() if role_of(name) in roles]

    candidates: list[tuple[str, ...]] = []
    for key in named(Role.LABEL, Role.CLASS, Role.BLOB, Role.POINT) or named(Role.VAGUE):
        role = role_of(names[key])
        boards = named(Role.BOARD_UID) or named(Role.BOARD)
        if role is Role.BLOB:
            boards = boards or named(Role.UID)
        if boards and role not in (Role.LABEL, Role.CLASS):  # such numbers may start again on each board
            candidates += [(board, key) for board in boards]
        else:
            candidates.append((key,))
    if len(candidates) > 1:
        raise unclear_labels(path, what, [",".join(keys) for keys in candidates])
    return candidates[0] if candidates else ()


def unclear_labels(path: Path, what: str, candidates: Sequence[str]) -> AmbiguousSourceError:
    return AmbiguousSourceError(
        f"{path}: {some_of(candidates, 20)} could each label {what}. "
        "Choose with --labels-key K, or --labels-key K,K for a label of several fields"
    )
