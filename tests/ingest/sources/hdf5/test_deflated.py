"""Chunks that threads inflate give the corpus that the same values give when stored plainly."""

import json
import zlib

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from patchmill.ingest import PatchmillError, ingest
from patchmill.ingest.sources import open_source
from patchmill.ingest.sources.patches import pieces_of
from patchmill.ingest.sources.source import BadRows, ReadOptions

ROWS = 601
VALUES = np.random.default_rng(0).random((ROWS, 64, 60), np.float32)
MASKS = (np.arange(60) < np.arange(ROWS)[:, None, None] % 70).repeat(64, axis=1).astype(np.float32)
LABELS = np.arange(ROWS) % 50
BY_PATCH = {"chunks": (1, 64, 60), "compression": 1}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def save(path, storage, values=VALUES, masks=None, libver="earliest"):
    """`masks` is how they are stored, if there are any."""
    with h5py.File(path, "w", libver=libver, userblock_size=1024) as file:
        file.create_dataset("patches", data=values, **storage)
        file["labels"] = LABELS
        if masks is not None:
            file.create_dataset("masks", data=MASKS, **masks)
    return path


def replace_chunk(path, row, data):
    with h5py.File(path, "r+") as file:
        file["patches"].id.write_direct_chunk((row, 0, 0), data)


def is_shared_out(path):
    (part,) = open_source(path).parts
    return bool(list(part.pieces(0)))


def pixels_of(path, start=0, **options):
    """The pieces are read last first, since threads may take them in any order."""
    (part,) = open_source(path, ReadOptions(**options)).parts
    blocks = dict(numbered for piece in reversed(list(pieces_of(part, start))) for numbered in piece)
    return np.concatenate([blocks[row].pixels for row in sorted(blocks)])


@pytest.mark.parametrize(
    ("storage", "shared"),
    [
        (BY_PATCH, True),
        (BY_PATCH | {"shuffle": True, "dtype": ">f8"}, True),
        ({"chunks": (7, 9, 16), "compression": 1, "shuffle": True}, True),
        ({"chunks": (100, 64, 60), "compression": 1, "maxshape": (None, 64, 60)}, True),
        ({"chunks": (8, 9, 16), "compression": 1, "maxshape": (None, 90, 90)}, True),
        ({"chunks": (8, 9, 16), "compression": 1, "maxshape": (ROWS, None, 60)}, True),
        ({"chunks": (300, 8, 60), "compression": 1}, False),
        (BY_PATCH | {"fletcher32": True}, False),
        (BY_PATCH | {"compression": "lzf"}, False),
    ],
)
@pytest.mark.parametrize("libver", ["earliest", "v108", "latest"])
def test_every_kind_of_chunk(path, storage, shared, libver):
    save(path, storage, libver=libver)
    assert is_shared_out(path) == (shared and libver != "latest")
    for start in 0, 283, ROWS - 1:
        assert_array_equal(pixels_of(path, start), VALUES[start:])


def test_patches_along_the_last_axis(path):
    save(path, {"chunks": (64, 7, 5), "compression": 1}, VALUES.transpose(1, 2, 0))
    assert_array_equal(pixels_of(path, 3, axes="hwn"), VALUES[3:])


def test_reading_can_start_among_the_views_of_an_identity(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("patches", data=VALUES[:600].reshape(100, 6, 64, 60), chunks=(2, 4, 64, 60), compression=1)
    assert is_shared_out(path)
    assert_array_equal(pixels_of(path, 9), VALUES[9:600])


def test_integers_narrower_than_their_bytes_are_left_to_hdf5(path):
    kind, levels = h5py.h5t.STD_U16LE.copy(), (VALUES * 4095).astype(np.uint16)
    kind.set_precision(12)
    kind.set_offset(4)
    with h5py.File(path, "w") as file:
        kind.commit(file.id, b"kind")
        file.create_dataset("patches", VALUES.shape, file["kind"], **BY_PATCH)[:] = levels
    assert_array_equal(pixels_of(path), levels)


def test_a_chunk_that_skipped_its_filter(path):
    with h5py.File(path, "w") as file:
        patches = file.create_dataset("patches", VALUES.shape, "f4", **BY_PATCH)
        patches[1:] = VALUES[1:]
        patches.id.write_direct_chunk((0, 0, 0), VALUES[0].tobytes(), filter_mask=1)
    assert_array_equal(pixels_of(path), VALUES)


@pytest.mark.parametrize("masks", [BY_PATCH, {"chunks": (5, 32, 60), "compression": 1}, {}])
def test_the_storage_and_the_workers_change_no_shard(tmp_path, path, masks):
    plain = ingest(save(path, {}, masks={}), tmp_path / "plain")
    chunked = ingest(save(path, BY_PATCH, masks=masks), tmp_path / "chunked", workers=5)
    assert chunked.manifest.files == plain.manifest.files


WHOLE = zlib.compress(VALUES[300].tobytes())


@pytest.mark.parametrize(
    "chunk",
    [
        b"not deflate",
        WHOLE[:-9],
        WHOLE[:-1] + bytes([WHOLE[-1] ^ 1]),
        zlib.compress(b"short"),
        zlib.compress(bytes(10**6)),
    ],
    ids=["garbage", "cut", "checksum", "short", "long"],
)
def test_a_damaged_chunk_costs_only_its_row(tmp_path, path, chunk):
    replace_chunk(save(path, BY_PATCH), 300, chunk)
    with pytest.raises(PatchmillError, match=r"patches, row 300: its .*chunk.*--skip-bad"):
        ingest(path, tmp_path / "refused")
    corpus = ingest(path, tmp_path / "corpus", skip_bad=True)
    (listing,) = corpus.path.glob("skipped-*")
    assert [json.loads(line)["row"] for line in listing.read_text().splitlines()] == [300]
    assert corpus.views.sum() == ROWS - 1


def test_a_row_without_a_label_is_found_in_any_piece(tmp_path, path):
    with h5py.File(save(path, BY_PATCH), "r+") as file:
        del file["labels"]
        file["labels"] = np.where(np.arange(ROWS) == 400, np.nan, LABELS)
    with pytest.raises(PatchmillError, match="row 400"):
        ingest(path, tmp_path / "corpus")


def test_a_file_cut_while_it_is_read_gives_bad_rows(path):
    (part,) = open_source(save(path, BY_PATCH)).parts
    *_, last = pieces_of(part)
    with path.open("r+b") as file:
        file.truncate(10_000)
    assert {block.reason for _, block in last} == {"its compressed chunk is damaged or cut off"}


@pytest.mark.parametrize("at", [0, 5, 7, 24, 28, 33, 39, 64, 71], ids=lambda at: f"byte {at}")
def test_damage_to_the_index_never_gives_wrong_pixels(path, at):
    (part,) = open_source(save(path, BY_PATCH)).parts
    stored = bytearray(path.read_bytes())
    stored[stored.rindex(b"TREE\x01\x00") + at] ^= 0xF0
    path.write_bytes(stored)
    for piece in part.pieces(0):
        row = piece.rows.start
        for block in piece.blocks:
            if not isinstance(block, BadRows):
                assert_array_equal(block.pixels, VALUES[row : row + len(block)])
            row += len(block)
        assert row == piece.rows.stop


@pytest.mark.parametrize(("at", "bits"), [(32, 1), (39, 128), (40, 1), (56, 1)])
def test_a_chunk_whose_place_is_damaged_is_not_read_as_zeros(path, at, bits):
    stored = bytearray(save(path, BY_PATCH).read_bytes())
    stored[stored.rindex(b"TREE\x01\x00") + at] ^= bits
    path.write_bytes(stored)
    with pytest.raises(PatchmillError, match="index is damaged"):
        open_source(path)
