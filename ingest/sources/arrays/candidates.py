"""What a node of the tree could be, by its name and shape alone."""

import math
import re
from dataclasses import replace
from enum import Enum
from functools import lru_cache
from typing import TypeGuard

from patchmill.ingest.sources.arrays.axes import MAX_CHANNELS
from patchmill.ingest.sources.arrays.tree import Array, Group, Node, Unreadable, is_pixel_type, leaves, walk
from patchmill.ingest.sources.labels.names import Role, folded, role_of
from patchmill.ingest.sources.splits import split_named


class Pixels(Enum):
    PATCHES = r"patch(es)?"
    MASKS = r"masks?|patchmasks"
    CONFUSER_MASKS = r"(confuser|distractor|garbage)s?masks?"


MASKS = (Pixels.MASKS, Pixels.CONFUSER_MASKS)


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


def split_of(node: Node) -> str | None:
    """The split that the innermost telling name declares."""
    return next(filter(None, (parsed(name)[1] for name in reversed(node.names))), None)


def is_stack(node: Node) -> TypeGuard[Array]:
    """Whether an array is shaped like patches, unlike homographies or corner points."""
    if not isinstance(node, Array) or not is_pixel_type(node.dtype) or not 3 <= len(node.shape) <= 5:
        return False
    shape = node.shape
    sides = [shape[-2:]]
    if len(shape) > 3:  # with the channels last
        sides.append(shape[-3:-1])
    if shape[0] == shape[1]:  # with the patches last
        sides.append(shape[:2])
    return any(min(pair) > MAX_CHANNELS for pair in sides)


def is_vector(node: Node, kinds: str = "") -> TypeGuard[Array]:
    """Whether it has one axis and some entries, of one of NumPy's kinds if any are given."""
    return (
        isinstance(node, Array) and len(node.shape) == 1 and node.size > 0 and (not kinds or node.dtype.kind in kinds)
    )


def sealed(group: Group, keys: list[str]) -> Group:
    """The tree in which a wrapper that might be chosen cannot be read, unless one of the user's keys lies inside."""

    def seal(node: Node) -> Node:
        if not isinstance(node, Group):
            return node
        inner = [key for key in keys if not is_key_of(node, key)]
        wanted = array_role(node.name) or inner != keys or any(map(is_stack, walk(node)))
        if node.refusal and wanted and not any(is_key_of(member, key) for key in inner for member in walk(node)):
            return Unreadable(names=node.names, reason=node.refusal)
        return sealed(node, keys)

    return replace(group, members={name: seal(node) for name, node in group.members.items()})


def is_key_of(node: Node, key: str) -> bool:
    return f"/{node.key}".endswith(f"/{key.strip('/')}")


def siblings(group: Group, pixels: Array) -> list[Node]:
    """The group's other members, less those that are named after another split."""
    split = parsed(pixels.name)[1]
    return [node for node in group.members.values() if node is not pixels and parsed(node.name)[1] == split]


def may_be_column(node: Node) -> bool:
    """One value for the whole file is a label only if it is plainly named as one."""
    lone = isinstance(node, Array) and not node.shape and array_role(node.name) in (Role.CLASS, Role.POINT, Role.VAGUE)
    return not lone and not any(map(is_stack, walk(node)))


def may_be_patches(node: Node) -> bool:
    return not isinstance(node, Array) or len(node.shape) > 1 or not node.size


def may_be_splits(node: Node, pixels: Array) -> bool:
    """An array of this name may hold the splits' sizes or rows instead."""
    if not isinstance(node, Array):
        return isinstance(node, Unreadable)
    if not node.shape:
        return node.dtype.kind in "OSU"
    counts = {*pixels.shape, math.prod(pixels.shape[:2])}
    if pixels.runs is not None:
        counts.add(len(pixels.runs))
    return node.dtype.kind != "f" and node.size == max(node.shape) and node.size in counts


def confusers_in(node: Node) -> list[Node]:
    if not isinstance(node, Group):
        return [node] if may_be_patches(node) else []
    inside = [leaf for leaf in leaves(node) if array_role(leaf.name) not in MASKS]
    named = [leaf for leaf in inside if array_role(leaf.name) is Pixels.PATCHES]
    return named or [leaf for leaf in inside if is_stack(leaf) or isinstance(leaf, Unreadable)]


def belongs_with(confusers: Node, scope: Node) -> bool:
    """Whether confusers lie inside the user's choice of patches, or beside it, and are of its split."""
    home, names = confusers.names[:-1], scope.names
    if names[: len(confusers.names)] == confusers.names:
        return False
    inside = home[: len(names)] == names
    return inside or (names[: len(home)] == home and split_of(confusers) in (None, split_of(scope)))
