"""A folder of images for each identity."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchmill.ingest.base.errors import AmbiguousSourceError, PatchmillError
from patchmill.ingest.base.labels import Label
from patchmill.ingest.base.text import composed, natural_order, printable, some_of
from patchmill.ingest.sources.folders import Folder, walk
from patchmill.ingest.sources.images.cells import Layout, Preview, merged, spread
from patchmill.ingest.sources.images.decoding import CUT_PHOTOS
from patchmill.ingest.sources.labels.values import CONFUSER_NAMES
from patchmill.ingest.sources.source import Labels, Part, ReadOptions, Source
from patchmill.ingest.sources.splits import hints_held_back, split_named

Steps = tuple[str, ...]

_LARGEST_USUAL_PATCH = 256


@dataclass(frozen=True)
class _Placed:
    """A folder of images, with the names that lead to it sorted into their meanings."""

    folder: Folder
    part: Steps
    """The steps as far as the last one that names a split."""
    fields: Steps
    """The steps that name the identity."""
    confusers: bool

    @property
    def labelled(self) -> bool:
        return self.confusers or bool(self.fields)


def recognises(path: Path) -> bool:
    return any(folder.images for folder in walk(path))


def outline(path: Path) -> list[str]:
    names = [folder.path_of(name) for folder in walk(path) for name in folder.images]
    tops = Counter(name.partition("/")[0] if "/" in name else "." for name in names)
    return [
        f"{len(names):,} images: {Preview(map(path.joinpath, spread(names)), Layout())}",
        some_of([f"{top}/ ({count:,})" for top, count in tops.items()], 12),
    ]


def open_source(path: Path, options: ReadOptions) -> Source:
    layout = Layout(options.axes)
    folders = sorted(walk(path), key=lambda folder: [natural_order(step) for step in folder.steps])
    places = list(_placed(path, [folder for folder in folders if folder.images], options))
    left_out = [folder.path_of(name) for folder in folders for name in folder.others]
    if any(place.fields and not place.confusers for place in places):
        left_out[:0] = _images(place for place in places if not place.labelled)
        places = [place for place in places if place.labelled]
    named = [place for place in places if not place.confusers]
    levels = _label_levels(path, named, options.labels_key)

    runs: dict[tuple[Steps, bool], list[_Placed]] = defaultdict(list)
    for place in places:
        runs[place.part, place.labelled].append(place)
    names = _images(place for run in runs.values() for place in run)
    preview = Preview(map(path.joinpath, spread(names)), layout)
    shape = preview.shape(path / names[0])

    levels_taken = ",".join(str(level + 1) for level in levels) or "none"
    confusers = ["/".join(place.folder.steps) or "." for place in places if place.confusers]
    reading = [
        f"labels: the folders' names (levels: {levels_taken}; --labels-key chooses others)",
        f"confusers: the images in {some_of(confusers) or 'no folder'} (--confusers-key names another)",
    ]
    if doubtful := [place.fields[-1] for place in named if place.fields and split_named(place.fields[-1])]:
        reading.append(f"taken for identities, not splits, as they hold images directly: {some_of(doubtful)}")
    return Source(
        path=path,
        format="image folder",
        parts=[_part(path.joinpath(*steps), run, levels, layout, shape) for (steps, _), run in runs.items()],
        reading=[*reading, *preview.reading()],
        left_out=[f"{some_of(left_out)} (not images in an identity's folder)"] if left_out else [],
    )


def _images(places: Iterable[_Placed]) -> list[str]:
    return [place.folder.path_of(name) for place in places for name in place.folder.images]


def _placed(path: Path, folders: Sequence[Folder], options: ReadOptions) -> Iterator[_Placed]:
    def holds_confusers(steps: Steps) -> bool:
        inside = composed("/".join(("", path.absolute().name, *steps, ""))).casefold()
        return any(f"/{name}/" in inside for name in names)

    given = options.confusers_key
    names = CONFUSER_NAMES if given is None else (composed(given).strip("/").casefold(),)
    if given is not None and not any(holds_confusers(folder.steps) for folder in folders):
        raise PatchmillError(f"{path} has no folder of images named {given}; correct --confusers-key, or leave it out")
    splits = _split_folders([folder.steps for folder in folders if not holds_confusers(folder.steps)])
    for folder in folders:
        steps, confusers = folder.steps, holds_confusers(folder.steps)
        ends = range(1, len(steps) + 1)
        telling = [end for end in ends if steps[:end] in splits or (confusers and _suggests_split(steps[end - 1]))]
        fields = tuple(composed(printable(steps[end - 1])) for end in ends if not splits.get(steps[:end]))
        yield _Placed(folder, steps[: max(telling, default=0)], fields, confusers)


def _suggests_split(name: str) -> bool:
    return split_named(name) is not None or hints_held_back(name)


def _split_folders(leaves: Sequence[Steps]) -> dict[Steps, bool]:
    """The folders whose names suggest a split, each with whether that is all it names, or a board as well."""
    children: dict[Steps, set[str]] = defaultdict(set)
    for steps in leaves:
        for depth, step in enumerate(steps):
            children[steps[:depth]].add(step)
    found: dict[Steps, bool] = {}
    for parent, names in children.items():
        telling = {name for name in names if _suggests_split(name) or re.search(r"(?<![a-z])train|Train", name)}
        all_splits = telling == names and any(map(_suggests_split, names))
        for name in telling:
            steps = (*parent, name)
            if steps in children and (all_splits or _suggests_split(name)):
                found[steps] = all_splits or split_named(name) is not None
            elif all_splits and not re.search(r"\d", name):  # otherwise an identity, such as test_001
                found[steps] = True
    return found


def _label_levels(path: Path, named: Sequence[_Placed], keys: Sequence[str]) -> list[int]:
    """Which of a folder's fields make its label."""
    depth = min((len(place.fields) for place in named), default=0)
    if keys and named:
        if not set(keys) <= set(map(str, range(1, depth + 1))):
            raise PatchmillError(
                f"{path}: --labels-key {','.join(keys)} cannot apply; it takes levels of folders, numbered from 1, "
                f"and here there are {depth}"
            )
        return [int(key) - 1 for key in keys]
    if deeper := next((place for place in named if len(place.fields) > depth), None):
        shallow = next(place for place in named if len(place.fields) == depth)
        raise AmbiguousSourceError(
            f"{path}: images lie at different depths, in {'/'.join(shallow.folder.steps)} and in "
            f"{'/'.join(deeper.folder.steps)}; move them, or say which levels of folders name the identity, "
            "such as --labels-key 1"
        )
    return list(range(depth))


def _label(place: _Placed, levels: Sequence[int]) -> Label | None:
    if place.confusers:
        return None
    fields = tuple(place.fields[level] for level in levels)
    return fields[0] if len(fields) == 1 else fields


def _part(root: Path, run: Sequence[_Placed], levels: Sequence[int], layout: Layout, shape: tuple[int, int]) -> Part:
    names = ["/".join((*place.folder.steps[len(place.part) :], name)) for place in run for name in place.folder.images]
    labels = None
    if run[0].labelled:
        of_folder = Labels.of(_label(place, levels) for place in run)
        labels = Labels(of_folder.values, np.repeat(of_folder.codes, [len(place.folder.images) for place in run]))
    return Part(
        file=root,
        rows=len(names),
        labels=labels,
        shape=shape,
        read=lambda start: merged(layout.row(root / name) for name in names[start:]),
        names=list(map(printable, names)),
        other_files=lambda: map(root.joinpath, names),
        warnings=[f"the images are large for patches. {CUT_PHOTOS}"] if max(shape) > _LARGEST_USUAL_PATCH else [],
        remedy_unlabelled=f"put each identity's images into a folder of its own. {CUT_PHOTOS}",
    )
