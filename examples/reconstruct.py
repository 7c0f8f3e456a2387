"""Reconstruct a scene with a Patchmill model, and again with COLMAP's own SIFT at as many keypoints.

python examples/reconstruct.py pretrained|RUN PHOTOS OUT
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pycolmap

KEYPOINTS = 4096


def with_patchmill(run: str, photos: str, database: Path) -> None:
    features, matches = database.with_name("features.h5"), database.with_name("matches.h5")
    describe = "describe", run, photos, "--out", features, "--max-keypoints", KEYPOINTS
    match = "match", features, "--out", matches, "--colmap", database, "--photos", photos
    for words in describe, match:
        subprocess.run([sys.executable, "-m", "patchmill.tools", *map(str, words)], check=True)


def with_sift(photos: str, database: Path) -> None:
    """COLMAP keeps more keypoints than it is asked for, so only the largest of them stay."""
    pycolmap.extract_features(database, photos, extraction_options={"sift": {"max_num_features": KEYPOINTS}})
    with pycolmap.Database.open(database) as opened:
        ids = [image.image_id for image in opened.read_all_images()]
        features = [(id, opened.read_keypoints(id), opened.read_descriptors(id)) for id in ids]
        opened.clear_keypoints()
        opened.clear_descriptors()
        for id, keypoints, descriptors in features:
            largest = np.argsort(-np.hypot(keypoints[:, 2], keypoints[:, 4]))[:KEYPOINTS]
            opened.write_keypoints(id, keypoints[largest])
            opened.write_descriptors(id, pycolmap.FeatureDescriptors(descriptors.type, descriptors.data[largest]))
    pycolmap.match_exhaustive(database)


def reconstruct(photos: str, database: Path) -> str:
    models = pycolmap.incremental_mapping(database, photos, database.with_suffix(""), {"random_seed": 0})
    model = max(models.values(), key=pycolmap.Reconstruction.num_reg_images)
    with pycolmap.Database.open(database) as opened:
        keypoints = opened.num_keypoints()
    return (
        f"{database.stem}: {keypoints:,} keypoints, {model.num_reg_images()} photos, {model.num_points3D():,} points, "
        f"{model.compute_num_observations():,} observations, {model.compute_mean_reprojection_error():.2f} px"
    )


if __name__ == "__main__":
    run, photos, out = sys.argv[1:]
    Path(out).mkdir()
    pycolmap.logging.minloglevel = 2
    with_patchmill(run, photos, ours := Path(out, "patchmill.db"))
    with_sift(photos, theirs := Path(out, "sift.db"))
    print(reconstruct(photos, ours), reconstruct(photos, theirs), sep="\n")
