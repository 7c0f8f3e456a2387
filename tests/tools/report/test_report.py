import base64
import io
import json
import os
import re
import shutil
import subprocess
from argparse import Namespace
from html import unescape
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_curve
from sklearn.metrics.pairwise import cosine_similarity
from theirs import save_their_model, save_their_tracks
from track_files import clip, references, save_tracks
from training import TINY, make_corpus, patchmill, write_source

from patchmill.ingest import Corpus, ingest
from patchmill.ingest.corpus.source_order import source_order
from patchmill.tools.inspect.unwarp import unwarp
from patchmill.tools.report.entries import entries_of
from patchmill.tools.report.results import EDGES, results_of
from patchmill.tools.scores.names import difference, figure, interval, verdict
from patchmill.train import load_model
from patchmill.train.run.checkpoint import choose
from patchmill.train.run.folder import RunFolder

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

MARKUP = "<u id=\"x\">Zoë & 'co'"
LONG = "w" * 120
TWINS, STRAY = (5, 12), 30


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.words = path.read_text(), [], []
        self.feed(self.source)
        self.text = "".join(self.words)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data)

    def rows(self, table):
        """The words in each cell of each row of a table's body."""
        body = re.findall("<tbody>(.*?)</table>", self.source, re.DOTALL)[table]
        rows = (re.findall("<t[hd].*?</t[hd]>", row, re.DOTALL) for row in body.split("</tr>")[:-1])
        return [[" ".join(unescape(re.sub("<.*?>", " ", cell)).split()) for cell in row] for row in rows]

    def charts(self):
        return [attributes["aria-label"] for name, attributes in self.tags if name == "svg"]

    def first_card(self, kind):
        return unescape(re.search(f'Worst {kind}.*?class="card">(.*?)</figure>', self.source, re.DOTALL)[1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two runs on a corpus whose val split has a patch under two labels, and a patch that belongs to none."""
    folder, rng, identity = tmp_path_factory.mktemp("report"), np.random.default_rng(0), np.arange(60) // 3
    for split in "train", "val":
        patches = rng.normal(rng.random((20, 16, 16))[identity], 0.02).astype(np.float32)
        patches[TWINS[1] : TWINS[1] + 3] = rng.normal(patches[TWINS[0]], np.array([0, 0.02, 0.02])[:, None, None])
        patches[STRAY] = np.linspace(0, 1, 16)
        labels = np.array([f"{MARKUP} {n} {LONG}" for n in identity])
        np.savez(folder / f"{split}.npz", patches=patches, labels=labels, confusers=rng.random((9, 16, 16), np.float32))
    ingest([folder / "train.npz", folder / "val.npz"], folder / "corpus", geometry="log-polar")
    for name, rate in ("plain", 0.001), (MARKUP + LONG, 0.002):
        more = "--steps", 6, "--validate-every", 3, "--learning-rate", rate
        assert patchmill("train", folder / "corpus", "--out", folder / name, *TINY, *more) == 0
    report(folder, folder / "plain", folder / (MARKUP + LONG))
    return folder


@pytest.fixture
def run(folder, tmp_path):
    return shutil.copytree(folder / "plain", tmp_path / "run")


def report(folder, *arguments):
    assert patchmill("report", *arguments, "--out", folder / "report.html", "--device", "cpu") == 0
    return Page(folder / "report.html")


def test_the_page_compares_the_runs_and_agrees_with_eval(folder, capsys):
    page = Page(folder / "report.html")
    titles = page.charts()
    assert titles[:4] == ["Loss", "Validation FPR95", "Validation top-1", "ROC curve: recall"] and len(titles) == 6
    assert "learning_rate0.0010.002" in page.text and "width = 4" in page.text
    assert all(phase in page.text for phase in RunFolder(folder / "plain").timing())
    assert patchmill("eval", folder / "plain", folder / "corpus", "--json", "--device", "cpu") == 0
    scores = json.loads(capsys.readouterr().out)
    assert f"<td>{scores['map']:.2%}<small>{scores['intervals']['map'][0]:.2%} to" in page.source


def test_the_histograms_and_the_roc_curve_are_of_all_pairs(folder):
    flags = {"corpus": None, "split": None, "checkpoint": "best", "patches": 99, "mistakes": 1, "octaves": 5.0}
    arguments = Namespace(device="cpu", threshold=None, network=[], **flags)
    (found,) = results_of(entries_of([folder / "plain"]), arguments)
    corpus, (a, b) = Corpus(folder / "corpus"), np.triu_indices(60, 1)
    patches = np.concatenate([corpus[sample].patches for sample in corpus.identities("val")])
    descriptors = load_model(folder / "plain")(torch.from_numpy(patches)[:, None]).detach().double()
    similarity, same = cosine_similarity(descriptors)[a, b], a // 3 == b // 3
    for kind, among in ("matching", same), ("non-matching", ~same):
        wanted = np.histogram(similarity[among].clip(-1, 1), EDGES)[0] / among.sum()
        np.testing.assert_allclose(found.histograms[kind], wanted, atol=1e-9)
    false, true, _ = roc_curve(same, similarity, drop_intermediate=False)
    for recall in 0.5, 0.9, 1:
        assert found.false_rates[found.recalls >= recall].min() == pytest.approx(false[true >= recall].min(), abs=1e-3)


def test_label_errors_lead_to_their_source_rows(folder):
    page = Page(folder / "report.html")
    assert sorted(map(int, re.findall(r"val\.npz, patches, row (\d+)", page.first_card("false matches")))) == [*TWINS]
    miss = page.first_card("misses")
    assert re.search(r"row (\d+)", miss)[1] == str(STRAY) and f"{MARKUP} {STRAY // 3} " in miss
    picture = Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', miss)[1])))
    assert np.array_equal(picture, np.tile(np.arange(16) * 17, (16, 1)))


def test_users_text_stays_text_and_nothing_is_fetched(folder):
    page = Page(folder / "report.html")
    assert MARKUP + LONG in page.text
    assert not {name for name, _ in page.tags} & {"u", "script", "link", "a"}
    assert all(attributes["src"].startswith("data:") for _, attributes in page.tags if "src" in attributes)
    assert not any("id" in attributes for _, attributes in page.tags) and "url(" not in page.source


def test_a_name_that_cannot_be_printed_is_escaped(run):
    page = report(run.parent, run.rename(run.with_name("{{ 6 * 7 }}\n\u202e")))
    assert page.text.count(r"{{ 6 * 7 }}\n\u202e") > 8 and "\u202e" not in page.source


def test_a_run_that_diverged_and_was_killed_mid_line(run):
    lines = [{"step": 1, "loss": 3.0}, {"step": 2, "loss": None}, {"step": 3, "loss": 2.0}, {"step": 4, "loss": None}]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 5, "lo')
    checkpoint = choose(run, "best")
    checkpoint.model["project.weight"].fill_(np.nan)
    (run / "best.pt").write_bytes(checkpoint.to_bytes())
    page = report(run, run)
    for said in "4 of 6 steps", "2 steps had no finite loss", "diverged", "not been validated", "1 line", "not finite":
        assert said in page.text
    assert sum(name == "circle" for name, _ in page.tags) == 2 and "nan" not in page.source


def test_a_run_that_has_only_begun(run):
    for file in run.iterdir():
        if file.name not in ("run.json", "settings.toml"):
            file.unlink()
    text = report(run, run).text
    assert "0 of 6 steps" in text and "no best checkpoint" in text and "Nothing recorded" in text


def test_a_corpus_that_has_moved_can_be_named(tmp_path):
    make_corpus(tmp_path, masked=True, boards=3)
    assert patchmill("train", tmp_path / "corpus", "--out", tmp_path / "run", *TINY, "--steps", 1) == 0
    (tmp_path / "corpus").rename(tmp_path / "moved")
    page = report(tmp_path, tmp_path / "run")
    assert "give --corpus" in page.text and "<img" not in page.source and "<svg" in page.source
    page = report(tmp_path, tmp_path / "run", "--corpus", tmp_path / "moved", "--split", "train", "--patches", 64)
    assert "a sample of the train split" in page.text and "3 boards" in page.text and "<img" in page.source


@pytest.fixture(scope="module")
def tracks(tmp_path_factory):
    """A run on references and angles, another program's model, and descriptors that are perfect or random."""
    folder = tmp_path_factory.mktemp("tracks")
    corpus = ingest(save_their_tracks(folder / "real.tracks"), folder / "corpus", val_boards=["08d", "5b6"])
    assert patchmill("train", corpus.path, "--out", folder / "run", *TINY, "--steps", 2, "--loss", "reference") == 0
    save_their_model(folder / f"{MARKUP}.onnx")
    samples, _ = corpus.locate(source_order(corpus))
    np.save(folder / "perfect.npy", np.eye(samples.max() + 1)[samples])
    np.save(folder / "random.npy", np.random.default_rng(0).normal(size=(len(samples), 8)))
    return folder


def test_any_models_have_evals_scores_and_are_compared_with_the_first(tracks, monkeypatch, capsys):
    monkeypatch.chdir(tracks)
    models = f"{MARKUP}.onnx", "run", "run/last.pt", "perfect.npy", "random.npy"
    assert patchmill("eval", *models, "corpus", "--threshold", 0.6, "--json", "--device", "cpu") == 0
    evaluated = json.loads(capsys.readouterr().out)
    page = report(tracks, *models, "--threshold", 0.6)
    names = [models[0], "run step 2", "last.pt step 2", *models[3:]]

    def cell(scores, name, differences=()):
        paired = f" {verdict(differences, name)} {difference(differences, name)}" if name in differences else ""
        return f"{figure(scores, name)} {interval(scores, name)}{paired}"

    for table, part in enumerate([lambda scores: scores, lambda scores: scores.get("reference", {})]):
        for model, name, row in zip(models, names, page.rows(table), strict=True):
            scores, differences = part(evaluated["models"][model]), part(evaluated["differences"].get(model, {}))
            assert row[0] == (model.split("/")[-1] if table else name)
            assert row[1:] == [cell(scores, score, differences) for score in scores["intervals"]]
        assert "better -" in page.rows(table)[3][1] and "worse +" in page.rows(table)[4][1]

    by_angle = page.rows(2)
    assert [row[1:3] for row in by_angle[::5]] == [[f"{band}°", "12"] for band in ("0-10", "20-30", "60-70")]
    steep = evaluated["models"]["run"]["angles"]["60-70"]
    assert by_angle[11] == ["run", "60-70°", "12", *(cell(steep, score) for score in steep["intervals"])]
    assert page.charts()[:3] == ["By angle: FPR95", "By angle: top-1", "By angle: recall at 0.6"]
    assert {len(row) for row in page.rows(3)} == {2} and "u" not in dict(page.tags)


def test_a_report_needs_no_run_if_it_is_told_the_corpus(tracks):
    page = report(tracks, tracks / "run/best.pt", "pixels", "--corpus", tracks / "corpus")
    assert [row[0] for row in page.rows(0)] == ["best.pt step 2", "pixels"] and "<img" in page.source
    assert not any(f"<h2>{title}" in page.source for title in ("Training", "Where the time went", "Settings"))


def test_a_band_whose_patches_have_no_references_has_no_scores(tmp_path):
    sequences = {"a": references([1, 2], 0), "clip_a": clip([1, 2, 3, 3], 30, [5, 5, 45, 45])}
    ingest(save_tracks(tmp_path / "val.tracks", sequences), tmp_path / "corpus")
    np.save(tmp_path / "perfect.npy", np.eye(4)[[1, 2, 1, 2, 3, 3]])
    page = report(tmp_path, tmp_path / "perfect.npy", "--corpus", tmp_path / "corpus")
    flat, steep = page.rows(2)
    assert flat[4].startswith("100.00%") and steep[3:] == ["-"] * 3
    assert (
        sum(name == "circle" for name, _ in page.tags) >= 2 and ">nan" not in page.source and ">110%" not in page.source
    )


def test_only_models_on_the_same_patches_are_compared(folder, tracks, tmp_path):
    copy = shutil.copytree(tracks / "run", tmp_path / "copy")
    moved = shutil.copytree(tracks / "corpus", tmp_path / "moved")
    (copy / "run.json").write_text(json.dumps(json.loads((copy / "run.json").read_text()) | {"corpus": str(moved)}))
    page = report(tmp_path, folder / "plain", tracks / "run", "pixels", copy, "--mistakes", 1)
    (plain, pixels), (run, same) = page.rows(0), page.rows(1)
    assert (plain[0].split()[0], pixels[0], run[0], same[0]) == ("plain", "pixels", "run step 2", "copy step 2")
    assert same[1] == f"{run[1]} no clear difference +0.00 (+0.00 to +0.00)"


def test_a_model_of_masks_is_also_scored_as_its_exported_file(tmp_path):
    make_corpus(tmp_path, masked=True, views=(4,) * 60)
    assert patchmill("train", tmp_path / "corpus", "--out", tmp_path / "run", *TINY, "--steps", 30) == 0
    assert patchmill("export", tmp_path / "run", "--out", tmp_path / "model.onnx", "--threshold", 0.5) == 0
    write_source(tmp_path / "more.h5", masked=True, seed=1)
    ingest(tmp_path / "more.h5", tmp_path / "corpus", append=True)  # the file too must get what the run held out
    masked, unmasked, exported = report(tmp_path, tmp_path / "run", tmp_path / "model.onnx").rows(0)
    assert (masked[0], unmasked[0]) == ("run step 30", "run without masks, as it is exported step 30")
    assert unmasked[1:4] == exported[1:4] and masked[3].split()[0] != unmasked[3].split()[0]


@pytest.mark.parametrize(("flags", "octaves"), [((), np.log2(96 / 2)), (("--octaves", 2), 2)])
def test_patches_are_unwarped_by_the_corpus_radii_unless_told_otherwise(tracks, flags, octaves):
    card = report(tracks, tracks / "random.npy", "--corpus", tracks / "corpus", *flags).first_card("false matches")
    patch, disc = (
        np.float32(Image.open(io.BytesIO(base64.b64decode(png)))) for png in re.findall('base64,(.*?)"', card)[:2]
    )
    np.testing.assert_allclose(disc[20:-20, 20:-20], unwarp(patch[None], len(disc), octaves)[0, 20:-20, 20:-20], atol=2)


def test_a_long_curve_is_averaged_and_keeps_its_gaps(run):
    losses = [None if 3000 <= step < 4000 else step % 2 for step in range(8000)]
    (run / "metrics.jsonl").write_text("\n".join(json.dumps({"step": n, "loss": x}) for n, x in enumerate(losses)))
    steps, means = entries_of([run])[0].curve("loss")
    assert len(steps) == 400
    np.testing.assert_array_equal(means, np.where((steps > 3000) & (steps < 4000), np.nan, 0.5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["corpus", "--out", "new.html"], "is not a run"),
        (["pixels", "plain/best.pt", "--out", "new.html"], "give --corpus"),
        (["plain", "gone.onnx", "--out", "new.html"], "gone.onnx"),
        (["plain", "val.npz", "--out", "new.html"], "val.npz cannot be scored"),
        (["plain", "--out", "val.npz"], "ends in .html"),
        (["plain", "--out", "new.html", "--corpus", "nowhere"], "nowhere"),
        (["plain", "--out", "new.html", "--split", "tset"], "choose with --split from"),
    ],
)
def test_a_mistake_writes_nothing(folder, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(folder)
    assert patchmill("report", *arguments) == 2
    assert message in capsys.readouterr().err and not (folder / "new.html").exists()


# The report runs no script, so a page around it does the measuring.
FRAMES = """<!doctype html><body>
<iframe src="report.html" width="360"></iframe><iframe src="report.html" width="1280"></iframe>
<script>onload = () => { document.body.textContent = JSON.stringify([0, 1].map(n => {
  const page = frames[n].document, all = selector => [...page.querySelectorAll(selector)];
  return {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    pictures: all("img").map(image => Math.min(image.naturalWidth, image.width)),
    lines: all("svg .line").map(line => line.getTotalLength() * (getComputedStyle(line).stroke != "none")),
    heading: page.querySelector("h1").textContent,
    underlined: all("u").length,
  };
})) }</script>"""


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_a_browser_shows_it_on_narrow_and_wide_screens(folder, tmp_path):
    (folder / "frames.html").write_text(FRAMES)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    shown = subprocess.run([*command, (folder / "frames.html").as_uri()], capture_output=True, check=True, timeout=180)
    for seen in json.loads(unescape(re.search("<body>(.*)</body>", shown.stdout.decode(), re.DOTALL)[1])):
        assert (seen["overflow"], seen["underlined"], seen["heading"]) == (0, 0, f"plain, {MARKUP}{LONG}")
        assert min(seen["pictures"]) >= 16
        assert len(seen["lines"]) == 4 * 2 + 2 * 4 and min(seen["lines"]) > 0


def test_the_marked_threshold_is_the_exported_one_under_the_reference_loss(tracks, tmp_path):
    assert patchmill("export", tracks / "run", "--out", tmp_path / "model.onnx", "--device", "cpu") == 0
    exported = json.loads((tmp_path / "model.json").read_text())["threshold"]
    page = report(tmp_path, tracks / "run", tmp_path / "model.onnx")
    marked = [float(value) for value in re.findall(r"threshold (-?\d\.\d+)", page.source)]
    assert len(marked) >= 2 and marked == pytest.approx([exported] * len(marked), abs=1e-4)
    assert "Pairs with a reference by similarity: run" in page.charts()
