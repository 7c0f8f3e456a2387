"""Where a patch's pixels come from, and keypoints in their several forms."""

import cv2
import kornia
import numpy as np
import pytest
import torch
from photo_scenes import painting

from patchmill.ingest import PatchmillError
from patchmill.ingest.photos.cutter import Geometry, cut
from patchmill.ingest.photos.detector import detect, root_sift, use_threads
from patchmill.ingest.photos.keypoints import carried, homography, keypoints_from, one_per_location
from patchmill.ingest.photos.linking import near_pairs
from patchmill.tools.inspect.unwarp import unwarp

LOG_POLAR, CARTESIAN = Geometry((32, 24), (0.5, 16)), Geometry((16, 16), (0, 6))


def patches(image, keypoints, geometry):
    return cut(image, np.float32(keypoints), geometry).astype(float)


@pytest.mark.parametrize("sigma", [0.7, 2, 4])
def test_each_pixel_lies_where_the_manual_says(sigma):
    y, x = np.mgrid[:256, :256].astype(np.uint8)  # images that spell out their own coordinates
    rings = sigma * np.geomspace(0.5, 16, 24) * np.exp(2j * np.pi * np.arange(32) / 32)[:, None]
    steps = (np.arange(16) - 7.5) * 12 * sigma / 16
    for geometry, wanted in (LOG_POLAR, rings), (CARTESIAN, (steps + 1j * steps[:, None]) * np.exp(1j * np.pi / 6)):
        keypoints = [[120.3, 131.8, sigma, 30]] * 4
        found = patches(x, keypoints, geometry) + 1j * patches(y, keypoints, geometry)
        assert abs(found - (120.3 + 131.8j + wanted)).max() < 1.3
        assert abs((found - (120.3 + 131.8j + wanted)).mean()) < 0.25


@pytest.mark.parametrize("geometry", [LOG_POLAR, CARTESIAN])
def test_fine_detail_averages_out_in_place_of_aliasing(geometry):
    board = np.uint8(np.indices((900, 900)).sum(0) % 2 * 255)
    assert abs(patches(board, [[450, 450, 24, 0]], geometry) - 127.5).max() < 2


@pytest.mark.parametrize("geometry", [LOG_POLAR, CARTESIAN], ids=str)
def test_a_patch_depends_on_neither_the_others_nor_the_workers(geometry):
    image, keypoints = painting(0), np.float32(np.random.default_rng(0).uniform(1, [150, 150, 9, 360], (1100, 4)))
    alone = np.concatenate([cut(image, keypoint[None], geometry) for keypoint in keypoints[::25]])
    np.testing.assert_array_equal(cut(image, keypoints, geometry, workers=3)[::25], alone)


def test_show_unwarps_what_is_cut():
    image = cv2.GaussianBlur(painting(0), (0, 0), 2)
    (disc,) = unwarp(np.float32(patches(image, [[100, 90, 2, 0]], Geometry((64, 64), (0.5, 16)))), 65, 5)
    assert np.corrcoef(disc[12:-12, 12:-12].ravel(), image[70:111, 80:121].ravel())[0, 1] > 0.97


def test_a_blob_is_found_at_its_place_and_scale_in_a_reduced_copy():
    y, x = np.mgrid[:600, :800]
    image = np.uint8(220 - 180 * np.exp(-((x - 401.3) ** 2 + (y - 250.6) ** 2) / (2 * 16**2)))
    for side in 200, 400:
        found_x, found_y, sigma, _ = detect(image, "sift", 1, side)[0]
        assert (found_x, found_y) == pytest.approx((401.3, 250.6), abs=0.3) and sigma == pytest.approx(16, rel=0.15)


def test_the_most_counts_spots_and_keeps_the_strongest():
    every, some = (one_per_location(detect(painting(0), "sift", most)) for most in (None, 50))
    np.testing.assert_array_equal(some, every[:50])


@pytest.mark.parametrize(("count", "granted"), [(1, "64"), (None, "1"), (8, "1")])
def test_opencv_keeps_to_the_flag_and_to_the_jobs_cores(monkeypatch, count, granted):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", granted)
    before = cv2.getNumThreads()
    cv2.setNumThreads(5)
    use_threads(count)
    after = cv2.getNumThreads()
    cv2.setNumThreads(before)
    assert after == 1


def test_root_sift_is_opencvs_own_at_its_keypoints():
    found, histograms = cv2.SIFT.create(enable_precise_upscale=True).detectAndCompute(painting(0), None)
    wanted = np.sqrt(histograms / histograms.sum(1, keepdims=True))
    assert np.median(abs(root_sift(painting(0), keypoints_from(found)) - wanted).max(1)) < 1e-6
    assert (root_sift(painting(0), keypoints_from(found)) * wanted).sum(1).min() > 0.98


def test_kornias_frames_give_kornias_patches():
    image = cv2.GaussianBlur(painting(0), (0, 0), 2)
    centres, scales, angles = torch.tensor([[[100.0, 80]]]), torch.tensor([[[[15.0]]]]), torch.tensor([[[40.0]]])
    frames = kornia.feature.laf_from_center_scale_ori(centres, scales, angles)
    theirs = kornia.feature.extract_patches_simple(torch.tensor(image)[None, None].float(), frames, 32)
    ours = patches(image, keypoints_from(frames), Geometry((32, 32), (0, 6)))
    assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.98


@pytest.mark.parametrize("feature", [kornia.feature.SIFTFeature, kornia.feature.SIFTFeatureScaleSpace])
def test_kornias_detectors_give_opencvs_scale_and_no_padding(feature):
    image = painting(0, (160, 120))
    frames, _ = feature(2000, upright=True).detector(torch.tensor(image)[None, None] / 255)
    theirs, ours = keypoints_from(frames), detect(image, "sift")
    assert len(theirs) == frames.flatten(2).any(2).sum() < 2000
    one, other = np.nonzero(np.linalg.norm(theirs[:, None, :2] - ours[:, :2], axis=2) < 1)
    assert len(one) > 20 and np.median(theirs[one, 2] / ours[other, 2]) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("radius", [12, 16, 24, 32, 64])
def test_frames_made_by_hand_are_six_sigmas(radius):
    frames = np.float32([[[radius, 0, 9], [0, radius, 9]]] * 5)
    np.testing.assert_allclose(keypoints_from(frames)[:, 2], radius / 6, rtol=1e-6)
    assert keypoints_from(0 * frames).shape == (0, 4)


def test_orbs_window_is_not_taken_for_a_scale():
    assert keypoints_from(cv2.ORB.create().detect(painting(0)))[:, 2].min() == pytest.approx(31 / 12)
    assert keypoints_from([cv2.KeyPoint(5, 6, 31)]).tolist() == [[5, 6, 15.5, 0]]


def test_carried_keypoints_are_those_found_in_the_warped_image():
    image = painting(0, (181, 181))
    ours = carried(detect(image, "sift", 40), homography(np.array([[0, 1, 0], [-1, 0, 180], [0, 0, 1.0]])))
    theirs = detect(np.rot90(image).copy(), "sift")
    gaps = abs(ours[:, None] - theirs) @ [1, 1, 1, 0.1]
    assert np.median(gaps.min(1)) < 0.1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.ones((5, 2)), "give rows of x, y, the scale"),
        (np.ones((2, 5, 2, 3)), "frames of one image"),
        ([[1, 2, 0]], "keypoint 0 .* a scale above 0"),
        ([[1, 2, 3], [np.nan, 2, 3]], "keypoint 1"),
        ("keypoints.h5", "not an array of numbers"),
    ],
)
def test_keypoints_that_cannot_be_meant_are_refused(given, message):
    with pytest.raises(PatchmillError, match=message):
        keypoints_from(given)


@pytest.mark.parametrize("counts", [(0, 5), (5, 0), (60, 80)])
def test_near_pairs_are_all_of_them(counts):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 12, (count, 2)) @ [1, 1j] for count in counts)
    reach = rng.integers(0, 4, len(a))
    assert sorted(zip(*near_pairs(a, b, reach), strict=True)) == list(
        map(tuple, np.argwhere(abs(a[:, None] - b) <= reach[:, None]))
    )
