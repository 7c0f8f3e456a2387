import json

import pytest
import torch
from training import TINY, make_corpus, patchmill


def test_it_reports_the_machine_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("PATCHMILL_CACHE", "/dev/null/cache")
    assert patchmill("doctor", "--device", "cpu", "--json", "--identities", 10**6) == 0
    found = json.loads(capsys.readouterr().out)
    assert torch.__version__.startswith(found["versions"]["torch"])
    assert found["threads"]["SLURM_CPUS_PER_TASK"] == found["threads"]["torch"] == 1
    assert "CANNOT BE WRITTEN" in found["caches"]["folder"]
    assert "use the batch of 224" in found["run"]["batch"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("store", ["auto", "streamed"])
def test_it_foretells_what_a_run_chooses(tmp_path, capsys, store):
    corpus = make_corpus(tmp_path).path
    assert patchmill("doctor", corpus, *TINY, "--store", store, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    plan, largest = found["run"], max(tar.stat().st_size for tar in corpus.glob("*.tar"))
    assert found["storage"]["reading"].endswith(f"a second, over {largest / 1e3:.1f} kB")
    assert (
        patchmill("train", corpus, "--out", tmp_path / "run", *TINY, "--store", store, "--steps", 1, "--verbose") == 0
    )
    said = capsys.readouterr().err
    assert f"running {plan['kernels']}" in said
    for part in "store", "decoder":
        assert f": chose {plan[part].partition(':')[0]};" in said
