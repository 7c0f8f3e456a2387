import io
import tarfile

import numpy as np
import pytest
import webdataset
from image_sources import assert_pixels, bad_rows, encoded, labels_of, noise, npy, rows_of

from patchmill.ingest import ingest
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.sources import open_source, outline
from patchmill.ingest.sources.source import ReadOptions

PIXELS = noise(4, 8, 10)
PNG = encoded(PIXELS[0])


def written(path, sample):
    with webdataset.TarWriter(str(path)) as writer:
        for row, patch in enumerate(PIXELS):
            writer.write({"__key__": f"set/{row:04}", **sample(row, patch)})
    return path


def packed(path, members):
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
@pytest.mark.parametrize("kind", ["png", "npy", "tiff", "crop.png"])
def test_what_webdataset_writes(tmp_path, name, kind):
    (part,) = open_source(written(tmp_path / name, lambda row, patch: {kind: patch, "cls": row - 1})).parts
    assert (labels_of(part), part.shape, part.names[1]) == ([None, 0, 1, 2], (8, 10), f"set/0001.{kind}")
    assert_pixels(part, PIXELS)
    assert [file.name for file in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("members", "keys", "label"),
    [
        ({"txt": "../7\n"}, (), "../7"),
        ({"txt": "a caption", "cls": 4}, (), 4),
        ({"label.npy": np.array(4)}, (), 4),
        ({"json": {"identity": ["a", 4]}}, (), ("a", 4)),
        ({"json": {"blob": 4, "board": "a"}}, (), ("a", 4)),
        ({"json": {"x": {"y": 4}, "z": "a"}, "cls": 1}, ("json/z", "json/x/y"), ("a", 4)),
        ({"json": {"label": 4, "is_confuser": True}}, (), None),
    ],
)
def test_labels(tmp_path, members, keys, label):
    path = written(tmp_path / "a.tar", lambda row, patch: {"png": patch, **members})
    assert labels_of(open_source(path, ReadOptions(labels_key=keys)).parts[0]) == [label] * 4


def test_masks_and_splits(tmp_path):
    def sample(row, patch):
        return {"png": patch, "json": {"label": 1, "split": "val"}} | ({"mask.npy": patch > 99} if row else {})

    (part,) = open_source(written(tmp_path / "a.tgz", sample)).parts
    assert part.masked and list(part.split) == ["val"] * 4
    unmasked, masked = part.read(0)
    assert unmasked.mask is None
    np.testing.assert_array_equal(masked.mask, (PIXELS[1:] > 99) * np.uint8(255), strict=True)


def test_several_candidates_need_a_choice(tmp_path):
    path = written(tmp_path / "a.tar", lambda row, patch: {"png": patch, "npy": ~patch, "json": {"a": 1}})
    with pytest.raises(PatchmillError, match=r"npy, png could each.*--patches-key"):
        open_source(path)
    assert {"json  4 members  json/a", "png  4 members  8×10, uint8 PNG"} < set(outline(path))
    source = open_source(path, ReadOptions(patches_key="npy"))
    assert_pixels(source.parts[0], ~PIXELS)
    assert source.parts[0].labels is None and "png" in source.left_out[0]


def test_mixed_formats_litter_and_bad_samples(tmp_path):
    members = {"README.md": b"hi", "./._0.png": b"x", "./0.PNG": PNG, "./0.cls": b"1", "../1.npy": npy(PIXELS[1])}
    members |= {"../1.cls": b"2", "2.cls": b"3", "3.png": PNG, "4.png": PNG[:50], "4.cls": b"4"}
    members |= {"5.png": "0.PNG", "5.cls": b"5", "6.npy": npy(np.array([{}])), "6.cls": b"6"}
    source = open_source(packed(tmp_path / "a.tar", members))
    np.testing.assert_array_equal(rows_of(source.parts[0])[:2], PIXELS[:2])
    reasons = bad_rows(source.parts[0])
    words = {2: "no patch", 3: "label is empty", 4: "cut short", 5: "link", 6: "pickled"}
    assert list(reasons) == list(words) and all(words[row] in reasons[row] for row in words)
    assert "README" in source.left_out[0]


def test_pickles_are_never_loaded(tmp_path):
    makes_a_folder = f"cos\nmkdir\n(V{tmp_path}/loaded\ntR.".encode()
    path = packed(tmp_path / "a.tar", {"0.png": PNG, "0.label.pyd": makes_a_folder})
    assert open_source(path).left_out == ["the label.pyd members (pickles are never loaded)"]
    with pytest.raises(PatchmillError, match=r"label\.pyd names nothing"):
        open_source(path, ReadOptions(labels_key=("label.pyd",)))
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"0.png": PNG, "1.png": PNG, "0.cls": b"1", "1.cls": b"1"}, "--sort=name"),
        ({"0.png": PNG, "0.json": b"{"}, r"damaged at or after 0\.json"),
        ({"0.png": PNG, "0.json": b"[" * 100000}, r"damaged at or after 0\.json"),
        ({"0.pth": b"x", "0.cls": b"1"}, "pickles are never loaded"),
        ({"0.pixels.npy": npy(PIXELS), "0.range.npy": npy(np.zeros((4, 2)))}, "shard of a Patchmill corpus"),
    ],
)
def test_refusals(tmp_path, members, message):
    with pytest.raises(PatchmillError, match=message):
        open_source(packed(tmp_path / "a.tar", members))


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_tar_cut_anywhere_is_refused(tmp_path, name):
    path = written(tmp_path / name, lambda row, patch: {"png": patch, "cls": row})
    data = path.read_bytes()
    lengths = range(512, len(data.rstrip(b"\0")) + 512, 256) if name == "a.tar" else range(400, len(data), 13)
    for length in lengths:
        path.write_bytes(data[:length])
        with pytest.raises(PatchmillError, match=rf"{name} is cut short"):
            open_source(path)


def test_a_damaged_header_is_not_taken_for_the_end(tmp_path):
    path = packed(tmp_path / "a.tar", {"0.png": PNG, "1.png": PNG})
    path.write_bytes(path.read_bytes().replace(b"1.png", b"9.png"))
    with pytest.raises(PatchmillError, match=r"after 0\.png"):
        open_source(path)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"a0.0.png": PNG, "a0.0.cls": b"1", "b1.5.png": PNG, "b1.5.cls": b"1"}, "no dots in its keys"),
        ({"a.png": PNG, "a.cls": b"1", "b1.5.png": PNG, "b1.5.cls": b"1"}, "no dots in its keys"),
        ({"a.jpg.png": PNG, "a.jpg.cls": b"1"}, "no dots in its keys"),
        ({"cat/0.png": PNG, "dog/1.png": PNG}, "unpack it"),
    ],
)
def test_a_tar_that_is_no_webdataset_is_told_the_cause(tmp_path, members, cause):
    with pytest.raises(PatchmillError, match=cause):
        ingest(packed(tmp_path / "a.tar", members), tmp_path / "corpus")
