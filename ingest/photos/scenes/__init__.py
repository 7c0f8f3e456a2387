"""The scenes under a folder: COLMAP models, sequences with homographies, and every other photo on its own."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from patchmill.ingest.base.progress import log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.photos.companions import without_companions
from patchmill.ingest.photos.reading import folders_of, no_photos
from patchmill.ingest.photos.scenes.colmap import ColmapScene
from patchmill.ingest.photos.scenes.planar import SequenceScene, WarpedPhoto
from patchmill.ingest.photos.scenes.scene import Scene


def scenes_in(source: Path, photos: Path | None = None) -> list[Scene]:
    """`photos` is the folder of a COLMAP model's photos, where they do not lie beside it."""
    if source.is_file():
        return [WarpedPhoto(source, [source])]
    folders = folders_of(source)
    images = [folder.path_of(name) for folder in folders for name in folder.images]
    loose = dict.fromkeys(source / name for name in without_companions(source, images))
    models: list[ColmapScene] = []
    sequences: list[Scene] = []
    for folder in folders:
        path = source.joinpath(*folder.steps)
        if model := ColmapScene.within(path, folder, source, photos):
            models.append(model)
        elif sequence := SequenceScene.within(path, folder, loose):
            sequences.append(sequence)
    scenes = [*_each_photo_once(models), *sequences]

    # What else lies in a project or among a scene's photos shows the same things, as renders and textures do.
    real = {folder: folder.resolve() for folder in {file.parent for file in loose}}
    used = {file.parent.resolve() / file.name for scene in scenes for file in scene.photos}
    homes, projects = {file.parent for file in used}, {model.path for model in models}
    taken = {folder for folder in real if real[folder] in homes or projects.intersection([folder, *folder.parents])}
    if spare := [str(file) for file in loose if file.parent in taken and real[file.parent] / file.name not in used]:
        log.warning(
            f"left out {some_of(spare)}: they lie within a scene, but have no pose or homography. Photos of other "
            "things belong in a folder beside it"
        )
    scenes += [WarpedPhoto(file, [file]) for file in loose if file.parent not in taken]
    if not scenes:
        raise no_photos(source)
    return scenes


def _each_photo_once(models: Sequence[ColmapScene]) -> list[ColmapScene]:
    """A project may hold a model again, as in distorted/ or dense/, and its partial models may overlap."""
    claims = Counter(tuple(model.photos) for model in models)

    def rank(model: ColmapScene) -> tuple[object, ...]:
        fit = model.fit() if claims[tuple(model.photos)] > 1 else 0
        return model.fault is not None, len(model.path.parts), -len(model.photos), -fit, len(model.model.parts)

    kept: list[ColmapScene] = []
    for model in sorted(models, key=rank):
        rivals = [
            other for other in kept if model.path.is_relative_to(other.path) or other.path.is_relative_to(model.path)
        ]
        held = {name for other in rivals for name in other.names}
        if rivals and len(model.names - held) < 2:
            log.warning(f"left out the model {model.model}, as another of its project has its photos")
        elif model.fault is not None:
            raise model.fault
        else:
            kept.append(model.without(held))
    return kept
