import numpy as np
import pytest
from corpora import floats, save_npz
from track_files import clip, references, save_tracks

from patchmill.ingest import ingest
from patchmill.tools.inspect.hazards import find_hazards

ROWS = np.arange(40)


@pytest.mark.parametrize(
    ("labels", "words", "flag"),
    [
        (ROWS, "40 of 40 identities have one view", "--axes"),
        (ROWS.clip(1), "38 of 39 identities have one view", "--labels-key"),
        (ROWS % 2, "two identities hold 40 of the 40", "--labels-key"),
        (ROWS.clip(37), "one or two identities hold 39 of the 40", "--confusers-key"),
    ],
)
def test_odd_labels_get_a_notice_that_names_the_flag(tmp_path, caplog, labels, words, flag):
    ingest(save_npz(tmp_path / "a.npz", floats(40, 8, 8), labels), tmp_path / "corpus")
    assert words in caplog.messages[-1]
    assert flag in caplog.messages[-1]


def test_copies_get_a_notice_and_inspect_finds_them_within_identities(tmp_path, caplog):
    corpus = ingest(save_npz(tmp_path / "a.npz", floats(20, 8, 8).repeat(2, 0), ROWS // 4), tmp_path / "corpus")
    assert "20 of 40 patches are exact copies" in caplog.messages[-1]
    ((kind, hazard),) = [(kind, hazard) for kind, hazard in find_hazards(corpus).items() if hazard["count"]]
    assert (kind, hazard["count"]) == ("copies_within_an_identity", 20)
    assert all(a["identity"] == b["identity"] and b["row"] == a["row"] + 1 for a, b in hazard["examples"])


def test_blank_patches_and_references_without_tracks_are_in_order(tmp_path, caplog):
    patches = floats(40, 8, 8)
    patches[::3] = 0
    ingest(save_npz(tmp_path / "a.npz", patches), tmp_path / "blank")
    sequences = {"007": references(ROWS + 1, 0), "clip_007": clip([1, 2, 3], 100)}
    ingest(save_tracks(tmp_path / "a.tracks", sequences), tmp_path / "waiting")
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
