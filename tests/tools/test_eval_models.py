"""`eval` with references and angles, with other programs' models, and with several at once."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper
from training import TINY, make_tracked_corpus, patchmill

from patchmill.ingest import Corpus


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    corpus = make_tracked_corpus(folder, masked=True).path
    assert patchmill("train", corpus, "--out", folder / "run", *TINY, "--steps", 20) == 0
    assert patchmill("export", folder / "run", "--out", folder / "model.onnx") == 0
    return folder


@pytest.fixture
def scores(folder, capsys):
    def run(*arguments):
        capsys.readouterr()
        assert patchmill("eval", *arguments, folder / "corpus", "--json", "--device", "cpu") == 0
        return json.loads(capsys.readouterr().out)

    return run


def flattening(path, shape, kind=onnx.TensorProto.FLOAT):
    """The simplest model that is not ours: its descriptor is the patch."""
    ends = [helper.make_tensor_value_info("x", kind, shape)], [helper.make_tensor_value_info("y", kind, None)]
    graph = helper.make_graph([helper.make_node("Flatten", ["x"], ["y"])], "theirs", *ends)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def plainly(similarity, same, given):
    """References down, image patches across."""
    threshold = np.sort(similarity[same])[-int(np.ceil(0.95 * same.sum()))]
    return {
        "threshold": threshold,
        "fpr95": np.mean(similarity[~same] >= threshold),
        "top1": same[similarity.argmax(0), np.arange(same.shape[1])].mean(),
        "recall_at_threshold": np.mean(similarity[same] >= given),
        "false_accepts_at_threshold": np.mean(similarity[~same] >= given),
    }


def test_reference_and_angle_scores_equal_a_plain_computation(folder, scores, tmp_path):
    corpus, found = (
        Corpus(folder / "corpus"),
        scores(flattening(tmp_path / "x.onnx", ["n", 1, 8, 6]), "--threshold", 0.7),
    )

    def described(samples):
        vectors = np.concatenate([corpus[n].patches for n in samples]).reshape(-1, 48).astype(float)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    identities = corpus.identities("val")
    labels, views = (
        identities.repeat(corpus.views[identities]),
        np.concatenate([*map(np.arange, corpus.views[identities])]),
    )
    z, is_reference = described(identities), corpus.is_reference(labels, views)
    degrees = np.degrees(corpus.angles_of(labels, views))[~is_reference].round()
    similarity, same = z[is_reference] @ z[~is_reference].T, labels[is_reference, None] == labels[~is_reference]

    wanted = plainly(similarity, same, 0.7)
    nearest = (described(corpus.confuser_blocks("val")) @ z[is_reference].T).max(1)
    wanted |= {"confusers_accepted": np.mean(nearest >= wanted["threshold"]), "references": 20}
    assert {name: found["reference"][name] for name in wanted} == pytest.approx(wanted, abs=1e-6)
    assert 0 < wanted["fpr95"] < 1 and 0 < wanted["top1"] < 1 and 0 < wanted["recall_at_threshold"] < 1
    assert list(found["angles"]) == ["0-10", "10-20", "40-50", "60-70"]
    for band, own in found["angles"].items():
        among = degrees // 10 * 10 == int(band.partition("-")[0])
        wanted = plainly(similarity[:, among], same[:, among], 0.7) | {"patches": among.sum()}
        assert {name: own[name] for name in wanted} == pytest.approx(wanted, abs=1e-6)

    a, b = np.triu_indices(len(z), 1)
    accepted, matching = (z @ z.T)[a, b] >= 0.7, labels[a] == labels[b]
    assert found["recall_at_threshold"] == pytest.approx(accepted[matching].mean())
    assert found["false_accepts_at_threshold"] == pytest.approx(accepted[~matching].mean())


def test_what_is_scored_without_masks_is_what_ships(folder, scores):
    run, file, facts = (
        scores(folder / "run"),
        scores(folder / "model.onnx"),
        json.loads((folder / "model.json").read_text()),
    )
    for name in "fpr95", "top1", "threshold":
        assert file[name] == pytest.approx(run["without_masks"][name], abs=1e-5)
    assert facts["threshold"] == pytest.approx(file["threshold"], abs=1e-5) != run["threshold"]
    assert facts["threshold_interval"] == pytest.approx(file["intervals"]["threshold"], abs=1e-5)
    assert scores(folder / "model.onnx", "--threshold", facts["threshold"] - 1e-5)["recall_at_threshold"] >= 0.95


@pytest.mark.parametrize("split", [[], ["--split", "val"]])
def test_descriptors_in_embeds_order_score_as_their_model(folder, scores, tmp_path, split):
    assert patchmill("embed", folder / "run", folder / "corpus", "--out", tmp_path / "d.npy", *split) == 0
    np.save(tmp_path / "d.npy", np.asfortranarray(7 * np.load(tmp_path / "d.npy").astype(">f8")))
    found = scores(folder / "run", tmp_path / "d.npy")
    for kind in (difference := found["differences"][str(tmp_path / "d.npy")]), difference["reference"]:
        assert np.abs([kind["top1"], kind["fpr95"], *kind["intervals"]["top1"]]).max() < 1e-3


def test_an_exported_file_embeds_as_its_run_does(folder, tmp_path):
    np.save(tmp_path / "patches.npy", np.random.default_rng(0).random((5, 8, 6), np.float32))
    for model in "run", "model.onnx":
        assert patchmill("embed", folder / model, tmp_path / "patches.npy", "--out", tmp_path / f"{model}.npy") == 0
    np.testing.assert_allclose(np.load(tmp_path / "model.onnx.npy"), np.load(tmp_path / "run.npy"), atol=1e-5)


def test_a_difference_is_paired_and_gets_an_answer(folder, scores, tmp_path, capsys):
    assert patchmill("embed", folder / "run", folder / "corpus", "--out", tmp_path / "d.npy") == 0
    good, rng = np.load(tmp_path / "d.npy"), np.random.default_rng(0)
    np.save(tmp_path / "nearly.npy", good + rng.normal(0, good.std(0).mean() / 20, good.shape))
    np.save(tmp_path / "noise.npy", rng.normal(size=good.shape))
    names = [str(tmp_path / name) for name in ("noise.npy", "d.npy", "nearly.npy")]
    found = scores(*names[1:])
    ours, theirs = (found["models"][name] for name in names[1:])
    difference = found["differences"][names[2]]
    assert difference["map"] == pytest.approx(theirs["map"] - ours["map"])
    assert np.ptp(difference["intervals"]["map"]) < np.ptp(ours["intervals"]["map"]) / 2

    assert patchmill("eval", names[0], "pixels", folder / "run", folder / "corpus") == 0
    text = capsys.readouterr().out
    assert "By viewing angle: pixels" in text and "run without masks" in text
    assert next(line for line in text.partition("pixels minus")[2].splitlines() if "top-1" in line).endswith("better")


@pytest.mark.parametrize(
    ("shape", "kind"), [([5, 1, 8, 6], "FLOAT"), (["n", 8, 6, 1], "DOUBLE"), ([None, 8, 6], "FLOAT"), (None, "FLOAT")]
)
def test_a_model_may_have_a_fixed_batch_or_another_layout(scores, tmp_path, shape, kind):
    usual = scores(flattening(tmp_path / "usual.onnx", ["n", 1, 8, 6]))
    assert scores(flattening(tmp_path / "other.ONNX", shape, getattr(onnx.TensorProto, kind))) == usual


@pytest.mark.parametrize(
    ("name", "write", "told"),
    [
        ("a.onnx", lambda path: None, "No such file"),
        ("a.onnx", lambda path: path.write_text("version https://git-lfs"), "ONNX Runtime cannot load"),
        ("a.onnx", lambda path: flattening(path, ["n", 1, 32, 32]), "takes 32x32 patches, but those of"),
        ("a.onnx", lambda path: flattening(path, ["n", 3, 8, 6]), "(batch, 1, height, width)"),
        ("a.onnx", lambda path: flattening(path, ["n", 1, 9, "w"]), "fails on patches of shape (2, 1, 8, 6)"),
        ("a.onnx", lambda path: flattening(path, ["n", 1, 8, 6], onnx.TensorProto.UINT8), "one array of floats"),
        ("a.npy", lambda path: path.write_bytes(b""), "not a whole .npy file"),
        ("a.npy", lambda path: np.save(path, np.array([[None]])), "not a whole .npy file"),
        ("a.npy", lambda path: np.save(path, np.zeros(5)), "not numbers of (patches, length)"),
        ("a.npy", lambda path: np.save(path, np.zeros((5, 3))), "has 5 rows, but"),
    ],
)
def test_a_file_that_cannot_be_scored_says_why(folder, tmp_path, capsys, name, write, told):
    write(tmp_path / name)
    assert patchmill("eval", tmp_path / name, folder / "corpus") == 2 and told in capsys.readouterr().err
