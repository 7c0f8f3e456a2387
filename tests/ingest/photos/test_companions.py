"""Masks, depth maps and thumbnails are told from the photos that they lie beside."""

import cv2
import numpy as np
import pytest
from photo_scenes import painting, save

from patchmill.ingest.photos.companions import without_companions


def smooth(seed):
    return cv2.GaussianBlur(np.float32(painting(seed)), (0, 0), 6)


MAKERS = {
    "photo": painting,
    "mask": lambda seed: np.uint8(smooth(seed) > 128) * 255,
    "depth": lambda seed: np.uint16(smooth(seed) * 20),
    "normals": lambda seed: np.dstack([*np.gradient(painting(seed)), painting(seed)]).astype(np.uint8),
    "small": lambda seed: cv2.resize(painting(seed), (120, 90), interpolation=cv2.INTER_AREA),
}


def kept(root, photos, others, kind):
    names = []
    for n in range(2):
        save(root / photos.format(n), painting(n))
        save(root / others.format(n), MAKERS[kind](n + 5 * (kind == "photo")))
        names += [photos.format(n), others.format(n)]
    return without_companions(root, names), names


@pytest.mark.parametrize(
    ("photos", "others", "kind"),
    [
        ("images/{}.jpg", "masks/{}.png", "mask"),
        ("images/{}.jpg", "masks/{}.jpg", "mask"),
        ("images/{}.jpg", "Masks/{}.jpg.png", "mask"),
        ("images/{}.jpg", "fg/{}.png", "mask"),
        ("JPEGImages/a{}.jpg", "SegmentationClass/a{}.png", "mask"),
        ("image/00000{}.png", "mask/00{}.png", "mask"),
        ("{}.jpg", "{}.png", "mask"),
        ("{}.png", "{}_fg.png", "mask"),
        ("IMG_{}.jpg", "mask_{}.png", "mask"),
        ("frame-{}.color.png", "frame-{}.depth.png", "depth"),
        ("rgb/13.1{}.png", "depth/13.2{}.png", "depth"),
        ("r_{}.png", "r_{}_normal_0001.png", "normals"),
        ("depth of field/{}.jpg", "depth of field/{}_mask.png", "mask"),
        ("{}.jpg", "thumbnails/{}.jpg", "small"),
        ("{}.jpg", "{}-thumb.jpg", "small"),
        ("images/{}.jpg", "images_2/{}.jpg", "small"),
    ],
)
def test_companions_are_left_out(tmp_path, photos, others, kind):
    assert kept(tmp_path, photos, others, kind)[0] == [photos.format(n) for n in range(2)]


@pytest.mark.parametrize(
    ("photos", "others", "kind"),
    [
        ("gondolas/{}.jpg", "masks/{}.jpg", "photo"),
        ("gondolas/a{}.png", "masks/b{}.png", "photo"),
        ("card1/IMG_{}.png", "card2/IMG_{}.png", "photo"),
        ("day/{}.jpg", "day_2/{}.jpg", "photo"),
        ("photos/a{}.png", "drawings/b{}.png", "mask"),
        ("masks/a{}.png", "masks/b{}.png", "mask"),
    ],
)
def test_one_sign_alone_leaves_nothing_out(tmp_path, photos, others, kind):
    found, names = kept(tmp_path, photos, others, kind)
    assert found == names
