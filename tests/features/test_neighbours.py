import numpy as np
import pytest
import torch
from kornia.feature import match_smnn

from patchmill.features import neighbours
from patchmill.features.neighbours import mutual_neighbours


@pytest.mark.parametrize("ratio", [0.7, 0.9, 1.0])
def test_the_matches_are_kornias_in_any_tiles(ratio, monkeypatch):
    monkeypatch.setattr(neighbours, "AT_ONCE", 1000)
    a, b = (torch.randn(count, 4, generator=torch.Generator().manual_seed(count)) for count in (150, 200))
    _, wanted = match_smnn(*(torch.nn.functional.normalize(x.double()) for x in (a, b)), ratio)
    assert len(wanted) > 15
    assert mutual_neighbours(a.numpy(), b.numpy(), ratio).pairs.tolist() == sorted(wanted.tolist())


def test_a_repeated_descriptor_is_not_its_own_rival_and_a_zero_one_matches_nothing():
    a = np.float32([[0, 0], [1, 0], [1, 0], [0, 1]])
    assert mutual_neighbours(a, a[::-1] + np.float32([0.1, 0]) * a[::-1, 1:], 0.8).pairs.tolist() == [[1, 1], [3, 0]]
    assert mutual_neighbours(a, a[:0]).pairs.shape == (0, 2)
