"""The ways to a corpus's patches all give the same ones, and none gives unchecked bytes."""

import lz4.block
import numpy as np
import pytest
from corpora import floats, save_npz

from patchmill.ingest import DamagedCorpusError, ingest
from patchmill.ingest.corpus.lz4_blocks import block_bound, compress, inflate
from patchmill.ingest.corpus.reading import Rows


@pytest.fixture(scope="module", params=["uint8", "float32"])
def corpora(request, tmp_path_factory):
    """Plain and compressed. Flat patches make short blocks, one of them at the very end of each tar."""
    folder, patches = tmp_path_factory.mktemp("gather"), floats(120, 48, 40)
    patches[2::3] = 0.5
    masks = np.ones(patches.shape, bool)
    masks[::7, :5] = False
    source = save_npz(folder / "a.npz", patches, np.arange(120) // 6, masks=masks)
    flags = {"pixels": request.param, "shard_size": 200_000}
    return [ingest(source, folder / str(codec), compress=codec, **flags) for codec in (None, "lz4")]


def picks(corpus):
    count = corpus.views.sum()
    return corpus.locate(np.random.default_rng(0).permutation(3 * count) % count)


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)


def test_gathering_gives_the_samples_own_views(corpora):
    for corpus in corpora:
        assert len(corpus.manifest.shards) > 1
        samples, views = picks(corpus)
        plain = {sample.label: sample for sample in corpora[0]}
        expected = [plain[corpus.label(sample)].pixels[view] for sample, view in zip(samples, views, strict=True)]
        np.testing.assert_array_equal(corpus.gather(samples, views).pixels, expected)


def test_blocks_are_raw_lz4(corpora):
    corpus = corpora[1]
    samples, views = picks(corpus)
    expected, size = corpus.gather(samples, views), corpus.manifest.encoding.patch_bytes
    out, slots = Rows(*map(np.zeros_like, expected)), np.zeros((len(samples), block_bound(size) + 3), np.uint8)
    sizes = corpus.gather_blocks(samples, views, slots.ravel(), out)
    inflated = [lz4.block.decompress(slot[:length].tobytes(), size) for slot, length in zip(slots, sizes, strict=True)]
    assert inflated == [patch.tobytes() for patch in expected.pixels]
    assert_same(out[1:], expected[1:])
    assert not out.pixels.any()
    with pytest.raises(ValueError, match="room"):
        corpus.gather_blocks(samples, views, slots.ravel()[: len(samples) * size], out)


@pytest.mark.parametrize("size", [1, 2**16 - 300, 2**16, 2**20, 2**22])
def test_patches_of_any_size_inflate(size):
    patches = np.random.default_rng(0).integers(0, [[256], [2]], (2, size), np.uint8)
    blocks = compress(patches)
    sizes = np.array([len(block) for block in blocks])
    tar = np.frombuffer(bytes(512) + b"".join(blocks), np.uint8)
    np.testing.assert_array_equal(inflate(tar, 512 + np.cumsum(sizes) - sizes, sizes, size), patches)


def test_shards_read_into_memory_are_checked_again(corpora):
    for corpus in corpora:
        tars = [np.empty(corpus.shard_size(shard) + 5, np.uint8) for shard in range(len(corpus.manifest.shards))]
        for shard, tar in enumerate(tars):
            corpus.read_shard(shard, tar)
        served = corpus.served_from(tars.__getitem__)
        assert_same(served.gather(*picks(corpus)), corpus.gather(*picks(corpus)))
        tars[0][corpus.index["pixels_offset"][0].as_py()] ^= 1
        served.distrust(0)
        for damaged in served, corpus.served_from(tars.__getitem__):
            with pytest.raises(DamagedCorpusError, match="fails its checksum"):
                damaged.gather(*picks(corpus))
