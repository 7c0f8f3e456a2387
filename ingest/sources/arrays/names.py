"""What the name of an array says about it."""

import re
from enum import Enum, auto
from functools import lru_cache

from patchmill.ingest.sources.splits import split_named


class Role(Enum):
    PATCHES = auto()
    CONFUSERS = auto()
    CONFUSER_FLAGS = auto()
    MASKS = auto()
    CONFUSER_MASKS = auto()
    LABELS = auto()
    MAYBE_LABELS = auto()
    BOARDS = auto()
    BLOBS = auto()


_NAMES = {
    Role.PATCHES: "patches patch",
    Role.CONFUSERS: "confusers confuser confuser_patches garbage garbage_patches distractors negatives untracked",
    Role.CONFUSER_FLAGS: "is_confuser isconfuser is_confuser_bits confuser_flag confuser_flags is_garbage",
    Role.MASKS: "masks mask patch_masks",
    Role.CONFUSER_MASKS: "confuser_masks confuser_mask confusers_masks confusers_mask garbage_masks",
    Role.LABELS: "labels label identities identity",
    Role.MAYBE_LABELS: "ids id y targets target classes class track_ids track_id point_ids point_id",
    Role.BOARDS: "board_uid board_uids uid board boards board_id board_ids",
    Role.BLOBS: "blob_id blob_ids blob blobs",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}


@lru_cache(1024)
def parsed(name: str) -> tuple[Role | None, str | None]:
    """The role and the split in a name such as `labels`, `val`, `train_patches` or `y_test`."""
    words = re.split(r"[_\- ]", name.lower())
    for end in (0, -1):
        if split := split_named(words[end]):
            del words[end]
            return _ROLES.get("_".join(words)), split
    return _ROLES.get("_".join(words)), None


def role_of(name: str) -> Role | None:
    return parsed(name)[0]


def split_of(names: tuple[str, ...]) -> str | None:
    """The split that the innermost telling name declares."""
    return next(filter(None, (parsed(name)[1] for name in reversed(names))), None)
