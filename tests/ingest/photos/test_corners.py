"""The detector of corners, alone and with the model that was trained for it."""

import cv2
import numpy as np
import pytest
from photo_scenes import painting

from patchmill.features import describe, match
from patchmill.ingest.photos.detector import detect

IMAGE = painting(7, (640, 480))


def distances(points, others):
    return np.linalg.norm(points[:, None, :2] - others[:, :2], axis=2).min(1)


def correct_matches(first, second, scale):
    """Between two sizes of one photo, within 3 pixels of the first."""
    (ours, a), (theirs, b) = (describe("pretrained", image, max_keypoints=1000) for image in (first, second))
    i, j = match(a, b).pairs.T
    return (np.hypot(*(ours[i, :2] + 0.5 - (theirs[j, :2] + 0.5) / scale).T) < 3).sum()


def test_a_spot_is_found_at_its_place_to_a_tenth_of_a_pixel():
    y, x = np.mgrid[:90, :120]
    image = np.uint8(220.5 - 180 * np.exp(-((x - 61.3) ** 2 + (y - 40.6) ** 2) / (2 * 3**2)))
    found = detect(image, "corners")
    assert distances(np.array([[61.3, 40.6]]), found[found[:, 2] == 3]) < 0.1


def test_fewer_corners_are_the_strongest_of_more_and_none_comes_twice():
    board = np.uint8((np.indices((200, 240)) // 40).sum(0) % 2 * 255)
    for image in IMAGE, board:
        every = detect(image, "corners")
        np.testing.assert_array_equal(detect(image, "corners", 10), every[:10])
        assert len(np.unique(every, axis=0)) == len(every) > 10


@pytest.mark.parametrize("image", [0 * IMAGE, IMAGE[:1, :1], IMAGE[:1], np.tile(IMAGE[0], (99, 1))])
def test_blank_photos_slivers_and_stripes_have_no_corners(image):
    assert detect(image, "corners").shape == (0, 4)


@pytest.mark.parametrize("degrees", [20, 45, 90])
def test_corners_are_found_again_after_a_rotation(degrees):
    warp = cv2.getRotationMatrix2D((319.5, 239.5), degrees, 1)
    rotated = cv2.warpAffine(IMAGE, warp, (640, 480), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    ours = detect(IMAGE, "corners", 500)
    ours = ours[(ours[:, 2] == 3) & (np.hypot(*(ours[:, :2] - [319.5, 239.5]).T) < 200)]
    assert np.mean(distances(ours[:, :2] @ warp[:, :2].T + warp[:, 2], detect(rotated, "corners", 1000)) < 0.5) > 0.9


def test_weak_texture_gets_its_share_beside_strong_texture():
    image = np.hstack([IMAGE[:, :320], 112 + IMAGE[:, 320:] // 8])
    assert np.mean(detect(image, "corners", 1000)[:, 0] > 320) > 0.1


def test_a_vga_photo_matches_itself_at_fifty_megapixels():
    assert correct_matches(IMAGE, cv2.resize(IMAGE, (8160, 6120), interpolation=cv2.INTER_CUBIC), 12.75) > 150
