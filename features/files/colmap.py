"""A database for the mapper of COLMAP 3.8 and later."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchmill.features.files.hloc import FeatureFile
from patchmill.features.files.storage import VERSION, Record
from patchmill.features.pairs import Pair
from patchmill.features.pairs.verifying import new_camera
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.outputs import Output
from patchmill.ingest.photos.colmap_library import pycolmap
from patchmill.ingest.photos.scenes.cameras import FIRST_PIXEL

Geometries = Iterable[tuple[Pair, NDArray[np.uint32], pycolmap.TwoViewGeometry]]
"""Each pair with its unverified matches."""

JOURNALS = "-wal", "-shm", "-journal"
HEADER_BYTES, APPLICATION_ID = 100, 68
"""SQLite's header, and the place in it of four bytes that are the application's."""
WGS84, PAIR_BASE = 0, 2**31 - 1

FOR_EVERY_VERSION = """
    DROP TABLE descriptors;
    DROP TABLE pose_priors;
    CREATE TABLE pose_priors (
        image_id INTEGER PRIMARY KEY NOT NULL REFERENCES images(image_id) ON DELETE CASCADE,
        position BLOB, coordinate_system INTEGER NOT NULL, position_covariance BLOB
    );
    CREATE TABLE patchmill (record TEXT);
"""
"""COLMAP 4 changed these two tables. Each version makes those that it misses, and 4 converts the older priors."""
PRIOR_COLUMNS = "qw", "qx", "qy", "qz", "tx", "ty", "tz"
"""Up to 3.9, COLMAP needs these among a photo's columns. Later versions pass over them."""


@dataclass
class Images:
    """What COLMAP reads from the photos. Its own `import_images` aborts the process when the disk is full."""

    cameras: dict[str, pycolmap.Camera] = field(default_factory=dict)
    positions: dict[str, tuple[float | None, ...]] = field(default_factory=dict)
    """The latitude, longitude and altitude of those that have them."""


def read_images(photos: Path, features: FeatureFile, cameras: str) -> Images:
    """`cameras` says which photos share a camera, as COLMAP's camera mode does."""
    if not photos.is_dir():
        raise PatchmillError(f"{photos} is no folder; --photos is the folder that was described")
    images, shared = Images(), dict[object, pycolmap.Camera]()
    for name in sorted(features.names):
        bitmap, size = pycolmap.Bitmap.read(photos / name, as_rgb=False), features.size(name)
        if bitmap is None or (bitmap.width, bitmap.height) != size:
            raise PatchmillError(
                f"COLMAP finds no photo of {size[0]}×{size[1]} pixels at {photos / name}. --photos must be the folder "
                "that was described, with 8-bit JPEG or PNG files whose names are UTF-8"
            )
        keys = {"auto": _model(bitmap) or name, "single": None, "per-folder": Path(name).parent, "per-image": name}
        if cameras not in keys:
            raise PatchmillError(f"cameras cannot be {cameras!r}; choose from auto, single, per-folder and per-image")
        camera = shared.setdefault(keys[cameras], new_camera(len(shared) + 1, size, bitmap.exif_focal_length()))
        if (camera.width, camera.height) != size:
            raise PatchmillError(f"photos that share a camera must have one size, but {name} differs; change --cameras")
        images.cameras[name] = camera
        position = bitmap.exif_latitude(), bitmap.exif_longitude(), bitmap.exif_altitude()
        if None not in position:
            images.positions[name] = position
    return images


def _model(bitmap: pycolmap.Bitmap) -> str | bytes | None:
    """The camera's make, model, focal length and size."""
    try:
        return bitmap.exif_camera_model()
    except UnicodeDecodeError as error:
        return error.object


def write_database(output: Output, record: Record, features: FeatureFile, images: Images, pairs: Geometries) -> None:
    """It holds no descriptors, so the mapper is the next step."""
    with output.partial() as partial:
        try:
            with pycolmap.Database.open(partial) as database:
                ids = _write_images(database, features, images)
                for (first, second), matches, geometry in pairs:
                    database.write_matches(ids[first], ids[second], matches)
                    database.write_two_view_geometry(ids[first], ids[second], geometry)
            _finish(partial, record, {ids[name]: position for name, position in images.positions.items()})
        except (RuntimeError, sqlite3.Error) as error:
            raise PatchmillError(f"{output.path} cannot be written; is the disk full? ({error})") from error
        finally:
            _remove_journals(partial)
        if output.overwrite:
            _settle(output.path.resolve())


def _write_images(database: pycolmap.Database, features: FeatureFile, images: Images) -> dict[str, int]:
    """Each camera is a rig, and each photo a frame of it."""
    ids = {}
    for name, camera in images.cameras.items():
        if not database.exists_camera(camera.camera_id):
            rig = pycolmap.Rig(rig_id=database.write_camera(camera, use_camera_id=True))
            rig.add_ref_sensor(camera.sensor_id)
            database.write_rig(rig, use_rig_id=True)
        image, frame = pycolmap.Image(name=name, camera_id=camera.camera_id), pycolmap.Frame(rig_id=camera.camera_id)
        ids[name] = image.image_id = database.write_image(image)
        frame.add_data_id(image.data_id)
        database.write_frame(frame)
        database.write_keypoints(ids[name], _keypoints(features, name))
    return ids


def _keypoints(features: FeatureFile, name: str) -> NDArray[np.float32]:
    return features.points(name) + np.float32(FIRST_PIXEL)


def _finish(path: Path, record: Record, positions: dict[int, tuple[float | None, ...]]) -> None:
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA journal_mode = DELETE")  # empties the journal, where closing would hide a failure
        database.executescript(FOR_EVERY_VERSION)
        for column in PRIOR_COLUMNS:
            database.execute(f"ALTER TABLE images ADD COLUMN prior_{column} REAL")
        for id, position in positions.items():
            prior = id, np.array(position, float).tobytes(), WGS84, np.full((3, 3), np.nan).tobytes()
            database.execute("INSERT INTO pose_priors VALUES (?, ?, ?, ?)", prior)
            database.execute("UPDATE images SET prior_tx=?, prior_ty=?, prior_tz=? WHERE image_id=?", (*position, id))
        database.execute("INSERT INTO patchmill VALUES (?)", [json.dumps({"version": VERSION, **record})])
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), _seal(path), APPLICATION_ID)
        os.fsync(file.fileno())


def _seal(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(HEADER_BYTES)
        hasher = xxhash.xxh32()
        while piece := file.read(2**20):
            hasher.update(piece)
    return hasher.digest()


def _settle(old: Path) -> None:
    """SQLite would apply the old database's journal to the new one. Until that has its name, the old must be whole."""
    if has_journal(old):
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(f"{old.as_uri()}?mode=rw", uri=True)) as database:
            database.execute("PRAGMA wal_checkpoint")
    _remove_journals(old)


def has_journal(path: Path) -> bool:
    journals = (Path(f"{path.resolve()}{ending}") for ending in ("-wal", "-journal"))
    return any(journal.exists() and journal.stat().st_size for journal in journals)


def _remove_journals(path: Path) -> None:
    for ending in JOURNALS:
        Path(f"{path}{ending}").unlink(missing_ok=True)


def database_output(
    path: Path,
    record: Record,
    features: FeatureFile,
    is_tried: Callable[[Pair], bool],
    overwrite: bool,
    others: list[Path],
) -> Output:
    """People add their own work to a database, so it is replaced only as it was written, and by the same command."""
    existed, known = path.exists(), set(features.names)

    def loss(old: Path) -> str | None:
        if not existed:
            return "was written by another program meanwhile"
        with closing(sqlite3.connect(f"{old.resolve().as_uri()}?immutable=1", uri=True)) as database:
            (theirs,) = database.execute("SELECT record FROM patchmill").fetchone()
            names = dict(database.execute("SELECT image_id, name FROM images"))
            ids = [divmod(id, PAIR_BASE) for (id,) in database.execute("SELECT pair_id FROM matches")]
            keypoints = database.execute("SELECT name, data FROM images JOIN keypoints USING (image_id)")
            changed = sum(
                name not in known or (data or b"") != _keypoints(features, name).tobytes() for name, data in keypoints
            )
        with old.open("rb") as file:
            if has_journal(old) or os.pread(file.fileno(), 4, APPLICATION_ID) != _seal(old):
                return "has been used since it was written, and may hold your own work"
        # A few photos may have been described again.
        has_our_features = changed <= len(names) / 2 and known.issuperset(names.values())
        if not has_our_features or json.loads(theirs) != {"version": VERSION, **record}:
            return "was made from other features or with other settings"
        return None if all(is_tried((names[a], names[b])) for a, b in ids) else "holds other pairs"

    output = Output(path, loss, overwrite, others)
    if has_journal(path) and not overwrite:
        raise PatchmillError(f"the journal of an earlier {path} lies beside it; choose another name, or --overwrite")
    return output
