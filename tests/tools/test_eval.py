import json

import numpy as np
import pytest
import torch
from image_sources import save
from sklearn.metrics import roc_curve
from training import TINY, make_corpus, patchmill, write_source

from patchmill.ingest import ingest
from patchmill.train.evaluate import evaluation
from patchmill.train.run.checkpoint import choose

CPU = "--device", "cpu"


@pytest.fixture
def scores(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert patchmill("eval", *arguments, "--json", *CPU) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    make_corpus(folder, views=(7, 1, 3) * 12, boards=4)
    assert patchmill("train", folder / "corpus", "--out", folder / "run", *TINY, "--steps", 4) == 0
    return folder


def fpr95(similarity, same):
    false, true, _ = roc_curve(same, similarity, drop_intermediate=False)
    return false[np.argmax(true >= 0.95)]


def noisy_views(rng, identity, side, noise):
    patterns = rng.normal(128, 4, (identity.max() + 1, side, side))
    return rng.normal(patterns[identity], noise).clip(0, 255).astype(np.uint8)


def test_the_whole_split_is_scored_unless_a_sample_is_asked_for(folder, scores):
    command = folder / "run", folder / "corpus", "--split", "train"
    whole, sample = scores(*command), scores(*command, "--patches", 50)
    assert (whole["patches"], whole["identities"], whole["confusers"], whole["sampled"]) == (132, 36, 20, False)
    assert sample["sampled"] and 40 < sample["patches"] + sample["confusers"] <= 50
    assert scores(*command, "--patches", 152) == whole
    assert list(whole["boards"]) == ["b0-0", "b0-1", "b0-2", "b0-3"]
    assert np.mean([board["map"] for board in whole["boards"].values()]) == pytest.approx(whole["map"])


def test_a_long_evaluation_is_announced(folder, scores, monkeypatch, logged):
    scores("pixels", folder / "corpus", "--split", "train")
    assert "--patches" not in logged()
    monkeypatch.setattr(evaluation, "MANY_PAIRS", 20_000)
    scores("pixels", folder / "corpus", "--split", "train")
    assert "152 patches make 20,064 pairs" in logged() and "--patches N" in logged()


def test_a_diverged_model_is_refused(folder, tmp_path, capsys):
    checkpoint = choose(folder / "run", "last")
    checkpoint.model["project.weight"].fill_(torch.nan)
    (tmp_path / "nan.pt").write_bytes(checkpoint.to_bytes())
    assert patchmill("eval", tmp_path / "nan.pt", folder / "corpus", *CPU) == 2
    assert "not finite" in capsys.readouterr().err


def test_the_baseline_is_the_correlation_of_valid_pixels(folder, tmp_path, scores):
    rng, identity = np.random.default_rng(0), np.arange(60) // 3
    patches = noisy_views(rng, identity, 8, 6) * rng.uniform(0.5, 2, (60, 1, 1)) + rng.uniform(0, 9, (60, 1, 1))
    masks = np.ones_like(patches)
    masks[:, :, 6:], patches[:, :, 6:] = 0, rng.uniform(0, 999, (60, 8, 2))
    np.savez(tmp_path / "val.npz", patches=np.stack([patches, masks], 1).astype(np.float32), labels=identity)
    ingest(tmp_path / "val.npz", tmp_path / "corpus", pixels="float32")
    a, b = np.triu_indices(60, 1)
    wanted = fpr95(np.corrcoef(patches[:, :, :6].reshape(60, -1))[a, b], identity[a] == identity[b])
    found = scores("pixels", tmp_path / "corpus")
    assert 0 < wanted == pytest.approx(found["fpr95"])
    assert (found["step"], found["confusers_accepted"], found["boards"], found["hpatches"]) == (None, None, {}, None)

    held_out = [scores(model, folder / "corpus") for model in ("pixels", folder / "run")]
    assert held_out[0]["held_out"] and held_out[0]["patches"] == held_out[1]["patches"]


def test_phototour_is_scored_on_its_listed_pairs(tmp_path, scores, capsys):
    rng, point = np.random.default_rng(0), np.arange(256) // 2
    patches = noisy_views(rng, point, 64, 24)
    save(tmp_path / "liberty/patches0000.bmp", patches.reshape(16, 16, 64, 64).swapaxes(1, 2).reshape(1024, -1), "BMP")
    (tmp_path / "liberty/info.txt").write_text("".join(f"{n} 0\n" for n in point))
    a = np.arange(200)
    b = np.where(a % 2, rng.integers(200, 256, 200), a + 1)
    lines = (f"{i} {point[i]} 0 {j} {point[j]} 0 0\n" for i, j in zip(a, b, strict=True))
    (tmp_path / "liberty/m50_100_100_0.txt").write_text("".join(lines))
    write_source(tmp_path / "train.h5", views=(2,) * 4, confusers=2, side=64)
    ingest(
        [tmp_path / "train.h5", tmp_path / "liberty"], tmp_path / "c", split={"liberty": "val"}, geometry="cartesian"
    )

    wanted = fpr95(np.corrcoef(patches.reshape(256, -1))[a, b], point[a] == point[b])
    for more in (), ("--patches", 20):
        found = scores("pixels", tmp_path / "c", *more)["pair_lists"]["liberty/m50_100_100_0"]
        assert found["pairs"] == 200 and 0 < wanted == pytest.approx(found["fpr95"])
    assert scores("pixels", tmp_path / "c", "--split", "train")["pair_lists"] == {}
    assert scores("pixels", tmp_path / "c", "--no-benchmarks")["pair_lists"] == {}
    assert patchmill("eval", "pixels", tmp_path / "c", *CPU) == 0
    assert f"liberty/m50_100_100_0    200  {wanted:.2%}" in capsys.readouterr().out


def test_hpatches_is_scored_by_its_matching_task(tmp_path, scores, capsys):
    rng, noises = np.random.default_rng(0), {"ref": 0, "e1": 60, "e2": 70, "H1": 110, "t5": 250}
    wanted = {"e": [], "h": [], "t": []}
    for name, count in ("i_dome", 20), ("v_wall", 13):
        identity = np.tile(np.arange(count), len(noises))
        strips = noisy_views(rng, identity, 65, np.repeat([*noises.values()], count)[:, None, None])
        strips = dict(zip(noises, np.split(strips, len(noises)), strict=True))
        for strip, patches in strips.items():
            save(tmp_path / f"hp/{name}/{strip}.png", np.vstack(patches))
            similarity = np.corrcoef(strips["ref"].reshape(count, -1), patches.reshape(count, -1))[:count, count:]
            area, found, before = 0, 0, 1
            for rank, row in enumerate(np.argsort(-similarity.max(1)), 1):
                found += (correct := similarity[row].argmax() == row)
                area, before = area + correct * (before + found / rank) / 2 / count, found / rank
            wanted.get(strip[0].lower(), []).append(area)
    ingest(tmp_path / "hp", tmp_path / "corpus", split="val")
    easy, hard, tough = map(np.mean, wanted.values())
    assert 1 > easy > hard > tough > 0
    wanted = {"easy": easy, "hard": hard, "tough": tough, "mean": (easy + hard + tough) / 3}
    for more in (), ("--patches", 20):
        found = scores("pixels", tmp_path / "corpus", *more)["hpatches"]
        assert found == pytest.approx(wanted | {"sequences": 2, "image_pairs": 8})
    assert patchmill("eval", "pixels", tmp_path / "corpus", *CPU) == 0
    assert "mAP over 8 image pairs of 2 sequences" in capsys.readouterr().out
