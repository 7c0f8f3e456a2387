"""The `.tracks` layout.

Under /sequences/NAME, `tracks` has `patches`, `masks` and `track_id`, and `untracked` has `patches` and `masks`.
"""

from collections import Counter
from dataclasses import replace

from patchmill.ingest.base.errors import AmbiguousSourceError
from patchmill.ingest.sources.arrays.container import Container, source_of
from patchmill.ingest.sources.arrays.keys import Keys, Pick
from patchmill.ingest.sources.arrays.tree import Group, Node, Unreadable
from patchmill.ingest.sources.labels.values import NO_CONFUSERS
from patchmill.ingest.sources.source import Label, Part, ReadOptions, Source


def has_tracks(root: Group) -> bool:
    return any(isinstance(node, Group) and {"tracks", "untracked"} & node.members.keys() for node in _sequences(root))


def tracks_source(container: Container, options: ReadOptions) -> Source:
    keys = Keys(container.path, container.root, replace(options, labels_key=options.labels_key or ("track_id",)))
    picks = _picks(container, keys) if options.patches_key is None else keys.picks()
    # A sequence that happens to be called `test` is not a split.
    source = source_of(container, [replace(pick, split=None) for pick in picks], options)
    ids = [set(part.labels.values) for part in source.parts if part.labels is not None and part.labels.values]
    if options.track_ids == "global":
        return _noted(source, "track ids: global, so an equal id in two sequences is one identity")
    if options.track_ids == "per-sequence":
        return _noted(_apart(source), "track ids: per sequence, so an identity is (sequence, track_id)")
    counts = Counter(track for sequence in ids for track in sequence)
    recurring = [track for track, count in counts.items() if count > 1]
    if not recurring:
        # Nothing shows whether another file goes on counting from this one or starts again.
        note = "track ids: none recurs across sequences; an equal id in another file is another identity"
        return _noted(replace(source, local_labels=True), note)
    if all(1 in sequence for sequence in ids):
        note = (
            "track ids: THEY RESTART AT 1 IN EVERY SEQUENCE, as in old files, so they are kept apart and an "
            "identity is (sequence, track_id)"
        )
        return _noted(_apart(source), note)
    raise AmbiguousSourceError(
        f"{container.path}: {len(recurring):,} track ids, such as {recurring[0]}, occur in more than one sequence. "
        "Say --track-ids global if an equal id is the same blob, or --track-ids per-sequence if it is not"
    )


def _sequences(root: Group) -> list[Node]:
    sequences = root.members.get("sequences")
    return list(sequences.members.values()) if isinstance(sequences, Group) else []


def _picks(container: Container, keys: Keys) -> list[Pick]:
    def patches(kind: str) -> list[Node]:
        found = (_inside(_inside(sequence, kind), "patches") for sequence in _sequences(container.root))
        return [node for node in found if node is not None]

    if keys.options.confusers_key not in (None, NO_CONFUSERS):
        confusers = keys.confusers(container.root)
    else:
        confusers = patches("untracked") if keys.options.confusers_key is None else []
    return [keys.pick(node) for node in patches("tracks")] + [keys.pick_of_confusers(node) for node in confusers]


def _inside(node: Node | None, name: str) -> Node | None:
    """A group's member. An unreadable group stands for what it may hide."""
    return node.members.get(name) if isinstance(node, Group) else node if isinstance(node, Unreadable) else None


def _noted(source: Source, note: str) -> Source:
    return replace(source, reading=[*source.reading, f"{note} (--track-ids global|per-sequence)"])


def _apart(source: Source) -> Source:
    return replace(source, parts=[_named_by_sequence(part) for part in source.parts], local_labels=True)


def _named_by_sequence(part: Part) -> Part:
    if part.labels is None:
        return part
    sequence = part.key.split("/")[1]
    values: list[Label] = [(sequence, *(x if isinstance(x, tuple) else (x,))) for x in part.labels.values]
    return replace(part, labels=replace(part.labels, values=values))
