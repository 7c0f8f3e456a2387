"""A folder of images for each identity."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchmill.ingest.base.errors import AmbiguousSourceError, PatchmillError
from patchmill.ingest.base.labels import Label
from patchmill.ingest.base.names import composed, natural_order, printable, some_of
from patchmill.ingest.sources.folders import Folder, walk
from patchmill.ingest.sources.images.cells import Layout, Preview
from patchmill.ingest.sources.images.decoding import CUT_PHOTOS
from patchmill.ingest.sources.images.files import ImageFiles
from patchmill.ingest.sources.labels.values import CONFUSER_NAMES
from patchmill.ingest.sources.source import Labels, Part, ReadOptions, Source
from patchmill.ingest.sources.splits import hints_held_back, split_named

Steps = tuple[str, ...]

_OUTLINED = 12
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
    tops: dict[Steps, list[Folder]] = defaultdict(list)
    for folder in _sorted_folders(path):
        if folder.images:
            tops[folder.steps[:1]].append(folder)
    lines = []
    for top, folders in list(tops.items())[:_OUTLINED]:
        preview = Preview.of((path / folders[0].path_of(name) for name in folders[0].images[:4]), Layout())
        inside = f" in {len(folders):,} folders" if folders[-1].steps != top else ""
        count = sum(len(folder.images) for folder in folders)
        lines.append(f"{printable(''.join(top)) or '.'}/  {count:,} images{inside}: {preview}")
    if len(tops) > _OUTLINED:
        lines.append(f"and {len(tops) - _OUTLINED:,} more folders")
    return lines


def open_source(path: Path, options: ReadOptions) -> Source:
    layout = Layout.given(path, options.axes)
    folders = _sorted_folders(path)
    places = list(_placed(path, [folder for folder in folders if folder.images], options))
    left_out = []
    if any(place.fields and not place.confusers for place in places):
        strays = [place.folder.path_of(name) for place in places if not place.labelled for name in place.folder.images]
        places = [place for place in places if place.labelled]
        if strays:
            left_out.append(f"{some_of(strays)} (in no identity's folder)")
    if others := [folder.path_of(name) for folder in folders for name in folder.others]:
        left_out.append(f"{some_of(others)} (not PNG, JPEG, TIFF, BMP or PGM)")
    levels = _label_levels(path, places, options.labels_key)

    runs: dict[tuple[Steps, bool], list[_Placed]] = defaultdict(list)
    for place in places:
        runs[place.part, place.labelled].append(place)
    files = [_files(path, run, layout) for run in runs.values()]
    every = [place.folder.path_of(name) for run in runs.values() for place in run for name in place.folder.images]
    preview = ImageFiles(every, path.joinpath, layout).preview()
    preview.require_patches(str(path / every[0]))
    return Source(
        path=path,
        format="image folder",
        parts=[_part(path, run, images, levels, preview) for run, images in zip(runs.values(), files, strict=True)],
        reading=[*_reading(places, levels), *preview.reading()],
        left_out=left_out,
    )


def _sorted_folders(path: Path) -> list[Folder]:
    return sorted(walk(path), key=lambda folder: [natural_order(step) for step in folder.steps])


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


def _label_levels(path: Path, places: Sequence[_Placed], keys: Sequence[str]) -> list[int]:
    """Which of a folder's fields make its label."""
    named = [place for place in places if not place.confusers]
    depth = min((len(place.fields) for place in named), default=0)
    if keys and depth:
        if not all(key in map(str, range(1, depth + 1)) for key in keys):
            raise PatchmillError(
                f"{path}: --labels-key {','.join(keys)} cannot apply; in a folder of images it takes levels of "
                f"folders, numbered from 1 to {depth}, such as --labels-key 1"
            )
        return [int(key) - 1 for key in keys]
    if keys and named:
        raise PatchmillError(f"{path} has no folders to take labels from; leave out --labels-key")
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


def _files(path: Path, run: Sequence[_Placed], layout: Layout) -> ImageFiles:
    depth = len(run[0].part)
    names = ["/".join((*place.folder.steps[depth:], name)) for place in run for name in place.folder.images]
    return ImageFiles(names, path.joinpath(*run[0].part).joinpath, layout)


def _part(path: Path, run: Sequence[_Placed], images: ImageFiles, levels: Sequence[int], overall: Preview) -> Part:
    labels = None
    if run[0].labelled:
        of_folder = Labels.of(_label(place, levels) for place in run)
        labels = Labels(of_folder.values, np.repeat(of_folder.codes, [len(place.folder.images) for place in run]))
    large = max(overall.shape) > _LARGEST_USUAL_PATCH
    return Part(
        file=path.joinpath(*run[0].part),
        rows=len(images.names),
        labels=labels,
        shape=overall.shape,
        read=images.read,
        names=[printable(name) for name in images.names],
        other_files=images.files,
        warnings=[f"the images are large for patches. {CUT_PHOTOS}"] if large else [],
        remedy_unlabelled=f"put each identity's images into a folder of its own. {CUT_PHOTOS}",
    )


def _reading(places: Sequence[_Placed], levels: Sequence[int]) -> list[str]:
    named = [place for place in places if not place.confusers]
    lines = []
    if levels:
        example = f"{printable('/'.join(named[0].folder.steps))} is {_label(named[0], levels)!r}"
        lines.append(f"labels: the folders' names, so {example} (--labels-key 1,2 chooses levels of folders)")
    elif named:
        lines.append("no labels: the images are not in a folder for each identity")
    if doubtful := [place.fields[-1] for place in named if place.fields and split_named(place.fields[-1])]:
        lines.append(f"taken for identities, not splits, as they hold images directly: {some_of(doubtful)}")
    confusers = ["/".join(place.folder.steps) or "." for place in places if place.confusers]
    found = f"the images in {some_of(confusers)}" if confusers else "none, as no folder is named confusers"
    return [*lines, f"confusers: {found} (--confusers-key names another folder)"]
