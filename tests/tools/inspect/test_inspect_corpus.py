import numpy as np
import pytest
from looking import corpus_of, log_polar, noise, patchmill, source
from PIL import Image

from patchmill.ingest import ingest


def harms(corpus):
    """Each hazard found, as its count and its examples' labels, files and rows."""
    return {
        kind: (hazard["count"], sorted(sorted((str(p["identity"]), p["file"], p["row"]) for p in e) for e in examples))
        for kind, hazard in patchmill("inspect", corpus, "--json").json["hazards"].items()
        if (examples := hazard["examples"]) or hazard["count"]
    }


def test_counts_sizes_and_precision(tmp_path):
    patches = noise(9).astype(np.float32) / 51 - 1
    corpus = corpus_of(
        source(tmp_path / "train.npz", patches[:7], [1, 1, 2, 2, 3, 3, 3], confusers=noise(4, seed=1) / 255),
        source(tmp_path / "val.npz", patches[7:], [4, 4]),
    )
    report = patchmill("inspect", corpus, "--json").json
    assert (report["patches"], report["identities"], report["confusers"]) == (9, 4, 4)
    assert report["splits"] == {
        "train": {"patches": 7, "identities": 3, "confusers": 4},
        "val": {"patches": 2, "identities": 1, "confusers": 0},
    }
    assert report["views"] == {"2": 3, "3": 1}
    assert (report["shape"], report["channels"], report["pixels"], report["log_polar"]) == ([8, 8], 1, "uint8", False)
    assert report["precision"] == pytest.approx({"low": -1, "high": 4, "error": 5 / 510, "relative_error": 1 / 510})
    assert report["bytes"]["shards"] == sum(tar.stat().st_size for tar in corpus.glob("*.tar"))
    assert [(entry["name"], entry["rows"]) for entry in report["sources"]] == [("train.npz", 11), ("val.npz", 2)]

    status, text, _ = patchmill("inspect", corpus)
    assert (status, text.splitlines()[-1].strip()) == (0, "nothing found")
    assert ["train", "7", "3", "4"] in [line.split() for line in text.splitlines()]


def test_many_view_counts_are_binned_by_doublings(tmp_path):
    labels = np.repeat(np.arange(20), np.arange(1, 21))
    text = patchmill("inspect", corpus_of(source(tmp_path / "a.npz", noise(len(labels)), labels))).out
    rows = [line.split() for line in text.split("Views per identity")[1].split("\n\n")[0].splitlines()[2:]]
    assert rows == [["1", "1"], ["2–3", "2"], ["4–7", "4"], ["8–15", "8"], ["16–31", "5"]]


def test_each_planted_hazard_is_found_and_named(tmp_path):
    train, val, confusers = noise(9), noise(4, seed=1), noise(6, seed=2)
    train[2] = train[0]  # under another identity
    train[5] = train[4]  # within one identity
    train[3] = train[7] = confusers[5] = 9  # flat, and so not also copies
    confusers[0], confusers[2], confusers[3], val[1] = train[1], confusers[1], confusers[1], train[6]
    corpus = corpus_of(
        source(tmp_path / "train.npz", train, [*"aabbcc", "Zoë", "Zoë", "lone"], confusers=confusers),
        source(tmp_path / "val.npz", val, ["Zoë", "Zoë", "v", "v"]),
        shard_size=1,
    )
    t, v = "train.npz", "val.npz"
    assert harms(corpus) == {
        "leaked_identities": (1, [[("Zoë", t, 6), ("Zoë", v, 0)]]),
        "copies_under_different_identities": (1, [[("a", t, 0), ("b", t, 2)]]),
        "copies_within_an_identity": (1, [[("c", t, 4), ("c", t, 5)]]),
        "copies_of_views_among_confusers": (1, [[("None", t, 0), ("a", t, 1)]]),
        "copies_among_confusers": (1, [[("None", t, 1), ("None", t, 2)]]),
        "copies_across_splits": (1, [[("Zoë", t, 6), ("Zoë", v, 1)]]),
        "flat_patches": (3, [[("None", t, 5)], [("Zoë", t, 7)], [("b", t, 3)]]),
        "single_view_identities": (1, [[("lone", t, 8)]]),
    }
    assert "Zoë in train (train.npz, patches, row 6) and Zoë in val (val.npz, patches, row 0)" in (
        patchmill("inspect", corpus).out
    )


def test_equal_labels_kept_distinct_are_no_leak(tmp_path):
    sources = [source(tmp_path / f"{s}.npz", noise(2, seed=n), [1, 1]) for n, s in enumerate(["train", "val"])]
    assert harms(corpus_of(*sources, equal_labels="distinct")) == {}


def test_every_copy_is_counted_but_few_are_named(tmp_path):
    corpus = corpus_of(source(tmp_path / "a.npz", np.tile(noise(40), (3, 1, 1)), np.arange(120) // 2))
    count, examples = harms(corpus)["copies_under_different_identities"]
    assert (count, len(examples)) == (40, 5)
    assert all((a[2] - b[2]) % 40 == 0 for a, b in examples)


def test_only_the_transposed_source_is_named(tmp_path):
    labels = np.arange(60) // 3
    corpus = corpus_of(
        source(tmp_path / "right.npz", log_polar(60), labels),
        source(tmp_path / "wrong.npz", log_polar(60, seed=1).transpose(0, 2, 1), labels),
        axes="nhw",
        trust_identities=True,
    )
    count, [[(_, file, _)]] = harms(corpus)["transposed_sources"]
    assert (count, file) == (1, "wrong.npz")


def test_skipped_rows_are_counted_and_their_list_is_named(tmp_path):
    patches = noise(5) / 255
    patches[3, 1, 1] = np.nan
    corpus = corpus_of(source(tmp_path / "a.npz", patches, [1, 1, 2, 2, 2]), skip_bad=True)
    assert patchmill("inspect", corpus, "--json").json["skipped"]["count"] == 1
    (listed,) = corpus.glob("*.jsonl")
    assert listed.name in patchmill("inspect", corpus).out


def test_benchmark_pairs_are_counted(tmp_path):
    scene = tmp_path / "scenes/liberty"
    scene.mkdir(parents=True)
    Image.fromarray(noise(1, 1024)[0]).save(scene / "patches0000.bmp")
    (scene / "info.txt").write_text("0 0\n0 0\n1 0\n1 0\n")
    (scene / "m50_2_2_0.txt").write_text("0 0 0 1 0 0 0\n0 0 0 2 1 0 0\n")
    corpus = corpus_of(scene)
    assert patchmill("inspect", corpus, "--json").json["pairs"] == {"liberty/m50_2_2_0": 2}
    assert "liberty/m50_2_2_0: 2 pairs" in patchmill("inspect", corpus).out


def test_prune_frees_what_inspect_foretold(tmp_path):
    corpus = corpus_of(source(tmp_path / "a.npz", noise(4), [1, 1, 2, 2]))
    replaced = sum(path.stat().st_size for path in corpus.glob("train-*"))
    ingest(source(tmp_path / "b.npz", noise(1, seed=1), [1]), corpus, append=True)
    assert patchmill("inspect", corpus, "--json").json["bytes"]["prunable"] == replaced
    size = f"{replaced / 1000:.1f} kB"
    assert f"would free {size}" in patchmill("inspect", corpus).out
    assert patchmill("prune", corpus)[:2] == (0, f"{corpus}: freed {size}\n")
    assert "nothing to prune" in patchmill("prune", corpus).out
    assert patchmill("verify", corpus).status == 0


def test_a_damaged_index_and_a_needless_flag_are_refused(tmp_path):
    corpus = corpus_of(source(tmp_path / "a.npz", noise(2), [1, 1]))
    status, _, err = patchmill("inspect", corpus, "--axes", "nwh")
    assert (status, "is a corpus" in err) == (2, True)
    next(corpus.glob("*.patches.arrow")).unlink()
    status, _, err = patchmill("inspect", corpus)
    assert (status, "--rebuild-index" in err) == (2, True)
