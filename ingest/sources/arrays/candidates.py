"""What a node of the tree could be, by its name and shape alone."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

import numpy as np

from patchmill.ingest.sources.arrays.axes import MAX_CHANNELS
from patchmill.ingest.sources.arrays.columns import label_counts
from patchmill.ingest.sources.arrays.names import Pixels, array_role, parsed, split_of
from patchmill.ingest.sources.arrays.tree import (
    Array,
    Group,
    Held,
    Node,
    Unreadable,
    is_pixel_type,
    leaves,
    type_name,
    walk,
)
from patchmill.ingest.sources.labels.names import Role
from patchmill.ingest.sources.labels.partitions import partition_of

MASKS = (Pixels.MASKS, Pixels.CONFUSER_MASKS)
_NEVER_LONE = (Role.CLASS, Role.POINT, Role.VAGUE)


def is_stack(node: Node) -> bool:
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


def partition_arrays(path: Path) -> dict[str, Node]:
    """The columns in the folders' names, each one value for the whole file."""
    values = {name: np.array(["" if value is None else value]) for name, value in partition_of(path).items()}
    return {
        name: Array(names=(name,), file=path, shape=(), dtype=value.dtype, storage=Held(value))
        for name, value in values.items()
    }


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
    lone = isinstance(node, Array) and not node.shape
    return not any(map(is_stack, walk(node))) and not (lone and array_role(node.name) in _NEVER_LONE)


def may_label(node: Node, pixels: Array) -> bool:
    """Whether an array with an untelling name has one whole number or text for each patch."""
    if not isinstance(node, Array) or len(node.shape) != 1 or node.dtype.kind not in "uiOSU" or array_role(node.name):
        return False
    return pixels.runs is None and bool(label_counts([node]) & set(pixels.shape))


def is_encoded(array: Array) -> bool:
    return len(array.shape) == 1 and type_name(array.dtype) in ("bytes", "text", "uint8")


def is_plain_vector(node: Node) -> TypeGuard[Array]:
    return isinstance(node, Array) and len(node.shape) == 1 and node.size > 0 and node.dtype.kind in "buiOSU"


def may_be_patches(node: Node) -> bool:
    return not isinstance(node, Array) or len(node.shape) > 1 or not node.size


def may_be_flags(node: Node) -> bool:
    return isinstance(node, Unreadable) or (isinstance(node, Array) and len(node.shape) == 1 and node.size > 0)


def may_be_splits(node: Node, pixels: Array) -> bool:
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


def among_confusers(node: Node, scope: Node) -> bool:
    return any(array_role(name) is Role.CONFUSER for name in node.names[len(scope.names) :])


def belongs_with(confusers: Node, scope: Node) -> bool:
    """Whether confusers lie inside the user's choice of patches, or beside it, and are of its split."""
    home, names = confusers.names[:-1], scope.names
    if names[: len(confusers.names)] == confusers.names:
        return False
    inside = home[: len(names)] == names
    return inside or (names[: len(home)] == home and split_of(confusers.names) in (None, split_of(names)))
