"""Training by references: their batches, their loss, their validation and their radii."""

import json

import numpy as np
import pytest
import torch
from training import AUGMENTED, ON_GPU, TINY, make_corpus, make_tracked_corpus, metrics, patchmill

from patchmill.pipeline import Batches
from patchmill.pipeline.augment import AUGMENTATIONS, Augmenter
from patchmill.train import tiling
from patchmill.train.loss import LOSSES
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.settings import Settings

SHAPE = {"identities": 5, "views": 3, "confusers": 7, "device": "cpu", "references": True}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_tracked_corpus(tmp_path_factory.mktemp("references"), shard_size=20_000)


def double_loop(z, labels, references, temperature):
    losses, is_anchor = (
        [],
        [bool(reference and label >= 0) for reference, label in zip(references, labels, strict=True)],
    )
    for i in (i for i in range(len(z)) if is_anchor[i]):
        others = [j for j in range(len(z)) if not is_anchor[j]]
        total = sum(torch.exp(z[i] @ z[j] / temperature) for j in others)
        terms = [-torch.log(torch.exp(z[i] @ z[j] / temperature) / total) for j in others if labels[j] == labels[i]]
        losses.append(sum(terms) / len(terms))
    return sum(losses) / len(losses)


@pytest.mark.parametrize("tile", [None, 1, 2])
@pytest.mark.parametrize("views", [2, 3])
def test_the_loss_equals_a_double_loop(corpus, monkeypatch, tile, views):
    if tile:
        monkeypatch.setattr(tiling, "MOST_LOGITS", 0), monkeypatch.setattr(tiling, "TILE", tile)
    batch = Batches(corpus, **SHAPE | {"views": views})[0]
    z = torch.randn(len(batch.labels), 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    z = torch.nn.functional.normalize(z).requires_grad_()
    ours = LOSSES["reference"](z, batch, Settings(identities=5, views=views, confusers=7, temperature=0.2))
    theirs = double_loop(z, batch.labels, batch.references, 0.2)
    torch.testing.assert_close((ours, *torch.autograd.grad(ours, z)), (theirs, *torch.autograd.grad(theirs, z)))


def test_each_identity_brings_its_reference_and_untracked_ones_are_negatives(corpus):
    with Batches(corpus, steps=24, **SHAPE) as batches:
        drawn = list(batches)
    for batch in drawn:
        assert batch.references[:15].tolist() == [True, False, False] * 5 and (batch.labels[15:] == -1).all()
        for label, reference in zip(batch.labels[:15:3].tolist(), batch.patches[:15:3, 0], strict=True):
            assert np.array_equal(corpus[label].patches[corpus.reference_view[label]], reference)
    negatives = {patch.numpy().tobytes() for batch in drawn for patch in batch.patches[15:, 0][batch.references[15:]]}
    untracked = [n for n in corpus.identities("train") if corpus.views[n] == 1]
    assert len(untracked) > 20 and negatives == {corpus[n].patches[0].tobytes() for n in untracked}
    assert Batches(corpus, **SHAPE | {"references": False})[0].references.any()


@pytest.mark.parametrize("store", ["resident", "streamed"])
def test_every_store_gives_those_batches(corpus, store):
    shape = SHAPE | {"steps": 30, "window": 1}
    assert len(corpus.manifest.shards) > 6
    with Batches(corpus, store=store, **shape) as ours, Batches(corpus, store="mapped", **shape) as theirs:
        assert all(torch.equal(a.patches, b.patches) for a, b in zip(ours, theirs, strict=True))


def test_a_run_learns_and_validates_from_references_to_images(corpus, tmp_path, capsys):
    assert patchmill("train", corpus.path, "--out", tmp_path, *TINY, "--loss", "reference", "--steps", 60) == 0
    assert "from references to images" in capsys.readouterr().err
    losses = [line["loss"] for line in metrics(tmp_path) if "loss" in line]
    assert np.mean(losses[-10:]) < 0.8 * np.mean(losses[:10])
    assert Checkpoint.load(tmp_path / "best.pt").corpus["radii"] == (2, 96)

    assert patchmill("export", tmp_path, "--out", tmp_path / "model.onnx") == 0
    capsys.readouterr()
    assert patchmill("eval", tmp_path, corpus.path, "--json") == 0
    scores, facts = json.loads(capsys.readouterr().out), json.loads((tmp_path / "model.json").read_text())
    assert facts["threshold"] == pytest.approx(scores["reference"]["threshold"], abs=1e-5) != scores["threshold"]
    assert (facts["inner_radius_sigmas"], facts["outer_radius_sigmas"]) == (2, 96)


def test_a_corpus_without_references_is_refused(tmp_path, capsys):
    assert patchmill("train", make_corpus(tmp_path).path, "--out", tmp_path / "run", *TINY, "--loss", "reference") == 2
    assert "no identity with both a reference and an image patch" in capsys.readouterr().err


def test_augmentation_takes_the_corpus_radii(corpus, tmp_path):
    plain, augmented = (Batches(corpus, augment=kind, **SHAPE)[0].patches for kind in ("none", "log-polar"))
    assert torch.equal(
        augmented, Augmenter(AUGMENTATIONS["log-polar"], plain.shape[2:], plain.device, (2, 96))(plain, 0, 0)
    )
    losses = []
    for scale in 64.0, 96.0:
        other = make_tracked_corpus(tmp_path / str(scale), scale=scale).path
        assert patchmill("train", other, "--out", other.parent / "run", *TINY, *AUGMENTED, "--steps", 1) == 0
        losses.append(metrics(other.parent / "run")[0]["loss"])
    assert losses[0] != losses[1]


@pytest.mark.gpu
def test_it_trains_on_a_gpu(corpus, tmp_path):
    flags = *ON_GPU, "--preset", "compact", "--loss", "reference", "--steps", 4
    assert patchmill("train", corpus.path, "--out", tmp_path, *flags) == 0
    assert patchmill("eval", tmp_path, corpus.path, "--threshold", 0.5) == 0
    assert 0 < metrics(tmp_path)[-1]["top1"] <= 1
