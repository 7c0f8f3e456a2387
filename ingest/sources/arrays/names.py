"""What the name of an array says about it, beyond the label rules: what pixels it holds, and of which split."""

import re
from enum import Enum
from functools import lru_cache

from patchmill.ingest.sources.labels.names import Role, folded, role_of
from patchmill.ingest.sources.splits import split_named


class Pixels(Enum):
    PATCHES = r"patch(es)?"
    MASKS = r"masks?|patchmasks"
    CONFUSER_MASKS = r"(confuser|distractor|garbage)s?masks?"


@lru_cache(1024)
def parsed(name: str) -> tuple[str, str | None]:
    """A name such as `labels`, `val`, `train_patches` or `y_test` without its split, and that split."""
    words = re.split(r"[_\- ]", name.lower())
    for end in (0, -1):
        if split := split_named(words[end]):
            del words[end]
            return "_".join(words), split
    return name, None


@lru_cache(1024)
def array_role(name: str) -> Pixels | Role | None:
    bare = parsed(name)[0]
    return next((role for role in Pixels if re.fullmatch(role.value, folded(bare))), None) or role_of(bare)


def split_of(names: tuple[str, ...]) -> str | None:
    """The split that the innermost telling name declares."""
    return next(filter(None, (parsed(name)[1] for name in reversed(names))), None)
