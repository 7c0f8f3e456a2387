import subprocess
import sys

import numpy as np
import pytest
from looking import corpus_of, noise, patchmill, source

PATCHES, LABELS = noise(30), [f"Zoë{n // 2}" for n in range(30)]


@pytest.fixture
def captures(tmp_path):
    return source(tmp_path / "captures.npz", PATCHES, LABELS, confusers=noise(3, seed=1))


@pytest.fixture
def corpus(captures):
    return corpus_of(captures)


def test_a_whole_corpus_says_what_was_checked(corpus, captures):
    status, text, _ = patchmill("verify", corpus, "--against", captures)
    assert status == 0
    assert "8 files" in text
    assert "30 patches of 15 identities and 3 confusers" in text
    assert "every label and pixel of 33 patches" in text


def test_a_flipped_bit_names_its_shard_and_its_identity(corpus, captures):
    (tar,) = corpus.glob("train-g*.tar")
    data = bytearray(tar.read_bytes())
    data[data.index(PATCHES[7].tobytes()) + 5] ^= 1
    tar.write_bytes(data)
    status, text, _ = patchmill("verify", corpus, "--against", captures)
    assert status == 1
    assert f"{tar} fails its checksum\n  affects 1 identity: Zoë3\n" in text
    assert "compared with no source" in text


def test_text_names_some_identities_and_json_names_all(corpus):
    for tar in corpus.glob("*.tar"):
        tar.unlink()
    text = patchmill("verify", corpus).out
    assert (text.count("Zoë"), "and 5 more" in text, "affects 3 confusers" in text) == (10, True, True)
    outcome = patchmill("verify", corpus, "--json")
    assert (outcome.status, outcome.json["ok"]) == (1, False)
    assert {label for damage in outcome.json["damage"] for label in damage["identities"]} == set(LABELS)


def test_a_lost_index_is_rebuilt(corpus):
    (index,) = corpus.glob("train-g*.samples.arrow")
    before = index.read_bytes()
    index.unlink()
    status, text, _ = patchmill("verify", corpus)
    assert (status, f"{index} is missing" in text) == (1, True)
    status, text, _ = patchmill("verify", corpus, "--rebuild-index")
    assert (status, text.startswith("rebuilt"), index.read_bytes()) == (0, True, before)


def test_a_lost_manifest_is_damage_and_a_wrong_path_is_a_mistake(corpus):
    (corpus / "manifest.json").unlink()
    status, text, _ = patchmill("verify", corpus, "--rebuild-index")
    assert (status, "manifest.json is missing" in text) == (1, True)
    assert patchmill("verify", corpus / "elsewhere").status == 2


def test_a_changed_source_names_the_row_and_the_identity(corpus, captures):
    changed = np.copy(PATCHES)
    changed[9, 4, 4] ^= 64
    source(captures, changed, LABELS, confusers=noise(3, seed=1))
    status, text, _ = patchmill("verify", corpus, "--against", captures)
    assert (status, "row 9" in text, "Zoë4" in text) == (1, True, True)
    assert patchmill("verify", corpus, "--against", captures, "--json").json["against"][0]["differences"] == 1


@pytest.mark.parametrize(
    "command",
    ["--help", "--version", "ingest captures.npz --out new", "inspect captures.npz", "inspect corpus", "verify corpus"],
)
def test_torch_is_never_imported(corpus, command):
    line = [sys.executable, "-X", "importtime", "-m", "patchmill.tools", *command.split()]
    done = subprocess.run(line, cwd=corpus.parent, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert ("numpy" in imported, "torch" in imported) == (True, False)
