"""What labels say of identities is checked against the pixels."""

import numpy as np
import pytest
import torch
from corpora import files_of, floats, save_npz

from patchmill.ingest import PatchmillError, ingest
from patchmill.ingest.build.likeness import misfits
from patchmill.tools.inspect.unwarp import unwarp
from patchmill.tools.synth.blobs import EASY, HARD, PATTERN, Camera

LABELS = np.arange(60)


def views(world, seed, conditions=EASY, count=60):
    """One view of each of a world's blobs, at any rotation."""
    patterns = torch.rand(count, *PATTERN, generator=torch.Generator().manual_seed(world))
    return Camera(torch.device("cpu"), conditions).photograph(patterns, seed).numpy()


@pytest.fixture
def save(tmp_path):
    def save(name, world, *seeds, labels=LABELS, **how):
        patches = np.concatenate([views(world, seed, count=len(labels), **how) for seed in seeds])
        return save_npz(tmp_path / f"{name}.npz", patches, np.tile(labels, len(seeds)))

    return save


@pytest.fixture
def out(tmp_path):
    return tmp_path / "corpus"


@pytest.mark.parametrize("each", [1, 3])
def test_files_that_number_their_identities_afresh_are_refused(save, out, each):
    files = save("monday", 0, *range(each)), save("tuesday", 1, *range(5, 5 + each))
    with pytest.raises(PatchmillError, match=r"patches of \S*tuesday.npz are no more like.*--equal-labels distinct"):
        ingest(files, out)
    assert not out.exists()
    assert len(ingest(files, out, equal_labels="distinct").identities()) == 120
    assert len(ingest(files, out, trust_identities=True, overwrite=True).identities()) == 60


@pytest.mark.parametrize(
    ("worlds", "culprits"),
    [("1000", "0.npz"), ("00100", "2.npz"), ("00011", r"3.npz, \S*4.npz"), ("01010", r"1.npz, \S*3.npz")],
)
def test_the_odd_files_of_a_folder_are_named(save, tmp_path, out, worlds, culprits):
    (tmp_path / "frames").mkdir()
    for number, world in enumerate(worlds):
        save(f"frames/{number}", int(world), number)
    with pytest.raises(PatchmillError, match=rf"patches of \S*{culprits} are"):
        ingest(tmp_path / "frames", out)


def test_a_refused_append_leaves_the_corpus_as_it_was(save, out):
    ingest(save("monday", 0, 0, 1), out)
    before = files_of(out)
    with pytest.raises(PatchmillError, match=r"patches of \S*tuesday.npz"):
        ingest(save("tuesday", 1, 2), out, append=True)
    assert files_of(out) == before
    assert ingest(save("wednesday", 0, 3), out, append=True).views.tolist() == [3] * 60


@pytest.mark.parametrize("world", range(4))
def test_hard_views_pass(save, out, world):
    files = [save(str(seed), world, 4 * world + seed, conditions=HARD) for seed in range(4)]
    assert ingest(files, out).views.tolist() == [4] * 60


@pytest.mark.parametrize(("world", "fits"), [(0, True), (1, False)])
def test_cartesian_patches_are_judged_at_any_rotation(tmp_path, out, world, fits):
    squares = unwarp(views(0, 0), 32, 2), unwarp(views(world, 1), 32, 2)
    files = [save_npz(tmp_path / f"{number}.npz", some, LABELS) for number, some in enumerate(squares)]
    if fits:
        assert len(ingest(files, out, geometry="cartesian").identities()) == 60
    else:
        with pytest.raises(PatchmillError, match="no more like"):
            ingest(files, out, geometry="cartesian")


def test_patches_that_are_never_alike_cannot_be_judged(tmp_path, out):
    files = [save_npz(tmp_path / f"{seed}.npz", floats(120, 16, 16, seed=seed), LABELS.repeat(2)) for seed in range(2)]
    assert ingest(files, out).views.tolist() == [4] * 60


def test_splits_may_share_labels_but_not_identities(save, out):
    with pytest.raises(PatchmillError, match="60 identities are in several splits, as 0 is in train and val"):
        ingest([save("train", 0, 0, 1), save("val", 0, 2, 3)], out)
    assert len(ingest([save("train", 0, 0, 1), save("val", 1, 2, 3)], out).identities()) == 120


def test_an_append_keeps_each_identity_in_its_split(save, out):
    ingest([save("train", 0, 0, 1, labels=LABELS + 100), save("val", 1, 2, 3, labels=LABELS[:30])], out)
    with pytest.raises(PatchmillError, match="several splits"):
        ingest(save("forced", 1, 4), out, append=True, split="train")
    corpus = ingest(save("more", 1, 4), out, append=True)
    assert corpus.views[corpus.identities("val")].tolist() == [3] * 30
    assert sorted(map(corpus.label, corpus.identities("train"))) == [*range(30, 60), *range(100, 160)]


def test_one_identity_under_two_spellings_is_refused(save, out):
    files = [save(f"{seed}", 0, seed, labels=np.array([f"a{n}{' ' * seed}" for n in LABELS])) for seed in range(2)]
    with pytest.raises(PatchmillError, match="'a0 ' does from 'a0'"):
        ingest(files, out)


def test_a_label_that_recurs_on_several_boards_needs_a_choice(tmp_path, out):
    path = save_npz(tmp_path / "a.npz", floats(8, 8, 8), [0, 0, 1, -1] * 2, board=np.repeat(["a", "b"], 4))
    with pytest.raises(PatchmillError, match=r"the label 0 is on several boards.*--labels-key board,labels"):
        ingest(path, out)
    assert len(ingest(path, out, labels_key="board,labels").identities()) == 4
    path = save_npz(tmp_path / "b.npz", floats(8, 8, 8), [0, 0, 1, -1, 2, 2, 3, -1], board=np.repeat(["a", "b"], 4))
    assert len(ingest(path, out, overwrite=True).identities()) == 4


def test_transposed_patches_need_their_axes_named(tmp_path, out):
    path = save_npz(tmp_path / "a.npz", views(0, 0).mT, LABELS // 2)
    with pytest.raises(PatchmillError, match="angle along the columns"):
        ingest(path, out)
    assert ingest(path, out, axes="nwh").log_polar


def test_a_dozen_identities_mostly_suffice_where_each_files_own_views_are_plainly_alike():
    labels, origins = np.tile(LABELS[:12], 4), np.repeat([0, 1], 24)

    def refusals(*files):
        trials = np.concatenate(files, 1)
        return sum(bool(misfits(labels, origins, patches.__getitem__, True)) for patches in trials)

    def dozens(world, seed, conditions=EASY):
        """Each view is there twice, as the frames of a video nearly are."""
        return np.tile(views(world, seed, conditions, count=480).reshape(40, 12, 64, 64), (1, 2, 1, 1))

    assert refusals(dozens(0, 0), dozens(1, 1)) >= 30
    assert refusals(dozens(0, 0, HARD), dozens(0, 1, HARD)) <= 2


def test_one_spoilt_view_of_each_identity_does_not_condemn_a_file(save, tmp_path, out):
    patches = np.concatenate([views(1, 2), views(0, 3), views(0, 4)])
    patches[:60] = np.where(np.arange(64) < 48, patches[:60], patches[60:120])  # something else hides the middle
    spoilt = save_npz(tmp_path / "spoilt.npz", patches, np.tile(LABELS, 3))
    assert ingest([save("monday", 0, 0, 1), spoilt], out).views.tolist() == [5] * 60


def test_patches_that_look_like_the_other_geometry_are_refused(save, tmp_path, out):
    ramps = np.linspace(0, 1, 64) + np.linspace(0, 1, 64)[:, None] * np.linspace(1, 2, 60)[:, None, None]
    polar, squares = save("polar", 0, 0, 1), save_npz(tmp_path / "squares.npz", ramps, LABELS // 2 + 100)
    with pytest.raises(PatchmillError, match=r"polar.npz look log-polar, but .*squares.npz look Cartesian"):
        ingest([polar, squares], out)
    ingest(polar, out)
    with pytest.raises(PatchmillError, match=r"corpus has log-polar .*squares.npz look Cartesian.*--geometry"):
        ingest(squares, out, append=True)
    assert len(ingest(squares, out, append=True, geometry="log-polar").identities()) == 90


@pytest.mark.parametrize("splits", [("train", "val"), ("val", "train")])
def test_the_same_patches_do_not_enter_two_splits_under_other_labels(save, out, splits):
    files = save(splits[0], 0, 0, 1), save(splits[1], 0, 0, 1, labels=LABELS + 100)
    with pytest.raises(PatchmillError, match="120 patches would be both in train and in a held-out split"):
        ingest(files, out)
    ingest(files[0], out)
    with pytest.raises(PatchmillError, match="120 patches would be both"):
        ingest(files[1], out, append=True)
    assert len(ingest(files[1], out, append=True, trust_identities=True).identities()) == 120
