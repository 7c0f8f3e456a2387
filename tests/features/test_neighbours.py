import cv2
import numpy as np
import pytest
import torch
from kornia.feature import match_smnn
from photo_scenes import Room

from patchmill.features import match
from patchmill.features.pairs import neighbours
from patchmill.ingest import PatchmillError


@pytest.mark.parametrize("ratio", [0.7, 0.9, 1.0])
def test_the_matches_are_kornias_in_any_tiles(ratio, monkeypatch):
    monkeypatch.setattr(neighbours, "AT_ONCE", 1000)
    a, b = (torch.randn(count, 4, generator=torch.Generator().manual_seed(count)) for count in (150, 200))
    _, wanted = match_smnn(*(torch.nn.functional.normalize(x.double()) for x in (a, b)), ratio)
    pairs, similarities = match(a, b.numpy(), ratio=ratio)
    assert len(wanted) > 15
    assert pairs.tolist() == sorted(wanted.tolist())
    np.testing.assert_allclose(similarities, torch.cosine_similarity(a[pairs[:, 0]], b[pairs[:, 1]]), atol=1e-6)


@pytest.mark.parametrize("kind", ["signed", "positive", "sparse", "one large value", "crowded", "bits"])
def test_rough_products_change_no_match(kind, monkeypatch):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(1500, 64))
    values = np.stack([a, a[::-1] + rng.normal(size=a.shape) * rng.uniform(0.5, 2, (1500, 1))])
    kinds = {"positive": np.exp(values / 4), "sparse": values.clip(1) - 1, "crowded": values + 30, "bits": values > 0}
    a, b = (kinds | {"signed": values, "one large value": values + 20 * np.eye(64)[0]})[kind]
    assert neighbours.session() and len(a) * len(b) >= neighbours.AT_ONCE
    found = match(a, b, ratio=0.893).pairs
    monkeypatch.setattr(neighbours, "session", lambda: None)
    assert 100 < len(found) < 1400 and found.tolist() == match(a, b, ratio=0.893).pairs.tolist()


def test_a_repeated_descriptor_is_not_its_own_rival_and_a_zero_one_matches_nothing():
    a = np.float32([[0, 0], [1, 0], [1, 0], [0, 1]])
    assert match(a, a[::-1] + np.float32([0.1, 0]) * a[::-1, 1:], ratio=0.8).pairs.tolist() == [[1, 1], [3, 0]]
    assert match(a, a[:0]).pairs.shape == (0, 2)


@pytest.mark.parametrize(
    ("second", "ratio", "told"),
    [
        (np.ones((4, 3)), 0.9, r"shapes \(3, 4\) and \(4, 3\)"),
        ((np.ones((3, 2)), np.ones((3, 4))), 0.9, "without their keypoints"),
        (np.float32([[20.5, 300, 3, 0], [0, 7, 6, 90]]), 0.9, "these are keypoints"),
        (np.full((3, 4), np.nan), 0.9, "not all finite"),
        (np.ones((3, 4)), 90, "at most 1"),
    ],
)
def test_a_mistake_is_named(second, ratio, told):
    with pytest.raises(PatchmillError, match=told):
        match(np.ones((3, 4)), second, ratio=ratio)


@pytest.fixture(scope="module")
def views():
    room = Room("PINHOLE", photos=2)
    return room.photo(0), room.photo(1)


def opencvs_matches(a, b, norm):
    def passing(queries, among):
        found = cv2.BFMatcher(norm).knnMatch(queries, among, k=2)
        return {(best.queryIdx, best.trainIdx) for best, second in found if best.distance <= 0.777 * second.distance}

    return sorted(passing(a, b) & {pair[::-1] for pair in passing(b, a)})


@pytest.mark.parametrize("length", [32, 61, 64], ids=["ORB", "as long as AKAZE", "as long as BRISK"])
def test_bits_are_matched_by_hamming_distance_however_they_are_stored(views, length):
    found = (cv2.ORB.create().detectAndCompute(view, None)[1] for view in views)
    a, b = (np.unique(np.tile(packed, 2)[:, :length], axis=0) for packed in found)
    wanted = opencvs_matches(a, b, cv2.NORM_HAMMING)
    assert len(wanted) > 15
    unpacked = [np.unpackbits(packed, axis=1) for packed in (a, b)]
    for given in (a, b), np.int8([*a, *b]), np.float16([*a, *b]), unpacked, [bits > 0 for bits in unpacked]:
        first, second = given if len(given) == 2 else np.split(given, [len(a)])
        assert list(map(tuple, match(first, second, ratio=0.777).pairs)) == wanted


def test_bytes_that_are_rounded_values_are_not_taken_for_bits(views):
    a, b = (cv2.SIFT.create().detectAndCompute(view, None)[1] for view in views)
    for length in 128, 64:
        rounded = match(np.uint8(a[:, :length]), np.uint8(b[:, :length]))
        assert len(rounded.pairs) > 50
        np.testing.assert_array_equal(rounded.pairs, match(a[:, :length] / 512, b[:, :length] / 512).pairs)
