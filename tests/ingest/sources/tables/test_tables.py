import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from array_files import CASES
from image_sources import assert_pixels, bad_rows, encoded, labels_of, noise, npy, rows_of, said

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources import open_source, outline
from patchmill.ingest.sources.source import ReadOptions

PIXELS = noise(7, 8, 8)
LABELS = [3, 3, 5, 5, -1, 9, 9]


def write(path, columns, form="parquet"):
    table = pa.table(columns)
    if form == "parquet":
        pq.write_table(table, path, row_group_size=3, write_page_checksum=True)
        return path
    options = pa.ipc.IpcWriteOptions(compression="lz4" if form == "feather" else None)
    with (pa.ipc.new_stream if form == "stream" else pa.ipc.new_file)(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=3)
    return path


@pytest.fixture
def read(tmp_path):
    return lambda columns, **options: open_source(write(tmp_path / "t", columns), ReadOptions(**options))


def tensor(stack):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(stack))


def flat(stack):
    return pa.FixedSizeListArray.from_arrays(stack.ravel(), stack[0].size)


COLUMNS = {
    "flat": flat(PIXELS),
    "flat lists": pa.array(list(PIXELS.reshape(7, -1))),
    "nested": pa.array(PIXELS.tolist(), pa.large_list(pa.list_(pa.uint8()))),
    "nested fixed": pa.array(PIXELS.tolist(), pa.list_(pa.list_(pa.uint8(), 8), 8)),
    "tensor": tensor(PIXELS),
    "permuted tensor": pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.uint8(), (8, 8), permutation=(1, 0)), flat(PIXELS.swapaxes(1, 2))
    ),
    "channels moved": pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([PIXELS] * 3, -1).transpose(0, 3, 1, 2)),
    "colour tensor": tensor(np.stack([PIXELS] * 3, -1)),
    "png": pa.array(map(encoded, PIXELS)),
    "hugging face": pa.array([{"bytes": encoded(patch), "path": "x.png"} for patch in PIXELS]),
    "npy": pa.array([npy(np.asfortranarray(patch)) for patch in PIXELS], pa.large_binary()),
}


@pytest.mark.parametrize("form", ["parquet", "file", "feather", "stream"])
@pytest.mark.parametrize("column", COLUMNS)
def test_every_kind_of_column_in_every_format(tmp_path, form, column):
    source = open_source(write(tmp_path / "t", {"crop": COLUMNS[column], "label": LABELS, "id": range(7)}, form))
    (part,) = source.parts
    assert (part.key, part.shape, part.masked) == ("crop", (8, 8), False)
    assert labels_of(part) == [3, 3, 5, 5, None, 9, 9]
    assert_pixels(part, PIXELS)
    assert ("taken to be square" in said(source)) == column.startswith("flat")


@pytest.mark.parametrize("dtype", ["u2", "f2", "f4", "f8"])
def test_types_are_kept_and_axes_can_be_overridden(read, dtype):
    pixels = noise(7, 6, 9, dtype=dtype)
    assert_pixels(read({"patch": tensor(pixels)}).parts[0], pixels)
    (part,) = read({"patch": tensor(pixels.reshape(7, 1, 6, 9))}, axes="ncwh").parts
    assert (part.shape, part.labels) == ((9, 6), None)
    assert_pixels(part, pixels.swapaxes(1, 2))


VALID = noise(7, 8, 8, seed=1) > 99


@pytest.mark.parametrize(
    "columns",
    [
        {"patch": tensor(PIXELS), "mask": pa.array(VALID.tolist())},
        {"patch": tensor(PIXELS), "mask": flat(VALID.astype("u1"))},
        {"patch": COLUMNS["png"], "valid": [encoded(mask * np.uint8(255)) for mask in VALID]},
        {"patch": tensor(np.stack([PIXELS, VALID * np.uint8(255)], 1))},
    ],
)
def test_masks(read, columns):
    source = read(columns)
    (part,) = source.parts
    assert part.masked and not source.left_out
    assert_pixels(part, PIXELS)
    np.testing.assert_array_equal(
        np.concatenate([block.mask for block in part.read(0)]), VALID * np.uint8(255), strict=True
    )


@pytest.mark.parametrize(
    ("columns", "keys", "labels"),
    [
        ({"Identity": pa.array(["7", "007"]).dictionary_encode()}, (), ["7", "007"]),
        ({"label": [1.0, -1.0]}, (), [1, None]),
        ({"label": [b"a", b"b"]}, (), ["a", "b"]),
        ({"label": [[1, 2], [1, 3]]}, (), [(1, 2), (1, 3)]),
        ({"label": [{"blob": 1, "board": "a"}, {"blob": 1, "board": "b"}]}, (), [("a", 1), ("b", 1)]),
        ({"blob_id": [1, 1], "board_uid": ["a", "b"]}, (), [("a", 1), ("b", 1)]),
        ({"m": [{"x": {"y": 4}, "z": "a"}] * 2, "n": [1, 2]}, ("m/x/y", "n"), [(4, 1), (4, 2)]),
        ({"label": [4, None], "is_confuser": [False, True]}, (), [4, None]),
    ],
)
def test_labels(read, columns, keys, labels):
    (part,) = read({"patch": tensor(PIXELS[:2]), **columns}, labels_key=keys).parts
    assert labels_of(part) == labels
    assert not bad_rows(part)


def test_splits_and_nested_patches(read, tmp_path):
    views = pa.StructArray.from_arrays([COLUMNS["hugging face"], flat(PIXELS[::-1])], ["left", "right"])
    columns = {"views": views, "label": LABELS, "box": [[1, 2, 3, 4]] * 7, "split": ["validation"] + ["train"] * 6}
    with pytest.raises(PatchmillError, match=r"views/left, views/right could each.*--patches-key"):
        read(columns)
    assert "views/left  binary: 8×8, uint8 PNG" in outline(tmp_path / "t")
    source = read(columns, patches_key="views/right")
    assert_pixels(source.parts[0], PIXELS[::-1])
    assert list(source.parts[0].split) == ["val"] + ["train"] * 6
    assert source.left_out == ["column views/left (8×8, uint8 PNG)"]


def test_faulty_cells_are_bad_rows(read):
    patches = PIXELS.tolist()
    patches[0], patches[2][3], patches[3][0][0], patches[4] = None, [1], None, [[1] * 4] * 4
    (part,) = read({"patch": patches, "label": [1, 1, 1, 1, 1, None, 2]}).parts
    assert list(bad_rows(part)) == [0, 2, 3, 5]
    assert rows_of(part)[4].shape == (4, 4)
    np.testing.assert_array_equal(rows_of(part, 5)[1], PIXELS[6])
    cells = [None, {"bytes": None}, {"bytes": b"text"}, {"bytes": npy(np.array([{}]))}, {"bytes": npy(PIXELS[0])}]
    reasons = bad_rows(read({"image": cells}).parts[0])
    assert list(reasons) == [0, 1, 2, 3] and "pickled" in reasons[3]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"path": ["a.png"], "label": [1]}, {}, "none of its columns"),
        ({"patch": [[1] * 50]}, {}, r"row 0: its shape \(50,\) is not"),
        ({"patch": tensor(noise(1, 2, 1025))}, {}, "1024"),
        ({"patch": flat(np.zeros((1, 2049, 2049), "u1"))}, {}, "4,198,401 values"),
        ({"patch": tensor(noise(1, 9, 8, 8))}, {}, "not that of one patch"),
        ({"patch": tensor(PIXELS[:2]), "label": [1, 0.5]}, {}, "row 1: label holds 0.5"),
        ({"patch": tensor(PIXELS)}, {"axes": "nchw"}, "axes nchw.*--axes"),
        ({"patch": tensor(PIXELS)}, {"patches_key": "x"}, "among patch"),
        ({"patch": tensor(PIXELS)[:0]}, {}, "no rows"),
    ],
)
def test_refusals(read, columns, options, message):
    with pytest.raises(PatchmillError, match=message):
        read(columns, **options)


@pytest.mark.parametrize("form", ["parquet", "file", "stream"])
@pytest.mark.parametrize("cut", [8, 300])
def test_a_table_cut_short_is_refused(tmp_path, form, cut):
    path = write(tmp_path / "t", {"patch": tensor(PIXELS), "label": LABELS}, form)
    path.write_bytes(path.read_bytes()[:-cut])
    with pytest.raises(PatchmillError, match="cut short"):
        open_source(path)


def test_damage_costs_one_row_group_and_no_labels(tmp_path):
    path = write(tmp_path / "t", {"patch": COLUMNS["png"], "label": LABELS})
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset + 100] ^= 1
    path.write_bytes(data)
    (part,) = open_source(path).parts
    assert list(bad_rows(part)) == [3, 4, 5]
    assert labels_of(part)[3] == 5


def test_one_huge_row_group_is_streamed(tmp_path):
    pixels = noise(6000, 64, 64, dtype="f4")
    pq.write_table(pa.table({"patch": tensor(pixels)}), tmp_path / "t", use_dictionary=False, compression=None)
    before, row = pa.total_allocated_bytes(), 777
    for block in open_source(tmp_path / "t").parts[0].read(row):
        assert pa.total_allocated_bytes() - before < pixels.nbytes / 3
        assert np.array_equal(block.pixels, pixels[row : row + len(block)])
        row += len(block)
    assert row == len(pixels)
    (tmp_path / "t").unlink()


def test_categories_as_polars_writes_them():
    (part,) = open_source(CASES / "polars.arrow").parts
    assert np.bincount(part.labels.codes).tolist() == [4] * 10
    assert np.shape(rows_of(part)) == (40, 16, 16)


@pytest.mark.parametrize("form", ["parquet", "feather", "stream"])
def test_a_name_that_is_not_utf_8(tmp_path, form):
    path = write(tmp_path / "t", {"patch": PIXELS.tolist(), "label": LABELS}, form).rename(tmp_path / "caf\udce9")
    np.testing.assert_array_equal(rows_of(open_source(path).parts[0]), PIXELS)
