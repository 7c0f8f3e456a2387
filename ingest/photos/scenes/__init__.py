"""The scenes under a folder: COLMAP models, sequences with homographies, and every other photo on its own."""

from pathlib import Path

from patchmill.ingest.base.progress import log
from patchmill.ingest.photos.reading import folders_of, no_photos
from patchmill.ingest.photos.scenes.colmap import ColmapScene
from patchmill.ingest.photos.scenes.planar import SequenceScene, WarpedPhoto
from patchmill.ingest.photos.scenes.scene import Scene
from patchmill.ingest.sources.folders import some_of


def scenes_in(source: Path, photos: Path | None = None) -> list[Scene]:
    """`photos` is the folder of a COLMAP model's photos, where they do not lie beside it."""
    if source.is_file():
        return [WarpedPhoto(source, [source])]
    scenes: list[Scene] = []
    loose: dict[Path, list[Path]] = {}
    for folder in folders_of(source):
        path = source.joinpath(*folder.steps)
        if scene := ColmapScene.within(path, source, photos) or SequenceScene.within(path, folder):
            scenes.append(scene)
        loose[path.resolve()] = [path / name for name in folder.images]

    # A scene's other photos show the same things, so they cannot be boards of their own.
    used = {file.parent.resolve() / file.name for scene in scenes for file in scene.photos}
    beside = [file for folder in sorted({file.parent for file in used}) for file in loose.pop(folder, ())]
    if spare := [str(file) for file in beside if file.parent.resolve() / file.name not in used]:
        log.warning(f"left out {some_of(spare)}: they lie among a scene's photos, but have no pose or homography")
    scenes += [WarpedPhoto(file, [file]) for files in loose.values() for file in files]
    if not scenes:
        raise no_photos(source)
    return scenes
