"""Boards, references, viewing angles and radii, as `inspect` and `show` give them."""

import numpy as np
import pytest
from looking import corpus_of, patchmill
from PIL import Image
from track_files import CLIPS, REFERENCES, save_tracks

ANGLES = {"0-10": 1, "10-20": 1, "20-30": 1, "40-50": 1, "60-70": 1}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracks")
    sources = save_tracks(folder / "a.tracks", CLIPS), save_tracks(folder / "b.tracks", REFERENCES)
    return corpus_of(*sources, val_boards="1e5")


def sheet(corpus, *flags):
    out = corpus.parent / "sheet.png"
    assert patchmill("show", corpus, "--out", out, *flags).status == 0
    with Image.open(out) as image:
        return np.asarray(image), image.text["Description"]


def test_inspecting_a_corpus(corpus):
    report = patchmill("inspect", corpus, "--json").json
    assert (report["radii"], report["references"], report["angles"]) == ([2, 96], 5, ANGLES)
    assert (report["boards"], report["held_boards"]) == ({"train": ["007", "7"], "val": ["1e5"]}, {"1e5": "val"})
    assert report["references_by_split"] == {
        "train": {"references": 3, "identities_without": 0, "identities_with_nothing_else": 1},
        "val": {"references": 2, "identities_without": 0, "identities_with_nothing_else": 0},
    }
    assert report["hazards"]["single_view_identities"]["count"] == 0
    lines = {" ".join(line.split()) for line in patchmill("inspect", corpus).out.splitlines()}
    assert lines >= {"radii of 2 to 96 sigmas", "val: 1e5", "train 3 0 1", "unknown 1"}


def test_inspecting_a_source(tmp_path):
    source = save_tracks(tmp_path / "a.tracks", REFERENCES | CLIPS)
    report = patchmill("inspect", source, "--json").json
    assert (report["boards"], report["references"], report["angles"]) == (["007", "1e5", "7"], 5, ANGLES)
    assert (report["identities"], report["patch_types"], report["scales"]) == (5, ["log-polar"], [96])
    assert "geometry: log-polar out to 96 sigmas" in patchmill("inspect", source).out


def test_a_sheet_puts_the_reference_first_and_tags_each_view(corpus):
    assert sheet(corpus, "--identity", "007/1")[1] == "007/1  train, 3 views  (ref, 5°, 47°)"
    assert sheet(corpus, "--identity", "1e5/4")[1] == "1e5/4  val, 3 views  (ref, 20°, -)"
    assert all(line.endswith("(ref)") for line in sheet(corpus, "--views", 1)[1].splitlines())


def test_unwarping_goes_by_the_recorded_radii(corpus):
    unwarped = sheet(corpus, "--unwarp")[0]
    assert np.array_equal(unwarped, sheet(corpus, "--unwarp", "--octaves", np.log2(48))[0])
    assert not np.array_equal(unwarped, sheet(corpus, "--unwarp", "--octaves", 5)[0])
