"""What COLMAP does for matches: it verifies them, and takes them in a database."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchmill.features.hloc import FeatureFile, Size
from patchmill.features.neighbours import Matches
from patchmill.features.outputs import check_output, starts_with
from patchmill.ingest.base.durable import atomic_path
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.photos.colmap_library import pycolmap
from patchmill.ingest.photos.scenes.colmap import FIRST_PIXEL

Points = NDArray[np.float32]


def unknown_camera(size: Size) -> pycolmap.Camera:
    """A camera with COLMAP's own guess of the focal length."""
    width, height = size
    return pycolmap.Camera(
        model="SIMPLE_PINHOLE", width=width, height=height, params=[1.2 * max(size), width / 2, height / 2]
    )


def verify_matches(
    cameras: tuple[pycolmap.Camera, pycolmap.Camera], first: Points, second: Points, matches: Matches
) -> tuple[pycolmap.TwoViewGeometry, Matches]:
    """The two photos' geometry, and the matches that fit it. There are none unless at least 15 do."""
    options = pycolmap.TwoViewGeometryOptions()
    options.ransac.random_seed = 0
    a, b = (points.astype(float) + FIRST_PIXEL for points in (first, second))
    geometry = pycolmap.estimate_two_view_geometry(
        cameras[0], a, cameras[1], b, matches.pairs.astype(np.uint32), options
    )
    if len(geometry.inlier_matches) < options.min_num_inliers:
        geometry = pycolmap.TwoViewGeometry()
    fitting = np.isin(matches.pairs[:, 0], geometry.inlier_matches[:, 0])
    return geometry, Matches(matches.pairs[fitting], matches.similarities[fitting])


class Database:
    """Photos, cameras, keypoints and matches. It needs no descriptors, so the mapper is the next step."""

    def __init__(self, database: pycolmap.Database, features: FeatureFile) -> None:
        self._database = database
        images = {image.name: image for image in database.read_all_images()}
        self._ids = {name: image.image_id for name, image in images.items()}
        self.cameras = {name: database.read_camera(image.camera_id) for name, image in images.items()}
        for name in features.names:
            camera = self.cameras.get(name)
            if camera is None or (camera.width, camera.height) != features.size(name):
                raise PatchmillError(
                    f"COLMAP cannot read {name} as {features.size(name)} pixels. Give the photos that were described, "
                    "as 8-bit JPEG or PNG with names in UTF-8; those that share a camera must have one size"
                )
            database.write_keypoints(self._ids[name], features.points(name) + np.float32(FIRST_PIXEL))

    def add(self, names: tuple[str, str], matches: Matches, geometry: pycolmap.TwoViewGeometry) -> None:
        first, second = (self._ids[name] for name in names)
        self._database.write_matches(first, second, matches.pairs.astype(np.uint32))
        self._database.write_two_view_geometry(first, second, geometry)


@contextmanager
def new_database(path: Path, features: FeatureFile, photos: Path, cameras: str, overwrite: bool) -> Iterator[Database]:
    """`cameras` says which photos share a camera, as COLMAP's camera mode does."""
    mode = pycolmap.CameraMode.__members__.get(cameras.upper().replace("-", "_"))
    if mode is None:
        raise PatchmillError(f"cameras cannot be {cameras!r}; choose from auto, single, per-folder and per-image")
    if not photos.is_dir():
        raise PatchmillError(f"{photos} is no folder; --photos is the folder that was described")
    check_output(path, starts_with(b"SQLite format 3\0"))
    if path.exists() and not overwrite:
        raise PatchmillError(f"{path} exists; replace it with --overwrite, or choose another name")
    with atomic_path(path) as partial:
        pycolmap.Database.open(partial).close()
        pycolmap.import_images(partial, photos, mode, features.names)
        with pycolmap.Database.open(partial) as database:
            yield Database(database, features)
        for journal in "wal", "shm":  # SQLite would apply an earlier database's to this one
            Path(f"{path}-{journal}").unlink(missing_ok=True)
