"""The `.tracks` layout.

Under /sequences/NAME, `tracks` has `patches`, `masks` and `track_id`, and `untracked` has `patches` and `masks`.
A file with the attribute `is_anchor` has global track ids, and its sequences are named after their boards.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from patchmill.ingest.base.errors import AmbiguousSourceError
from patchmill.ingest.base.labels import Label
from patchmill.ingest.base.names import some_of
from patchmill.ingest.sources.arrays.container import Container, source_of
from patchmill.ingest.sources.arrays.keys import Keys, Pick
from patchmill.ingest.sources.arrays.tree import Group, Node, Unreadable
from patchmill.ingest.sources.hdf5.objects import OpenFile
from patchmill.ingest.sources.hdf5.sequences import TrackSequence, read_sequences
from patchmill.ingest.sources.labels.values import NO_CONFUSERS
from patchmill.ingest.sources.source import Part, ReadOptions, Source


def has_tracks(root: Group) -> bool:
    return any(isinstance(node, Group) and {"tracks", "untracked"} & node.members.keys() for node in _sequences(root))


def tracks_source(file: OpenFile, container: Container, options: ReadOptions) -> Source:
    keys = Keys(container.path, container.root, replace(options, labels_key=options.labels_key or ("track_id",)))
    picks = _picks(container, keys) if options.patches_key is None else keys.picks()
    # A sequence that happens to be called `test` is not a split.
    source = source_of(container, [replace(pick, split=None) for pick in picks], options)
    sequences = read_sequences(file, [node for node in _sequences(container.root) if isinstance(node, Group)])
    declares_ids = any(sequence.is_anchor is not None for sequence in sequences.values())
    source = _described(source, sequences, with_boards=declares_ids)
    if options.track_ids == "per-sequence":
        return _noted(_apart(source), "track ids: per sequence, so an identity is (sequence, track_id)")
    if options.track_ids == "global" or declares_ids:
        note = "track ids: global, so an equal id in two sequences or files is one identity"
        return _noted(source if options.labels_key else _global(source), note)
    return _judged(source)


def _judged(source: Source) -> Source:
    """An old file does not say how far its ids hold."""
    ids = [set(part.labels.values) for part in source.parts if part.labels is not None and part.labels.values]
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
        f"{source.path}: {len(recurring):,} track ids, such as {recurring[0]}, occur in more than one sequence. "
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
    if isinstance(node, Group):
        return node.members.get(name)
    return node if isinstance(node, Unreadable) else None


def _described(source: Source, sequences: dict[str, TrackSequence], with_boards: bool) -> Source:
    def described(part: Part) -> Part:
        top, name, *_ = *part.key.split("/"), ""
        sequence = sequences.get(name) if top == "sequences" else None
        return part if sequence is None else sequence.described(part, with_board=with_boards)

    parts = [described(part) for part in source.parts]
    log_polar = all(part.patch_type in (None, "log-polar") for part in parts)
    return replace(source, parts=parts, log_polar=log_polar, reading=[*source.reading, *_account(parts)])


def _account(parts: list[Part]) -> Iterator[str]:
    if boards := {str(part.boards.values[0]) for part in parts if part.boards}:
        yield f"boards: {some_of(sorted(boards), 60)}, by the sequences' names (--val-boards)"
    if any(part.is_reference for part in parts):
        yield "references: the sequences marked is_anchor"
    if any(part.angles is not None for part in parts):
        yield "viewing angles: view_angles, joined to each patch by its frame_id"
    for patch_type, scale in dict.fromkeys((part.patch_type, part.scale) for part in parts):
        if patch_type or scale:
            extent = f" out to {scale:g} sigmas" if scale else ""
            yield f"geometry: {patch_type or 'patches'}{extent}, as declared"


def _global(source: Source) -> Source:
    """Each id goes under its board, where the file names one."""
    shared: dict[Label, Label] = {}  # every photo of a board has the same labels

    def labelled(part: Part) -> Part:
        if part.labels is None or part.boards is None:
            return replace(part, global_ids=True)
        labels = (_under(str(part.boards.values[0]), track) for track in part.labels.values)
        values = [shared.setdefault(label, label) for label in labels]
        return replace(part, labels=replace(part.labels, values=values), global_ids=True)

    return replace(source, parts=[labelled(part) for part in source.parts])


def _under(name: str, label: Label) -> Label:
    return (name, *label) if isinstance(label, tuple) else (name, label)


def _noted(source: Source, note: str) -> Source:
    return replace(source, reading=[*source.reading, f"{note} (--track-ids global|per-sequence)"])


def _apart(source: Source) -> Source:
    return replace(source, parts=[_named_by_sequence(part) for part in source.parts], local_labels=True)


def _named_by_sequence(part: Part) -> Part:
    if part.labels is None:
        return part
    sequence = part.key.split("/")[1]
    values = [_under(sequence, label) for label in part.labels.values]
    return replace(part, labels=replace(part.labels, values=values))
