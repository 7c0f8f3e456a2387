import math
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from looking import corpus_of, noise, patchmill, source
from PIL import Image

from patchmill.ingest import Corpus, ingest
from patchmill.tools.inspect.contact_sheet import BACKGROUND, MARGIN, MAX_PIXELS, TEXT_HEIGHT, font, layout, legible
from patchmill.train.evaluate.holdout import training_sampler
from patchmill.train.job.lease import leased
from patchmill.train.run.folder import RunFolder
from patchmill.train.run.writer import Writer
from patchmill.train.settings import Settings

TRAIN, VAL, CONFUSERS = noise(36, 64), noise(4, 64, seed=1), noise(70, 64, seed=2)
KNOWN = {
    patch.tobytes(): (name, row)
    for name, patches in {"train": TRAIN, "val": VAL, "confuser": CONFUSERS}.items()
    for row, patch in enumerate(patches)
}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("show")
    return corpus_of(
        source(folder / "train.npz", TRAIN, [f"spot{row // 4}" for row in range(36)], confusers=CONFUSERS),
        source(folder / "val.npz", VAL, [unicodedata.normalize("NFD", "Zoë")] * 2 + ["spot1"] * 2),
    )


def show(corpus, *flags):
    """The sheet's pixels and its captions."""
    out = corpus.parent / "pictures/sheet.png"
    outcome = patchmill("show", corpus, "--out", out, *flags)
    assert outcome.status == 0, outcome.err
    with Image.open(out) as sheet:
        return np.asarray(sheet), sheet.text["Description"].splitlines()


def corners(sheet, side=64):
    """Where squares of gray or tinted pixels start, found without the help of the layout."""
    drawn = np.pad((sheet != BACKGROUND).any(2), (1, side))
    starts = drawn[1:, 1:] & ~drawn[:-1, 1:] & ~drawn[1:, :-1]
    return [(y, x) for y, x in np.argwhere(starts) if drawn[y + 1 : y + 1 + side, x + 1 : x + 1 + side].all()]


def shown(sheet):
    """The source and the row of every tile."""
    return [KNOWN[sheet[y : y + 64, x : x + 64, 0].tobytes()] for y, x in corners(sheet)]


def test_random_identities_follow_the_seed_and_match_their_captions(corpus):
    flags = "--identities", 3, "--views", 2, "--split", "train"
    sheet, captions = show(corpus, *flags)
    assert len(set(shown(sheet))) == 6
    assert sorted(f"spot{row // 4}  {split}, 2 of 4 views" for split, row in shown(sheet)) == sorted(captions * 2)
    assert np.array_equal(show(corpus, *flags, "--seed", 0)[0], sheet)
    assert shown(show(corpus, *flags, "--seed", 1)[0]) != shown(sheet)


def test_named_identities_are_shown_whole_from_every_split(corpus):
    sheet, captions = show(corpus, "--identity", "spot1", "--identity", "Zoë")
    assert sorted(shown(sheet)) == [("train", row) for row in range(4, 8)] + [("val", row) for row in range(4)]
    assert captions[:2] == ["spot1  train, 4 views", "spot1  val, 2 views"]


def test_confusers_alone_or_beside_identities(corpus):
    assert sorted(shown(show(corpus, "--confusers")[0])) == [("confuser", row) for row in range(70)]
    kinds = [kind for kind, _ in shown(show(corpus, "--confusers", 5, "--identity", "spot0")[0])]
    assert sorted(kinds) == ["confuser"] * 5 + ["train"] * 4


def assert_is_batch(sheet, corpus, settings, step):
    draw = training_sampler(corpus, settings).draw(step - 1)
    tiles = [sheet[y : y + 64, x : x + 64, 0] for y, x in corners(sheet)]  # so few lines make one column
    assert np.array_equal(tiles, corpus.gather(draw.samples, draw.views).pixels)


def test_a_steps_batch_in_its_own_order(corpus):
    sheet, captions = show(corpus, "--step", 2, "--identities", 3, "--views", 4, "--confusers", 6, "--seed", 5)
    assert_is_batch(sheet, Corpus(corpus), Settings(identities=3, views=4, confusers=6, seed=5), 2)
    assert captions[-1] == "confusers  batch rows 12-17"


def test_a_runs_batch_is_of_its_settings_and_of_the_corpus_as_it_was(corpus, tmp_path):
    own = Corpus(corpus_of(source(tmp_path / "a.npz", TRAIN, np.arange(36) // 4, confusers=CONFUSERS)))
    settings = Settings(identities=2, views=4, confusers=3, seed=7)
    with leased(tmp_path) as lease:
        Writer(RunFolder(tmp_path), lease, settings, own).close()
    ingest(source(tmp_path / "b.npz", VAL, [0, 0, 50, 50]), own.path, append=True)
    assert_is_batch(show(own.path, "--run", tmp_path, "--step", 3)[0], own, settings, 3)

    status, _, err = patchmill("show", corpus, "--out", tmp_path / "sheet.png", "--run", tmp_path, "--step", 1)
    assert (status, "another corpus" in err) == (2, True)


def test_a_composite_label_from_a_julia_file(tmp_path):
    julia = Path(__file__).parents[2] / "data/jld2/split_1ch/val.jld2"
    patchmill("ingest", julia, "--out", tmp_path / "corpus")
    assert show(tmp_path / "corpus", "--identity", "b42/2")[1] == ["b42/2  val, 3 views"]


def test_invalid_pixels_are_red(tmp_path):
    mask = np.ones((1, 64, 64), np.float32)
    mask[:, :10, 40:] = 0
    sheet, _ = show(corpus_of(source(tmp_path / "a.npz", np.stack([TRAIN[:1] / 255, mask], 1), [1])))
    ((y, x),) = corners(sheet)
    tile = sheet[y : y + 64, x : x + 64].astype(int)
    assert np.array_equal(tile[..., 0] - tile[..., 1] > 100, mask[0] == 0)


@pytest.mark.parametrize(("octaves", "flags"), [(5, []), (3, ["--octaves", 3])])
def test_unwarping_gives_back_the_scene(tmp_path, octaves, flags):
    def scene(x, y):  # alike under no turn, mirror or zoom
        return np.exp(-8 * ((x - 0.4) ** 2 + (y + 0.2) ** 2)) + 0.5 * np.exp(-12 * (x**2 + (y - 0.5) ** 2))

    radius, angle = np.geomspace(2.0**-octaves, 1, 64), np.arange(64)[:, None] * 2 * np.pi / 64
    patch = scene(radius * np.cos(angle), radius * np.sin(angle))
    sheet, _ = show(corpus_of(source(tmp_path / "a.npz", patch[None], [1]), geometry="log-polar"), "--unwarp", *flags)

    left, top = MARGIN, TEXT_HEIGHT
    y, x = (np.mgrid[:128, :128] + 0.5) / 64 - 1
    error = sheet[top : top + 128, left : left + 128, 0] / 255 - (scene(x, y) - patch.min()) / np.ptp(patch)
    assert np.abs(error[(np.hypot(x, y) > 2.0**-octaves) & (np.hypot(x, y) < 1)]).max() < 0.02


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--identity spto3", "has no identity spto3"),
        ("--identity spot3 --split val", "val has no identity spot3"),
        ("--split test", "it has train, val"),
        ("--split val --confusers", "has no confusers"),
        ("--unwarp", "holds Cartesian patches"),
        ("--octaves 4", "add --unwarp"),
        ("--run somewhere", "needs --step"),
        ("--step 1 --run somewhere --seed 0", "--seed itself"),
        ("--step 1 --identity spot1", "whole training batch"),
        ("--out sheet.jpg", "must end in .png"),
    ],
)
def test_mistakes_are_explained(corpus, tmp_path, flags, message):
    status, _, err = patchmill("show", corpus, "--out", tmp_path / "sheet.png", *flags.split())
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in err


def test_too_many_patches_are_refused(tmp_path):
    corpus = corpus_of(source(tmp_path / "a.npz", noise(17_000), [1] * 17_000))
    status, _, err = patchmill("show", corpus, "--out", tmp_path / "sheet.png", "--views", 17_000)
    assert (status, "fit on a sheet" in err) == (2, True)


@pytest.mark.parametrize(("side", "shrinks"), [(64, False), (128, True), (1024, True)])
def test_the_recipes_batch_fits_on_a_sheet(side, shrinks):
    tile, _, size = layout(384 + 205, 10, (side, side), 400)
    assert math.prod(size) <= MAX_PIXELS
    assert (tile[0] < side, tile[0] >= 64) == (shrinks, True)


def test_without_system_fonts_no_letter_is_a_box(monkeypatch, request):
    monkeypatch.setattr("patchmill.tools.inspect.contact_sheet.FONTS", ())
    font.cache_clear()
    request.addfinalizer(font.cache_clear)
    assert legible("Zoë ± 猫") == "Zo\\xeb ± \\u732b"
    short = legible("board" + "-" * 4000 + "17", 120)
    assert (short[:5], short[-2:], font().getlength(short) <= 120) == ("board", "17", True)


def test_a_label_that_cannot_be_printed_is_written_as_its_escapes(tmp_path):
    corpus = corpus_of(source(tmp_path / "a.npz", noise(1), ["a\u2029\nb"]))
    assert show(corpus)[1] == [r"a\u2029\nb  train, 1 view"]


def test_cartesian_patches_with_radii_are_shown_and_reported(tmp_path):
    ingest(source(tmp_path / "a.npz", TRAIN, np.arange(36) // 4), tmp_path / "corpus", radii=(0, 6))
    assert len(corners(show(tmp_path / "corpus")[0])) == 36
    assert patchmill("report", "pixels", "--corpus", tmp_path / "corpus", "--out", tmp_path / "page.html").status == 0
