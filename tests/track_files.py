"""Small `.tracks` files, in which each patch's pixels tell its number."""

import h5py
import numpy as np

ROW, COLUMN = np.mgrid[:8, :6]


def patch(number):
    return np.uint8((number + 5 * ROW + 3 * COLUMN) % 256)


def references(ids, first):
    return {"is_anchor": np.uint8(1), "track_id": ids, "first": first}


def clip(ids, first, degrees=None, confusers=0, **changes):
    """Each patch has a frame of its own, and the table of frames runs backwards and has one more."""
    sequence = {"is_anchor": np.uint8(0), "track_id": ids, "first": first, "confusers": confusers}
    if degrees is not None:
        frames = 30 * np.arange(len(ids) + 1, dtype=np.int32)
        angles = np.radians([*degrees, 89])
        sequence |= {"frame_id": frames[:-1], "homography_frame_ids": frames[::-1], "view_angles": angles[::-1]}
    return sequence | changes


def save_tracks(path, sequences, **attributes):
    """A sequence's patches count on from `first`, and its confusers after them. None leaves a value out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, sequence in sequences.items():
            given = {"patch_type": "logpolar", "scale": 96.0} | sequence | attributes
            given = {key: value for key, value in given.items() if value is not None}
            group, count = file.create_group(f"sequences/{name}"), len(given["track_id"])
            numbers = given.pop("first") + np.arange(count + given.pop("confusers", 0))
            for kind, some in ("tracks", numbers[:count]), ("untracked", numbers[count:]):
                if len(some):
                    stored = np.stack([patch(number).T for number in some])
                    group.create_dataset(f"{kind}/patches", data=stored, chunks=(1, 6, 8), compression="gzip")
            for key, value in given.items():
                homes = {"is_anchor": group.attrs} | dict.fromkeys(["patch_type", "scale"], group["tracks"].attrs)
                homes.get(key, group["tracks"])[key] = value
    return path


# Three boards whose names read as numbers. The last has no tracks yet.
REFERENCES = {"007": references([1, 2], 0), "1e5": references([3, 4], 10), "7": references([5], 20)}
CLIPS = {
    "my_test_clip_007": clip([1, 2, 1], 30, [5, 15, 47], confusers=2),
    "IMG_1_1e5": clip([4, 3], 40, [20, 60], confusers=1),
    "older_1e5": clip([4], 50),
}


def rows_of(corpus):
    """By each patch's number: its split, its label, and "ref" or its angle in degrees or None."""
    samples, views = corpus.locate(np.arange(corpus.views.sum()))
    pixels, angles = corpus.gather(samples, views).pixels, np.degrees(corpus.angles_of(samples, views))
    found = {}
    for sample, stored, is_reference, angle in zip(
        samples, pixels, corpus.is_reference(samples, views), angles, strict=True
    ):
        assert np.array_equal(stored, patch(int(stored[0, 0])))
        tag = "ref" if is_reference else None if np.isnan(angle) else round(angle)
        found[int(stored[0, 0])] = corpus.index["split"][sample].as_py(), corpus.label(sample), tag
    assert len(found) == len(samples)
    return found


ROWS = {
    0: ("train", ("007", 1), "ref"),
    1: ("train", ("007", 2), "ref"),
    10: ("val", ("1e5", 3), "ref"),
    11: ("val", ("1e5", 4), "ref"),
    20: ("train", ("7", 5), "ref"),
    30: ("train", ("007", 1), 5),
    31: ("train", ("007", 2), 15),
    32: ("train", ("007", 1), 47),
    33: ("train", None, None),
    34: ("train", None, None),
    40: ("val", ("1e5", 4), 20),
    41: ("val", ("1e5", 3), 60),
    42: ("val", None, None),
    50: ("val", ("1e5", 4), None),
}
"""`rows_of` a corpus of the references and the clips, with 1e5 held out."""
