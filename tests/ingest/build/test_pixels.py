"""What storing does to a pixel's value."""

import numpy as np
import pytest
from corpora import assert_faithful, floats, save_npz, values_of
from image_sources import noise
from numpy.testing import assert_allclose, assert_array_equal

from patchmill.ingest import PatchmillError, ingest


@pytest.fixture
def stored(tmp_path):
    return lambda patches, **flags: ingest(save_npz(tmp_path / "a.npz", patches), tmp_path / "corpus", **flags)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (-0.1, 1.3), (0, 1e-6), (0, 1e-30), (0.5, 1e-3), (-1e16, 2e16)])
def test_the_error_is_at_most_a_510th_of_each_patchs_own_range(stored, offset, scale):
    patches = (offset + scale * floats(70, 64, 64) * floats(70, 1, 1, seed=1)).astype(np.float32)
    corpus = stored(patches)
    error = np.abs(values_of(corpus) - patches.astype(np.float64)).max((1, 2))
    rounding = 4 * np.finfo(np.float32).eps * np.abs(patches).max((1, 2))
    assert np.all(error <= np.ptp(patches, (1, 2)) / 510 + rounding)
    assert corpus.manifest.shards[0].precision.relative_error == pytest.approx(1 / 510)
    assert all(np.all(np.ptp(sample.pixels, (1, 2)) == 255) for sample in corpus)


def test_flat_patches_are_exact_and_marked(stored):
    patches = np.broadcast_to(np.float32([0, -0.0, 0.3, -5])[:, None, None], (4, 8, 8))
    corpus = stored(patches)
    assert_array_equal(values_of(corpus), patches)
    assert not any(sample.range[:, 1].any() for sample in corpus)
    assert corpus.patch_index["flat"].to_pylist() == [True] * 4


def test_bytes_are_stored_exactly(stored):
    patches = noise(6, 8, 8) // 3 + 20
    for sample in stored(patches):
        assert_array_equal(sample.pixels, patches[sample.origins[0].rows], strict=True)
        assert_array_equal(sample.range, np.float32([[0, 1 / 255]] * 2))


@pytest.mark.parametrize("pixels", ["float16", "float32"])
def test_floats_on_request(stored, pixels):
    patches = 3 * floats(6, 8, 8) - 1
    corpus = stored(patches, pixels=pixels)
    assert corpus[0].pixels.dtype == pixels
    assert_array_equal(values_of(corpus), patches.astype(pixels))


def test_a_value_past_float16_is_refused(stored):
    with pytest.raises(PatchmillError, match="row 0: a pixel is too large"):
        stored(1e6 * floats(2, 8, 8), pixels="float16")


def test_shrinking_does_not_alias(stored):
    stripes = np.broadcast_to(np.float32(np.arange(96) % 3 == 1), (2, 96, 96))
    assert_allclose(values_of(stored(stripes, size=32))[:, :, 3:-3], 1 / 3, atol=0.01)


def test_resizing_keeps_positions_and_axes(stored):
    ramp = np.broadcast_to(np.float32(np.arange(48) + 0.5)[:, None] / 48, (2, 48, 20))
    resized = values_of(stored(ramp, size=(16, 10), pixels="float32"))
    assert resized.shape == (2, 16, 10)
    assert_allclose(resized[0, 3:-3, 5], (np.arange(3, 13) + 0.5) / 16, atol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_any_source_makes_the_round_trip(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    dtype, shape = one_of("u1", "u2", "f2", "f4", ">f4", "f8"), (rng.integers(41, 150), *rng.integers(5, 40, 2))
    full_scale = np.iinfo(dtype).max if dtype[0] == "u" else 1
    patches = (full_scale * rng.random(shape)).astype(dtype, order=one_of("C", "F"))
    labels = rng.integers(one_of(0, -20), rng.integers(1, 30), len(patches)).clip(-1)
    masks = one_of({}, {"masks": rng.random(shape) < rng.choice([0.8, 2], (len(patches), 1, 1))})
    flags = {"pixels": one_of("uint8", "float16", "float32"), "compress": one_of(None, "lz4")}
    source = save_npz(tmp_path / "a.npz", patches, labels, **masks)
    corpus = ingest(source, tmp_path / "corpus", shard_size=one_of(50_000, 10**8), workers=one_of(1, 3), **flags)

    order = rng.permutation(len(patches))
    rows = corpus.patch_index["row"].to_numpy()[order]
    samples, views = corpus.locate(order)
    pixels, ranges, mask = corpus.gather(samples, views)
    values = ranges[:, :1, None] + ranges[:, 1:, None] * pixels
    assert sorted(rows) == list(range(len(patches)))
    assert [corpus.label(sample) for sample in samples] == [None if label < 0 else label for label in labels[rows]]
    error = {"uint8": 1 / 510, "float16": 2**-12, "float32": 0}[flags["pixels"]]
    assert_allclose(values, patches[rows].astype(float) / full_scale, 0, error + 1e-6)
    assert np.array_equal(mask, 255 * masks["masks"][rows]) if masks else mask is None
    assert_faithful(corpus, source)
