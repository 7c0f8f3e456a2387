import numpy as np
import pytest
import torch
from kornia.feature import match_smnn

from patchmill.features import match, neighbours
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


def test_a_repeated_descriptor_is_not_its_own_rival_and_a_zero_one_matches_nothing():
    a = np.float32([[0, 0], [1, 0], [1, 0], [0, 1]])
    assert match(a, a[::-1] + np.float32([0.1, 0]) * a[::-1, 1:], ratio=0.8).pairs.tolist() == [[1, 1], [3, 0]]
    assert match(a, a[:0]).pairs.shape == (0, 2)


@pytest.mark.parametrize(
    ("second", "ratio", "told"),
    [
        (np.ones((4, 3)), 0.9, r"shapes \(3, 4\) and \(4, 3\)"),
        ((np.ones((3, 2)), np.ones((3, 4))), 0.9, "without their keypoints"),
        (np.full((3, 4), np.nan), 0.9, "not all finite"),
        (np.ones((3, 4)), 90, "at most 1"),
    ],
)
def test_a_mistake_is_named(second, ratio, told):
    with pytest.raises(PatchmillError, match=told):
        match(np.ones((3, 4)), second, ratio=ratio)
