"""Overlays and chance do not verify a pair, and pairs that only look like them stay verified."""

import cv2
import numpy as np
import pytest
from photo_scenes import Room, painting, pycolmap

from patchmill.features import match
from patchmill.features.pairs.neighbours import Matches
from patchmill.features.pairs.verifying import new_camera, verify_matches

SIZE = 360, 270
A, B, LOGO = painting(1, SIZE), painting(2, SIZE), painting(3, (150, 90))


def with_logo(photo, x=105, y=90):
    photo = photo.copy()
    photo[y : y + 90, x : x + 150] = LOGO
    return photo


def with_captions(photo, time):
    """As a trail camera writes them, in opposite corners."""
    photo, (height, width) = photo.copy(), photo.shape
    photo[:24], photo[-24:, -230:] = 0, 0
    cv2.putText(photo, f"2024-03-09 {time} 21C", (4, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 255, 1, cv2.LINE_AA)
    cv2.putText(photo, "North Gate & Yard #4", (width - 226, height - 6), 0, 0.6, 255, 1, cv2.LINE_AA)
    return photo


def later(photo):
    return np.uint8(np.random.default_rng(0).normal(255 * (photo / 255) ** 0.7, 4).clip(0, 255))


def verified(*photos):
    """The first photo's end of the matches that were found, and of those that were verified."""
    found = (cv2.SIFT.create(enable_precise_upscale=True).detectAndCompute(photo, None) for photo in photos)
    (a, ours), (b, theirs) = ((cv2.KeyPoint.convert(points), descriptors) for points, descriptors in found)
    cameras = tuple(new_camera(number, photo.shape[::-1]) for number, photo in enumerate(photos))
    matches = match(ours, theirs)
    return a[matches.pairs[:, 0]], a[verify_matches(cameras, a, b, matches)[1].pairs[:, 0]]


OVERLAID = {
    "in the middle": (with_logo(A), with_logo(B)),
    "in other places": (with_logo(A, 0, 0), with_logo(B, 170, 30)),
    "grown with its photo": (with_logo(A), cv2.resize(with_logo(B), None, fx=1.5, fy=1.5)),
    "of another size": (with_logo(A), cv2.resize(with_logo(B), None, fx=1.25, fy=1.25)[:270, :360].copy()),
    "stored sideways": (with_logo(A), np.rot90(with_logo(B)).copy()),
    "captions": (with_captions(A, "10:15:42"), with_captions(B, "17:51:08")),
    "captions of two sizes": (with_captions(A, "10:15:42"), with_captions(painting(4, (320, 320)), "17:51:08")),
    "captions at night": (with_captions(A * 0 + 20, "01:15:42"), with_captions(A * 0 + 30, "03:51:08")),
}
TRUE = {
    "a copy": (A, A),
    "a copy that shows little": (with_logo(A * 0),) * 2,
    "a tripod": (with_captions(A, "10:15:42"), with_captions(later(A), "17:51:08")),
    "a tripod and a passer-by": (A, np.hstack([B[:, :100], later(A)[:, 100:]])),
    "tiles of a mosaic": (A[:, :220], later(A)[10:, 150:]),
    "a reduced copy": (A, cv2.resize(A, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)),
}


@pytest.mark.parametrize("name", OVERLAID)
def test_an_overlay_verifies_no_pair(name):
    found, kept = verified(*OVERLAID[name])
    assert len(found) > 40 and not len(kept)


@pytest.mark.parametrize("name", TRUE)
def test_a_scene_that_has_not_moved_is_no_overlay(name):
    found, kept = verified(*TRUE[name])
    assert len(kept) > max(40, 0.8 * len(found))


@pytest.mark.parametrize("moves", ["camera", "frame"])
def test_a_true_pair_keeps_its_matches_and_loses_those_of_its_logo(moves):
    room = Room("PINHOLE", photos=2, zoom=2)
    photos = (room.photo(0), room.photo(1)) if moves == "camera" else (A[:-20, :-30], A[20:, 30:])
    counts = []
    for given in photos, map(with_logo, photos):
        _, kept = verified(*given)
        beyond = np.maximum(abs(kept[:, 0] - 180) - 75, abs(kept[:, 1] - 135) - 45)
        counts.append(((beyond < 0).sum(), (beyond > 40).sum()))
    (_, plain), (on_logo, clear) = counts
    assert on_logo <= 2 and clear > 0.9 * plain > 50


def test_random_matches_verify_no_pair_but_a_few_true_ones_do():
    rng, cameras = np.random.default_rng(0), (new_camera(0, SIZE), new_camera(1, SIZE))
    for count in 40, 60, 100:
        a, b = np.float32(rng.uniform(0, SIZE, (2, count, 2)))
        assert not len(verify_matches(cameras, a, b, match(np.eye(count), np.eye(count)))[1].pairs)
    b[:20] = a[:20] + rng.uniform(5, 60, (20, 1)) * [1, 0]
    assert len(verify_matches(cameras, a[:30], b[:30], match(np.eye(30), np.eye(30)))[1].pairs) >= 20


def test_nearly_all_hopeless_pairs_are_dropped_before_ransac(monkeypatch):
    rng, cameras, estimated = np.random.default_rng(0), (new_camera(0, SIZE), new_camera(1, SIZE)), []
    nothing = pycolmap.TwoViewGeometry()
    monkeypatch.setattr(pycolmap, "estimate_two_view_geometry", lambda *given: estimated.append(given) or nothing)
    for count in range(0, 200, 4):
        a, b = np.float32(rng.uniform(0, SIZE, (2, count, 2)))
        verify_matches(cameras, a, b, Matches(np.indices((count, 2))[0], np.ones(count)))
    assert len(estimated) <= 5


@pytest.mark.parametrize(("true", "count"), [(16, 18), (20, 35), (35, 80)])
@pytest.mark.parametrize("factor", [1j, -0.4, 0.5 + 0.5j])
def test_a_weak_pair_is_not_hopeless_at_any_rotation_or_scale(true, count, factor):
    rng, size = np.random.default_rng(count), (1000, 1000)
    a, b = rng.uniform(0, 1000, (2, count, 2))
    moved = factor * (a[:true] @ [1, 1j] + rng.uniform(0, 60, true) - 500 - 500j) + 500 + 500j
    b[:true] = np.column_stack([moved.real, moved.imag])
    _, kept = verify_matches((new_camera(0, size), new_camera(1, size)), a, b, match(np.eye(count), np.eye(count)))
    assert np.isin(np.arange(true), kept.pairs[:, 0]).mean() > 0.9
