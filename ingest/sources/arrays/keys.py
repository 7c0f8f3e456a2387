"""Choosing the patches, labels, masks and confusers among a container's arrays: by the user's keys, or by name."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from patchmill.ingest.base.errors import AmbiguousSourceError, DamagedSourceError, NoPatchesError, PatchmillError
from patchmill.ingest.sources.arrays import candidates
from patchmill.ingest.sources.arrays.candidates import Pixels, array_role, is_stack, is_vector, parsed, split_of
from patchmill.ingest.sources.arrays.tree import (
    Array,
    Group,
    Held,
    Node,
    Unreadable,
    is_pixel_type,
    leaves,
    listed,
    walk,
)
from patchmill.ingest.sources.labels.names import Role, choose_labels, folded, unclear_labels
from patchmill.ingest.sources.labels.partitions import partition_of
from patchmill.ingest.sources.labels.values import NO_CONFUSERS
from patchmill.ingest.sources.source import ReadOptions

_IMAGES = re.compile(r"(encoded)?(patch(es)?|images?|imgs?|crops?|pngs?|jpe?gs?)(bytes|data)?")
_STACK = (
    "Save the patches as numbers with the axes (n, height, width), or name them with --patches-key. "
    "Encoded images are read only from tables, so decode them first"
)


@dataclass(frozen=True)
class Pick:
    """An array of patches, and what goes with it."""

    pixels: Array
    confusers: bool = False
    labels: tuple[Array, ...] = ()
    identity: str | None = None
    """Set where the array holds one identity's views and is named after it."""
    flags: tuple[Array, ...] = ()
    splits: Array | None = None
    """A split for each patch, which outranks the one that names give to the whole array."""
    mask: Array | None = None
    split: str | None = None
    others: tuple[Array, ...] = ()
    """Every vector of integers, flags or text beside the patches."""


class Keys:
    """The choices for one file."""

    def __init__(self, path: Path, root: Group, options: ReadOptions) -> None:
        self.path, self.options = path, options
        keys = (options.patches_key, options.confusers_key, *options.labels_key)
        for name, value in partition_of(path).items():  # a column in a folder's name has one value for the whole file
            cell = np.array(["" if value is None else value])
            column = Array(names=(name,), file=path, shape=(), dtype=cell.dtype, storage=Held(cell))
            root = replace(root, members={name: column} | root.members)
        self.root = candidates.sealed(root, list(filter(None, keys)))
        self.by_names = {node.names: node for node in walk(self.root)}
        self.by_key = {node.key: node for node in self.by_names.values()}

    def picks(self) -> list[Pick]:
        """Labelled patches first, then confusers."""
        key = self.options.patches_key
        scope = self.root if key is None else self._keyed(key, "--patches-key", self.root)
        confusers = self.confusers(scope)
        stacks = self._patches(scope, confusers)
        if not stacks and not confusers:
            raise self._no_patches(scope)
        return self._labelled(stacks) + [self.pick_of_confusers(node) for node in confusers]

    def pick(self, node: Node, alone: bool = True) -> Pick:
        pixels = self._stack(node)
        labels = self._keyed_labels(pixels) if self.options.labels_key else self._found_labels(pixels, alone)
        splits = [node for node in self._beside(pixels, Role.SPLIT) if candidates.may_be_splits(node, pixels)]
        return Pick(
            pixels,
            labels=tuple(self._array(leaf) for node in labels for leaf in leaves(node) or [node]),
            mask=self._mask(pixels, Pixels.MASKS),
            flags=self._flags(pixels),
            splits=self._array(self._only(splits, "split")) if splits else None,
            split=split_of(pixels),
            others=tuple(node for node in self._parent(pixels).members.values() if is_vector(node, "buiOSU")),
        )

    def pick_of_confusers(self, node: Node) -> Pick:
        pixels = self._stack(node)
        in_own_group = array_role(pixels.name) is Pixels.PATCHES
        role = Pixels.MASKS if in_own_group else Pixels.CONFUSER_MASKS
        return Pick(pixels, confusers=True, mask=self._mask(pixels, role), split=split_of(pixels))

    def _patches(self, scope: Node, confusers: list[Node]) -> list[Node]:
        if not isinstance(scope, Group):
            return [scope]
        taken = {node.names for node in confusers}
        outside = [node for node in leaves(scope) if node.names not in taken]
        outside = [node for node in outside if Role.CONFUSER not in map(array_role, node.names[len(scope.names) :])]
        named = [
            node for node in outside if array_role(node.name) is Pixels.PATCHES and candidates.may_be_patches(node)
        ]
        # A group that cannot be read may hide a split, or the patches themselves.
        hidden = [node for node in outside if isinstance(node, Unreadable) and array_role(node.name) is None]
        found = named or [node for node in outside if is_stack(node) and array_role(node.name) not in candidates.MASKS]
        return found + [node for node in hidden if parsed(node.name)[1]]

    def confusers(self, scope: Node) -> list[Node]:
        key, nodes = self.options.confusers_key, self.by_names.values()
        if key == NO_CONFUSERS:
            return []
        if key is None:
            found = [n for n in nodes if array_role(n.name) is Role.CONFUSER and candidates.belongs_with(n, scope)]
        elif key in self.by_key:
            found = [self.by_key[key]]
        else:  # the key may be relative to each of several groups
            found = [n for n in nodes if candidates.is_key_of(n, key)] or [self._keyed(key, "--confusers-key", scope)]
        return list({leaf.names: leaf for node in found for leaf in candidates.confusers_in(node)}.values())

    def _labelled(self, stacks: list[Node]) -> list[Pick]:
        splits = {split_of(self._array(node)) for node in stacks}
        homes = {node.names[:-1] for node in stacks}
        chosen = self.options.patches_key is not None
        if len(stacks) < 2 or len(splits - {None}) == len(stacks) or (chosen and len(homes) == len(stacks)):
            return [self.pick(node, alone=len(stacks) == 1) for node in stacks]
        home = self._parent(stacks[0])
        if len(homes) == 1 and (chosen or home.kind == "Dict") and not self.pick(stacks[0], alone=False).labels:
            return [Pick(self._stack(node), identity=node.name, split=split_of(home)) for node in stacks]
        raise AmbiguousSourceError(
            f"{self.path}: several arrays could be the patches: {listed(stacks)}. Choose one with --patches-key KEY, "
            "and name confusers with --confusers-key KEY. To take them all, give the key of the group that holds "
            "them (/ for the whole file)"
        )

    def _keyed_labels(self, pixels: Array) -> list[Node]:
        nodes = [self._keyed(key, "--labels-key", self._parent(pixels)) for key in self.options.labels_key]
        for node in nodes:
            if len({split_of(node), split_of(pixels)} - {None}) > 1:
                raise PatchmillError(
                    f"{self.path}: {node.key} cannot label {pixels.key}, which is another split; choose the patches "
                    "with --patches-key, or give --labels-key relative to each split's group"
                )
        return nodes

    def _found_labels(self, pixels: Array, alone: bool) -> list[Node]:
        for group in self._homes(pixels, alone):
            if group.kind == "Dict" and list(group.members) == ["keys", "values"]:
                return [group.members["keys"]]
            columns = filter(candidates.may_be_column, candidates.siblings(group, pixels))
            if keys := choose_labels(self.path, pixels.key, {node.key: parsed(node.name)[0] for node in columns}):
                return [self.by_key[key] for key in keys]
        lengths = pixels.shape if pixels.runs is None else ()
        unnamed = [node for node in self._beside(pixels, None) if is_vector(node, "uiOSU") and node.size in lengths]
        if len(unnamed) > 1:
            raise unclear_labels(self.path, pixels.key, [listed([node]) for node in unnamed])
        return list(unnamed)

    def _flags(self, pixels: Array) -> tuple[Array, ...]:
        key = self.options.confusers_key
        if key == NO_CONFUSERS:
            return ()
        found = self._beside(pixels, Role.CONFUSER) if key is None else [self._near(key, self._parent(pixels))]
        return tuple(self._array(node) for node in found if node and (isinstance(node, Unreadable) or is_vector(node)))

    def _homes(self, pixels: Array, alone: bool) -> Iterator[Group]:
        """The groups in which an array's labels may lie, from its own outwards until one has other patches."""
        group = self._parent(pixels)
        yield group
        while alone and group.names:
            group = self._parent(group)
            if any(is_stack(node) and array_role(node.name) is not Role.CONFUSER for node in group.members.values()):
                return
            yield group

    def _beside(self, pixels: Array, role: Pixels | Role | None) -> list[Node]:
        return [node for node in candidates.siblings(self._parent(pixels), pixels) if array_role(node.name) is role]

    def _mask(self, pixels: Array, role: Pixels) -> Array | None:
        nodes = [node for node in self._beside(pixels, role) if not isinstance(node, Array) or len(node.shape) > 2]
        return self._stack(self._only(nodes, "masks")) if nodes else None

    def _only(self, nodes: list[Node], what: str) -> Node:
        if len(nodes) > 1:
            raise PatchmillError(f"{self.path}: {listed(nodes)} could each hold the {what}; rename all but one")
        return nodes[0]

    def _near(self, key: str, start: Node) -> Node | None:
        """What a key names, in the given group or in the nearest one around it."""
        depths = [0] if key.startswith("/") else range(len(start.names), -1, -1)
        for depth in depths:
            if node := self.by_key.get("/".join((*start.names[:depth], key)).strip("/")):
                return node
        return self.by_key.get(key)  # the path of a .npy file

    def _keyed(self, key: str, flag: str, start: Node) -> Node:
        if node := self._near(key, start):
            return node
        held = leaves(self.root)
        error = PatchmillError if any(is_stack(n) or isinstance(n, Unreadable) for n in held) else NoPatchesError
        raise error(f"{self.path} has no key {key!r} for {flag}. It holds {listed(held, 30)}")

    def _parent(self, node: Node) -> Group:
        parent = self.by_names[node.names[:-1]]
        assert isinstance(parent, Group)
        return parent

    def _array(self, node: Node) -> Array:
        if isinstance(node, Array):
            return node
        reason = node.reason if isinstance(node, Unreadable) else "it is not an array"
        remedy = "" if "; " in reason else ". Save it again, or choose other keys"
        raise DamagedSourceError(f"{self.path}, {node.key} cannot be read: {reason}{remedy}")

    def _stack(self, node: Node) -> Array:
        array = self._array(node)
        if array.size and not (is_pixel_type(array.dtype) and len(array.shape) >= 3):
            raise PatchmillError(f"{self.path}: {listed([array])} is not a stack of patches. {_STACK}")
        return array

    def _no_patches(self, scope: Node) -> PatchmillError:
        """A folder passes over a file without patches, but not one that is damaged or holds encoded images."""
        arrays = [self._array(node) for node in leaves(scope)]
        encoded = [
            array for array in arrays if is_vector(array) and (array.dtype.kind in "VOSU" or array.dtype == "u1")
        ]
        images = any(_IMAGES.fullmatch(folded(parsed(name)[0])) for array in encoded for name in array.names)
        error = PatchmillError if images or self.options.patches_key is not None else NoPatchesError
        return error(f"{self.path} holds no patches, only {listed(arrays)}. {_STACK}")
