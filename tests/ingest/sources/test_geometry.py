from pathlib import Path

import numpy as np
import pytest
from corpora import floats, save_npz
from PIL import Image

from patchmill.ingest import ingest
from patchmill.ingest.sources.geometry import look_of

HPATCHES = Path(__file__).parents[4] / "shared/hpatches/ref.png"
ANGLE, RADIUS = np.meshgrid(np.arange(32) * np.pi / 16, np.geomspace(0.1, 1, 32), indexing="ij")


def scenes(x, y):
    """Smooth random pictures, sampled at these points."""
    u, v, phase = np.random.default_rng(0).normal(0, 4, (3, 12, 64, 1, 1))
    return np.sin(u * x + v * y + phase).sum(0).astype(np.float32)


LOG_POLAR = scenes(RADIUS * np.cos(ANGLE), RADIUS * np.sin(ANGLE))
SQUARE = scenes(*np.mgrid[-1:1:32j, -1:1:32j])


@pytest.mark.parametrize(
    ("patches", "look"),
    [
        (LOG_POLAR, "log-polar"),
        (LOG_POLAR.transpose(0, 2, 1), "transposed"),
        (SQUARE, "cartesian"),
        (SQUARE + SQUARE[:, ::-1], "unclear"),
        (SQUARE + SQUARE[:, :, ::-1] + floats(64, 32, 32) / 2, "unclear"),
        (LOG_POLAR[:3], "unclear"),
        (floats(64, 32, 32), "unclear"),
        (np.ones((64, 32, 32)), "unclear"),
    ],
)
def test_looks(patches, look):
    assert look_of(patches) == look


@pytest.mark.skipif(not HPATCHES.exists(), reason="the real HPatches strip is not in ../shared/hpatches")
def test_real_square_crops_look_cartesian():
    assert look_of(np.asarray(Image.open(HPATCHES).convert("L")).reshape(-1, 65, 65)) == "cartesian"


def test_ingest_goes_by_the_look_unless_told(tmp_path, caplog):
    assert ingest(save_npz(tmp_path / "a.npz", LOG_POLAR), tmp_path / "a").log_polar
    assert not ingest(save_npz(tmp_path / "b.npz", SQUARE), tmp_path / "b").log_polar
    assert ingest(tmp_path / "b.npz", tmp_path / "c", geometry="log-polar").log_polar
    assert not caplog.text
    ingest(save_npz(tmp_path / "d.npz", LOG_POLAR.transpose(0, 2, 1)), tmp_path / "d", axes="nhw")
    assert "swap h and w in --axes" in caplog.text
