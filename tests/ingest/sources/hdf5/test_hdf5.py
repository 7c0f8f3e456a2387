import struct
import tracemalloc
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pytest
from array_files import assert_resumes, patches, read, write_hdf5
from numpy.testing import assert_array_equal

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources import open_source, outline
from patchmill.ingest.sources.source import BLOCK_BYTES

PATCHES = patches(6, 8, 12)
IDS = [5, 5, 9, 9, 9, 2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


def test_plain_hdf5_is_not_transposed(path):
    rows = read(write_hdf5(path, patches=PATCHES, labels=IDS))
    assert_array_equal(rows.pixels, PATCHES)
    assert rows.source.log_polar is None
    for flag in ("--patches-key", "--labels-key", "--confusers-key", "--axes"):
        assert flag in rows.reading


def test_the_users_keys_mean_julias_order(path):
    stored = PATCHES.transpose(0, 2, 1)
    write_hdf5(path, patches=stored, board_uid=list("aabbbé"), blob_id=IDS, image=IDS, confusers=stored[:2])
    rows = read(path)
    assert_array_equal(rows.pixels, [*PATCHES, *PATCHES[:2]])
    assert rows.labels == [*zip("aabbbé", IDS, strict=True), None, None]
    assert rows.source.log_polar


def test_blocks_are_views_of_about_the_block_size(path):
    stored = np.arange(600 * 64 * 64, dtype=np.float32).reshape(600, 64, 64)
    (part,) = open_source(write_hdf5(path, patches=stored, board_uid=["a"] * 600, blob_id=range(600))).parts
    blocks = [block.pixels for block in part.read(0)]
    assert [block.nbytes for block in blocks[:2]] == [BLOCK_BYTES] * 2
    assert all(block.swapaxes(1, 2).flags.c_contiguous for block in blocks)
    assert_array_equal(np.concatenate(blocks), stored.swapaxes(1, 2))


@pytest.mark.parametrize(
    "storage",
    [
        {"chunks": (1, 8, 12), "compression": "gzip"},
        {"chunks": (4, 3, 5), "compression": "lzf", "shuffle": True, "fletcher32": True},
        {"chunks": (6, 8, 12), "compression": "gzip", "shuffle": True},
        {"chunks": (6, 8, 12), "shuffle": True},
        {"chunks": (6, 8, 12)},
        {"chunks": (64, 8, 12), "maxshape": (None, 8, 12)},
        {"dtype": ">f4"},
    ],
)
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_every_kind_of_storage(path, storage, libver):
    with h5py.File(path, "w", libver=libver, userblock_size=1024) as file:
        file.create_dataset("patches", data=PATCHES, **storage)
        file.create_dataset("labels", data=IDS, compression="gzip")
    rows = read(path)
    assert_array_equal(rows.pixels, PATCHES, strict=True)
    assert rows.labels == IDS
    assert_resumes(path)


@pytest.mark.parametrize(
    ("number", "compress"), [(1, zlib.compress), (32015, lambda raw: pa.compress(raw, "zstd", True))]
)
def test_one_large_shuffled_chunk_is_read_in_bounded_memory(path, number, compress):
    stored = np.arange(4096, dtype=np.float32)[:, None, None] + np.eye(64, dtype=np.float32)
    with h5py.File(path, "w") as file:
        settings = {"chunks": stored.shape, "shuffle": True, "compression": number, "allow_unknown_filter": True}
        dataset = file.create_dataset("patches", stored.shape, "f4", **settings)
        dataset.id.write_direct_chunk((0, 0, 0), compress(stored.view(np.uint8).reshape(-1, 4).T.tobytes()))
    (part,) = open_source(path).parts
    row, arrow_peak = 1000, 0
    tracemalloc.start()
    for block in part.read(row):
        assert np.array_equal(block.pixels, stored[row : row + len(block)])
        row, arrow_peak = row + len(block), max(arrow_peak, pa.total_allocated_bytes())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row == 4096
    assert peak + arrow_peak < stored.nbytes / 2


def test_a_damaged_chunk_costs_only_its_rows(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("patches", data=PATCHES, chunks=(1, 8, 12), compression="gzip")
        file["patches"].id.write_direct_chunk((3, 0, 0), b"not deflate")
    rows = read(path)
    assert rows.bad == [3]
    assert_array_equal(rows.pixels[4:], PATCHES[4:])


def test_a_file_cut_after_opening_gives_bad_rows(path):
    (part,) = open_source(write_hdf5(path, patches=np.zeros((600, 64, 64), np.float32))).parts
    with path.open("r+b") as file:
        file.truncate(6_000_000)
    good, bad = part.read(0)
    assert (len(good), len(bad)) == (256, 344)
    assert "truncated" in bad.reason


def unknown_filter(file):
    settings = {"chunks": (3, 8, 12), "compression": 32026, "allow_unknown_filter": True}
    dataset = file.create_dataset("patches", (6, 8, 12), "f4", **settings)
    for row in (0, 3):
        dataset.id.write_direct_chunk((row, 0, 0), b"blosc")


def bomb(file):
    dataset = file.create_dataset("patches", (10**5, 64, 64), "f4", chunks=(10**5, 64, 64), compression="gzip")
    dataset.id.write_direct_chunk((0, 0, 0), zlib.compress(b""))


def half_written(file):
    file.create_dataset("patches", (300, 8, 12), "f4", chunks=(1, 8, 12), compression="gzip")[:150] = 1


def external_behind_soft_link(file):
    file["elsewhere"] = h5py.ExternalLink("other.h5", "/")
    file["patches"] = h5py.SoftLink("/elsewhere/patches")


def virtual(file):
    layout = h5py.VirtualLayout((6, 8, 12), "f4")
    layout[:] = h5py.VirtualSource("other.h5", "patches", (6, 8, 12))
    file.create_virtual_dataset("patches", layout)


def shared_members(file):
    group = file.create_group("0")
    for level in range(1, 25):
        inner = file.create_group(str(level))
        group["a"] = group["b"] = inner
        group = inner


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (unknown_filter, "compressed with Blosc2"),
        (bomb, "more than the file holds"),
        (external_behind_soft_link, "patches cannot be read"),
        (half_written, "only 150 of its 300 chunks"),
        (virtual, "other files"),
        (shared_members, "over and over"),
        (lambda file: file.update(patches=h5py.ExternalLink("other.h5", "patches")), "link to another file"),
        (
            lambda file: file.create_dataset("patches", (6, 8, 12), "f4", external=[("other.h5", 0, 2304)]),
            "other files",
        ),
        (lambda file: file.create_dataset("patches", (10**9, 64, 64), "f4"), "never written"),
        (lambda file: file.create_dataset("patches", (10**9, 64, 64), "f4", chunks=(1, 64, 64)), "only 0 of"),
        (lambda file: file.update(patches=np.zeros((2, 1025, 8), "u1")), "past the limit of 1024"),
        (lambda file: file.update(patches=np.zeros((2, 4096))), "not a stack of patches"),
        (lambda file: file.update(loop=file["/"]), "cycle"),
        (lambda file: file.update(patches=PATCHES, labels=IDS[:5]), "6 patches, but labels is 5"),
        (lambda file: file.update(patches=PATCHES[:0], labels=IDS), "0 patches, but there are labels"),
        (lambda file: file.update(patches=PATCHES, masks=PATCHES[:5]), "one mask for each patch"),
        (lambda file: file.update(patches=PATCHES, val=h5py.SoftLink("/gone")), "val cannot be read"),
    ],
)
def test_bad_files_are_refused_by_name(path, write, message):
    write_hdf5(path.with_name("other.h5"), patches=PATCHES)
    with h5py.File(path, "w") as file:
        write(file)
    with pytest.raises(PatchmillError, match=rf"a\.h5.*{message}"):
        read(path)


def test_soft_links_work_and_an_unreadable_bystander_is_named(path):
    write_hdf5(path, patches=h5py.SoftLink("/raw"), raw=PATCHES, notes=h5py.ExternalLink("other.h5", "/"))
    rows = read(path)
    assert_array_equal(rows.pixels, PATCHES)
    assert rows.source.left_out[0].startswith("notes (cannot be read")


def test_a_file_that_the_caller_has_open_can_be_read(path):
    with h5py.File(write_hdf5(path, patches=PATCHES, labels=list("aabbcc"))) as file:
        assert read(path).labels == list("aabbcc")
        assert file["patches"].shape == PATCHES.shape


def test_the_outline_of_a_large_group_is_short(path):
    lines = outline(write_hdf5(path, **{f"blobs/b{n}": PATCHES for n in range(100)}))
    assert lines[:2] == ["blobs/  group", "  b0  6 × 8 × 12 float32"]
    assert lines[21:] == ["  ... and 80 more"]


def write_tracks(path, **ids):
    with h5py.File(path, "w") as file:
        for name, track_id in ids.items():
            for kind, rows in (("tracks", slice(len(track_id))), ("untracked", slice(5, 6))):
                for key, values in (("patches", PATCHES), ("masks", 1 - PATCHES)):
                    stored = values[rows].transpose(0, 2, 1)
                    file.create_dataset(f"sequences/{name}/{kind}/{key}", data=stored, chunks=(1, 12, 8), compression=1)
            file[f"sequences/{name}/tracks/track_id"] = track_id
    return path


def test_tracks_with_global_ids(path):
    rows = read(write_tracks(path, a=[1, 1, 2], test=[3, 3]))
    assert rows.labels == [1, 1, 2, 3, 3, None, None]
    assert_array_equal(rows.pixels, PATCHES[[0, 1, 2, 0, 1, 5, 5]])
    assert_array_equal(rows.masks, 1 - PATCHES[[0, 1, 2, 0, 1, 5, 5]])
    assert rows.source.log_polar
    assert not rows.source.left_out
    assert {part.split for part in rows.source.parts} == {None}


def test_track_ids_that_restart_are_kept_apart_loudly(path):
    rows = read(write_tracks(path, a=[1, 2], b=[1, 1]))
    assert rows.labels[:4] == [("a", 1), ("a", 2), ("b", 1), ("b", 1)]
    assert "RESTART AT 1" in rows.reading
    assert read(path, track_ids="global").labels[:4] == [1, 2, 1, 1]


def test_other_recurring_track_ids_need_the_flag(path):
    with pytest.raises(PatchmillError, match="--track-ids"):
        read(write_tracks(path, a=[1, 2], b=[2, 3]))
    assert read(path, track_ids="per-sequence").labels[:4] == [("a", 1), ("a", 2), ("b", 2), ("b", 3)]


def test_encoded_images_are_named_as_the_cause(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("patches", (2,), h5py.vlen_dtype(np.uint8))[0] = list(b"\x89PNG")
    with pytest.raises(PatchmillError, match=r"Encoded images.*decode them"):
        read(tmp_path / "a.h5")


@pytest.mark.parametrize("find", [bytearray.index, bytearray.rindex], ids=["root", "inner group"])
def test_a_ring_in_a_heap_of_names_takes_no_memory(path, find):
    with h5py.File(path, "w") as file:
        file.create_group("train").update(patches=PATCHES, labels=IDS)
    stored = bytearray(path.read_bytes())
    free, data = struct.unpack_from("<2Q", stored, find(stored, b"HEAP") + 16)
    struct.pack_into("<Q", stored, data + free, free)
    path.write_bytes(stored)
    with pytest.raises(PatchmillError, match="the heap that holds its names is damaged"):
        open_source(path)
