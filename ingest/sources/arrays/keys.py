"""Choosing the patches, labels, masks and confusers among a container's arrays: by the user's keys, or by name."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from patchmill.ingest.base.errors import NoPatchesError, PatchmillError
from patchmill.ingest.sources.arrays.axes import MAX_CHANNELS
from patchmill.ingest.sources.arrays.columns import label_counts
from patchmill.ingest.sources.arrays.names import Role, parsed, role_of, split_of
from patchmill.ingest.sources.arrays.tree import (
    Array,
    Group,
    Node,
    Unreadable,
    is_pixel_type,
    leaves,
    listed,
    walk,
)
from patchmill.ingest.sources.source import ReadOptions

NO_CONFUSERS = "none"
"""As --confusers-key: take no array, flag or negative label for confusers."""

_MASKS = (Role.MASKS, Role.CONFUSER_MASKS)


@dataclass(frozen=True)
class Pick:
    """An array of patches, and what goes with it."""

    pixels: Array
    confusers: bool = False
    labels: tuple[Array, ...] = ()
    identity: str | None = None
    """Set where the array holds one identity's views and is named after it."""
    flags: Array | None = None
    mask: Array | None = None
    split: str | None = None


def is_stack(node: Node) -> bool:
    """Whether an array is shaped like patches, unlike homographies or corner points."""
    if not isinstance(node, Array) or not is_pixel_type(node.dtype) or not 3 <= len(node.shape) <= 5:
        return False
    shape = node.shape
    sides = [shape[-2:], *([shape[-3:-1]] if len(shape) > 3 else []), *([shape[:2]] if shape[0] == shape[1] else [])]
    return any(min(pair) > MAX_CHANNELS for pair in sides)


class Keys:
    """The choices for one file."""

    def __init__(self, path: Path, root: Group, options: ReadOptions) -> None:
        self.path, self.root, self.options = path, root, options
        self.by_names = {node.names: node for node in walk(root)}
        self.by_key = {node.key: node for node in self.by_names.values()}

    def picks(self) -> list[Pick]:
        """Labelled patches first, then confusers."""
        key = self.options.patches_key
        scope = self.root if key is None else self._keyed(key, "--patches-key", self.root)
        confusers = self.confusers(scope)
        stacks = self._patches(scope, confusers)
        if not stacks and not confusers:
            raise self._no_patches(scope)
        picks = self._labelled(stacks)
        return picks + [self.pick_of_confusers(node) for node in confusers]

    def pick(self, node: Node, alone: bool = True) -> Pick:
        pixels = self._stack(node)
        labels = self._keyed_labels(pixels) if self.options.labels_key else self._found_labels(pixels, alone)
        mask = self._only(self._beside(pixels, Role.MASKS), "masks")
        flags = self._flags(pixels)
        return Pick(pixels, labels=labels, flags=flags, mask=mask, split=split_of(pixels.names))

    def pick_of_confusers(self, node: Node) -> Pick:
        pixels = self._stack(node)
        in_own_group = role_of(pixels.name) is Role.PATCHES
        masks = self._beside(pixels, Role.MASKS if in_own_group else Role.CONFUSER_MASKS)
        return Pick(pixels, confusers=True, mask=self._only(masks, "masks"), split=split_of(pixels.names))

    def _patches(self, scope: Node, confusers: list[Node]) -> list[Node]:
        if not isinstance(scope, Group):
            return [scope]
        taken = {node.names for node in confusers}
        outside = [node for node in leaves(scope) if node.names not in taken and not _among_confusers(node, scope)]
        named = [node for node in outside if role_of(node.name) is Role.PATCHES and _may_be_patches(node)]
        # A group that cannot be read may hide a split, or the patches themselves.
        hidden = [node for node in outside if isinstance(node, Unreadable) and parsed(node.name)[0] is None]
        found = named or [node for node in outside if is_stack(node) and role_of(node.name) not in _MASKS]
        return found + [node for node in hidden if parsed(node.name)[1]]

    def confusers(self, scope: Node) -> list[Node]:
        key = self.options.confusers_key
        if key == NO_CONFUSERS and key not in self.by_key:
            return []
        if key is not None:
            found = [node for name, node in self.by_key.items() if f"/{name}".endswith(f"/{key.strip('/')}")]
            found = [self.by_key[key]] if key in self.by_key else found or [self._keyed(key, "--confusers-key", scope)]
            return [leaf for node in found for leaf in _confusers_in(node)]
        named = [node for node in walk(self.root) if role_of(node.name) is Role.CONFUSERS and node is not scope]
        named = [node for node in named if _belongs_with(node, scope)]
        return list({leaf.names: leaf for node in named for leaf in _confusers_in(node)}.values())

    def _labelled(self, stacks: list[Node]) -> list[Pick]:
        splits = {split_of(self._array(node).names) for node in stacks}
        homes = {node.names[:-1] for node in stacks}
        chosen = self.options.patches_key is not None
        if len(stacks) < 2 or len(splits - {None}) == len(stacks) or (chosen and len(homes) == len(stacks)):
            return [self.pick(node, alone=len(stacks) == 1) for node in stacks]
        home = self._parent(stacks[0])
        if len(homes) == 1 and (chosen or home.kind == "Dict") and not self.pick(stacks[0], alone=False).labels:
            return [Pick(self._stack(node), identity=node.name, split=split_of(home.names)) for node in stacks]
        raise PatchmillError(
            f"{self.path}: several arrays could be the patches: {listed(stacks)}. Choose one with --patches-key KEY, "
            "and name confusers with --confusers-key KEY. To take them all, give the key of the group that holds "
            "them (/ for the whole file)"
        )

    def _keyed_labels(self, pixels: Array) -> tuple[Array, ...]:
        nodes = [self._keyed(key, "--labels-key", self._parent(pixels)) for key in self.options.labels_key]
        for node in nodes:
            if split_of(node.names) not in (None, split_of(pixels.names) or split_of(node.names)):
                raise PatchmillError(
                    f"{self.path}: {node.key} cannot label {pixels.key}, which is another split; choose the patches "
                    "with --patches-key, or give --labels-key relative to each split's group"
                )
        return self._columns(nodes)

    def _found_labels(self, pixels: Array, alone: bool) -> tuple[Array, ...]:
        for group in self._homes(pixels, alone):
            if choices := _named_labels(group, pixels):
                break
        else:
            choices = [[node] for node in _siblings(self._parent(pixels), pixels) if _may_label(node, pixels)]
        if len(choices) > 1:
            raise PatchmillError(
                f"{self.path}: several arrays could label {pixels.key}: {listed([n for c in choices for n in c])}. "
                "Choose with --labels-key KEY, or --labels-key KEY,KEY where an identity is a pair"
            )
        return self._columns(choices[0]) if choices else ()

    def _flags(self, pixels: Array) -> Array | None:
        key = self.options.confusers_key
        if key == NO_CONFUSERS and key not in self.by_key:
            return None
        if key is not None:
            found = [self._near(key, self._parent(pixels))]
        else:
            found = [*self._beside(pixels, Role.CONFUSER_FLAGS), *self._beside(pixels, Role.CONFUSERS)]
        return next((self._array(node) for node in found if node is not None and _may_be_flags(node)), None)

    def _homes(self, pixels: Array, alone: bool) -> Iterator[Group]:
        """The groups in which an array's labels may lie, from its own outwards until one has other patches."""
        group = self._parent(pixels)
        yield group
        while alone and group.names:
            group = self._parent(group)
            if any(is_stack(node) and role_of(node.name) is not Role.CONFUSERS for node in group.members.values()):
                return
            yield group

    def _beside(self, pixels: Array, role: Role) -> list[Node]:
        return [node for node in _siblings(self._parent(pixels), pixels) if role_of(node.name) is role]

    def _only(self, nodes: list[Node], what: str) -> Array | None:
        nodes = [node for node in nodes if not isinstance(node, Array) or len(node.shape) > 2]
        if len(nodes) > 1:
            raise PatchmillError(f"{self.path}: several arrays could be the {what}: {listed(nodes)}; keep one")
        return self._stack(nodes[0]) if nodes else None

    def _near(self, key: str, start: Node) -> Node | None:
        """What a key names, in the given group or in the nearest one around it."""
        prefixes = ("/".join(start.names[:depth]) for depth in range(len(start.names), -1, -1))
        keys = [key.strip("/")] if key.startswith("/") else (f"{prefix}/{key}".strip("/") for prefix in prefixes)
        return next((self.by_key[key] for key in (*keys, key) if key in self.by_key), None)

    def _keyed(self, key: str, flag: str, start: Node) -> Node:
        if node := self._near(key, start):
            return node
        for node in self.by_names.values():
            if isinstance(node, Unreadable) and key.strip("/").startswith(f"{node.key}/"):
                self._array(node)
        held = leaves(self.root)
        error = PatchmillError if any(is_stack(n) or isinstance(n, Unreadable) for n in held) else NoPatchesError
        raise error(f"{self.path} has no key {key!r} for {flag}. It holds {listed(held, 30)}")

    def _parent(self, node: Node) -> Group:
        parent = self.by_names[node.names[:-1]]
        assert isinstance(parent, Group)
        return parent

    def _columns(self, nodes: list[Node]) -> tuple[Array, ...]:
        return tuple(self._array(leaf) for node in nodes for leaf in leaves(node) or [node])

    def _array(self, node: Node) -> Array:
        if isinstance(node, Array):
            return node
        reason = node.reason if isinstance(node, Unreadable) else "it is not an array"
        raise PatchmillError(f"{self.path}, {node.key} cannot be read: {reason}. Save it again, or choose other keys")

    def _stack(self, node: Node) -> Array:
        array = self._array(node)
        if array.size and not (is_pixel_type(array.dtype) and len(array.shape) >= 3):
            raise PatchmillError(
                f"{self.path}: {listed([array])} is not a stack of patches, which is numbers with the axes "
                "(n, height, width); save it so, or choose another array with --patches-key or --confusers-key"
            )
        return array

    def _no_patches(self, scope: Node) -> PatchmillError:
        for node in leaves(scope):
            self._array(node)
        error = NoPatchesError if self.options.patches_key is None else PatchmillError
        return error(
            f"{self.path} holds no patches (numbers with the axes n, height, width), only {listed(leaves(scope))}; "
            "check that it is the right file, or name the array with --patches-key"
        )


def _siblings(group: Group, pixels: Array) -> list[Node]:
    """The group's other members, less those that are named after another split."""
    split = parsed(pixels.name)[1]
    return [node for node in group.members.values() if node is not pixels and parsed(node.name)[1] == split]


def _named_labels(group: Group, pixels: Array) -> list[list[Node]]:
    """The choices of columns that are most plainly named as labels."""
    if group.kind == "Dict" and list(group.members) == ["keys", "values"]:
        return [[group.members["keys"]]]
    columns = [node for node in _siblings(group, pixels) if not any(map(is_stack, walk(node)))]
    boards, blobs, labels, maybe = (
        [node for node in columns if role_of(node.name) is role]
        for role in (Role.BOARDS, Role.BLOBS, Role.LABELS, Role.MAYBE_LABELS)
    )
    maybe = [node for node in maybe if not isinstance(node, Array) or node.shape]
    if any(node.name.lower() == "x" for node in columns):  # then y is a coordinate
        maybe = [node for node in maybe if node.name.lower() != "y"]
    boards = [node for node in boards if node.name.startswith("board_uid")] or boards
    pairs = [[board, blob] for board in boards for blob in blobs]
    if pairs and boards[0].name.startswith("board_uid"):
        return pairs
    return pairs + [[node] for node in labels] or [[node] for node in blobs + maybe]


def _may_label(node: Node, pixels: Array) -> bool:
    """Whether an array with an untelling name has one whole number or text for each patch."""
    if isinstance(node, Group):
        return node.kind != "group" and all(_may_label(leaf, pixels) for leaf in leaves(node)) and bool(node.members)
    if not isinstance(node, Array) or len(node.shape) != 1 or node.dtype.kind not in "uiOSU" or role_of(node.name):
        return False
    return pixels.runs is None and bool(label_counts([node]) & set(pixels.shape))


def _may_be_patches(node: Node) -> bool:
    return not isinstance(node, Array) or len(node.shape) > 1 or not node.size


def _may_be_flags(node: Node) -> bool:
    return isinstance(node, Unreadable) or (isinstance(node, Array) and len(node.shape) == 1 and node.size > 0)


def _confusers_in(node: Node) -> list[Node]:
    if not isinstance(node, Group):
        return [node] if _may_be_patches(node) else []
    inside = [leaf for leaf in leaves(node) if role_of(leaf.name) not in _MASKS]
    named = [leaf for leaf in inside if role_of(leaf.name) is Role.PATCHES]
    return named or [leaf for leaf in inside if is_stack(leaf) or isinstance(leaf, Unreadable)]


def _among_confusers(node: Node, scope: Node) -> bool:
    return any(role_of(name) is Role.CONFUSERS for name in node.names[len(scope.names) :])


def _belongs_with(confusers: Node, scope: Node) -> bool:
    """Whether confusers lie inside the user's choice of patches, or beside it, and are of its split."""
    home, names = confusers.names[:-1], scope.names
    if names[: len(confusers.names)] == confusers.names:
        return False
    inside = home[: len(names)] == names
    return inside or (names[: len(home)] == home and split_of(confusers.names) in (None, split_of(names)))
