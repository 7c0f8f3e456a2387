"""COLMAP's files are read as COLMAP reads them, and damage to them is refused."""

import shutil

import numpy as np
import pytest
from photo_scenes import pycolmap

from patchmill.ingest import PatchmillError
from patchmill.ingest.photos.scenes.colmap_files import read_model

STEMS = "cameras", "images", "points3D", "rigs", "frames"


@pytest.fixture(scope="module")
def reconstruction():
    pycolmap.set_random_seed(0)
    sizes = {"num_rigs": 2, "num_cameras_per_rig": 2, "num_frames_per_rig": 2, "num_points3D": 20}
    return pycolmap.synthesize_dataset(pycolmap.SyntheticDatasetOptions(**sizes))


@pytest.fixture(params=["bin", "txt"])
def form(request, reconstruction, tmp_path):
    (reconstruction.write_binary if request.param == "bin" else reconstruction.write_text)(tmp_path)
    return request.param


@pytest.mark.parametrize("with_rigs", [True, False])
def test_a_model_reads_as_in_pycolmap(reconstruction, tmp_path, form, with_rigs):
    for stem in () if with_rigs else STEMS[3:]:
        (tmp_path / f"{stem}.{form}").unlink()
    images = read_model(tmp_path)
    assert len(images) == 8
    for ours in images:
        theirs = reconstruction.find_image_with_name(ours.name)
        seen = sorted((point.point3D_id, *point.xy) for point in theirs.get_observation_points2D())
        np.testing.assert_allclose(np.column_stack([ours.ids, ours.pixels]), seen)
        np.testing.assert_allclose(ours.places, [reconstruction.point3D(point).xyz for point in ours.ids])
        np.testing.assert_allclose(ours.pose.matrix(), theirs.cam_from_world().matrix(), atol=1e-12)
        assert (ours.camera.model, *ours.camera.params) == (theirs.camera.model, *theirs.camera.params)


@pytest.mark.parametrize("stem", STEMS)
def test_a_file_that_is_cut_short_is_refused(tmp_path, form, stem):
    data = (file := tmp_path / f"{stem}.{form}").read_bytes()
    last_line = data.rfind(b"\n", 0, -1) + 1
    for size in 0, 8, len(data) // 2, last_line if form == "txt" else len(data) - 1:
        file.write_bytes(data[:size])
        with pytest.raises(PatchmillError, match="incomplete or damaged"):
            read_model(tmp_path)


def test_no_damage_ends_in_another_error(tmp_path, form):
    rng, refusals = np.random.default_rng(0), 0
    for stem in STEMS:
        data = (file := tmp_path / f"{stem}.{form}").read_bytes()
        for place in [*range(0, 24, 4), *rng.integers(len(data), size=20)]:
            file.write_bytes(data[:place] + rng.bytes(4) + data[place + 4 :])
            try:
                read_model(tmp_path)
            except PatchmillError:
                refusals += 1
        file.write_bytes(data)
    assert refusals > 20


def test_text_may_come_from_windows_and_have_spaces_in_its_names(reconstruction, tmp_path):
    reconstruction.write_text(tmp_path)
    before, copy = read_model(tmp_path), shutil.copytree(tmp_path, tmp_path / "copy")
    for file in copy.iterdir():
        file.write_text(file.read_text().replace(before[0].name, "a b.png").rstrip(), "utf-8-sig", newline="\r\n")
    after = read_model(copy)
    assert [image.name for image in after] == ["a b.png", *(image.name for image in before[1:])]
    np.testing.assert_array_equal(after[0].pixels, before[0].pixels)
