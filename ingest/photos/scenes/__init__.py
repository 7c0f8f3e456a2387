"""The scenes under a folder: COLMAP models, sequences with homographies, and every other photo on its own."""

from pathlib import Path

from patchmill.ingest.base.progress import log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.photos.reading import folders_of, no_photos
from patchmill.ingest.photos.scenes.colmap import ColmapScene
from patchmill.ingest.photos.scenes.planar import SequenceScene, WarpedPhoto
from patchmill.ingest.photos.scenes.scene import Scene


def scenes_in(source: Path, photos: Path | None = None) -> list[Scene]:
    """`photos` is the folder of a COLMAP model's photos, where they do not lie beside it."""
    if source.is_file():
        return [WarpedPhoto(source, [source])]
    models: list[ColmapScene] = []
    sequences: list[Scene] = []
    loose: dict[Path, list[Path]] = {}
    for folder in folders_of(source):
        path = source.joinpath(*folder.steps)
        if model := ColmapScene.within(path, source, photos):
            models.append(model)
        elif sequence := SequenceScene.within(path, folder):
            sequences.append(sequence)
        loose[path.resolve()] = [path / name for name in folder.images]

    # A scene's other photos show the same things, as do thumbnails of them, so they cannot be boards of their own.
    used = {file.parent.resolve() / file.name for scene in (*models, *sequences) for file in scene.photos}
    folders = {file.parent for file in used}
    kept: list[Scene] = []
    for model in sorted(models, key=lambda model: (len(model.path.parts), -len(model.photos))):
        project, names = model.path.resolve(), _names(model)
        if any(model.path.is_relative_to(other.path) and names <= _names(other) for other in kept):  # as in dense/
            log.warning(f"left out the model {model.model}, as another of its project has all its photos")
            continue
        kept.append(model)
        inside = (folder for folder in loose if folder.is_relative_to(project))
        folders |= {folder for folder in inside if any(file.name in names for file in loose[folder])}
    beside = [file for folder in sorted(folders) for file in loose.pop(folder, ())]
    if spare := [str(file) for file in beside if file.parent.resolve() / file.name not in used]:
        log.warning(f"left out {some_of(spare)}: they lie among a scene's photos, but have no pose or homography")
    scenes = [*kept, *sequences, *(WarpedPhoto(file, [file]) for files in loose.values() for file in files)]
    if not scenes:
        raise no_photos(source)
    return scenes


def _names(scene: Scene) -> set[str]:
    return {file.name for file in scene.photos}
