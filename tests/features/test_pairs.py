"""Choosing pairs, matching against a map, and keeping finished pairs."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import combinations
from pathlib import Path

import h5py
import numpy as np
import pytest
from photo_scenes import painting, save

from patchmill.features import describe_photos, match_photos
from patchmill.features.files.hloc import FeatureFile
from patchmill.features.files.match_file import MatchFile
from patchmill.features.jobs import matcher
from patchmill.features.pairs import pairing
from patchmill.ingest import PatchmillError
from patchmill.tools.cli import main

DATA = Path(__file__).parents[1] / "data"
COLMAP = {"colmap": "database.db", "photos": "photos"}
SEEN = 60
"""The keypoints of a view."""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def made(monkeypatch):
    """The pairs that are matched, and not just looked up."""
    pairs, neighbours = [], matcher.Matcher.neighbours
    monkeypatch.setattr(matcher.Matcher, "neighbours", lambda self, pair: pairs.append(pair) or neighbours(self, pair))
    return pairs


def view(street, start, take=0):
    """The keypoints and descriptors of a photo that sees `SEEN` points along a street, from a place of its own."""
    points = np.random.default_rng(street).normal(size=(start + SEEN, 67))[start:]
    rng = np.random.default_rng([street, start, take])
    x = 5 * np.arange(SEEN) + 60 + rng.uniform(-15, 15) * np.tanh(points[:, 0])
    return np.column_stack([x, 150 + 140 * np.tanh(points[:, 1])]), points[:, 3:] + rng.normal(0, 0.2, (SEEN, 64))


def write(views, path="features.h5"):
    """As hloc does. A view's name is its key."""
    with h5py.File(path, "w") as file:
        for name, place in views.items():
            points, descriptors = view(*place)
            arrays = {"keypoints": points, "descriptors": descriptors.T}
            file.create_group(name).update({key: np.float32(values) for key, values in arrays.items()})
            file[name]["image_size"] = 420, 300
            save(Path("photos", name), np.zeros((300, 420), np.uint8))


def shuffled(places):
    return {f"{name}.png": places[n] for name, n in enumerate(np.random.default_rng(0).permutation(len(places)))}


def shared(a, b):
    return max(0, SEEN - abs(a[1] - b[1])) * (a[0] == b[0])


def chosen(views, spoil=lambda descriptors: descriptors):
    """The graph of a run in which the truth stands in for verification."""
    graph = pairing.Graph(list(views))
    for pairs in pairing.rounds(graph, lambda name: spoil(view(*views[name])[1])):
        for a, b in pairs:
            graph.add((a, b), count if (count := shared(views[a], views[b])) >= 15 else 0)
    assert graph.tried == sum(map(len, graph.links)) / 2 <= 15 * len(views)
    return graph


def share_tried(views, graph, least):
    places = list(views.values())
    strong = [(a, b) for a, b in combinations(range(len(places)), 2) if shared(places[a], places[b]) >= least]
    return np.mean([b in graph.links[a] for a, b in strong])


def match(features="features.h5", out="matches.h5", **options):
    return match_photos(features, out, workers=2, **options)


def matches(path="matches.h5"):
    with h5py.File(path) as file:
        return {(a, b): [values[:].tolist() for values in file[a][b].values()] for a in file for b in file[a]}


def tables(path="database.db"):
    with closing(sqlite3.connect(path)) as database:
        return list(database.iterdump())


# Choosing


KINDS = {
    "floats": lambda descriptors: descriptors,
    "bytes like SIFT's": lambda descriptors: np.uint8(np.tile(descriptors, 2).clip(0) * 40),
    "packed bits": lambda descriptors: np.packbits(np.tile(descriptors, 4) > 0, axis=1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_scene_larger_than_the_nearest_is_matched_whole_among_strangers(kind):
    views = shuffled([(0, start) for start in range(30)] + [(street, 0) for street in range(1, 90)])
    graph = chosen(views, KINDS[kind])
    assert share_tried(views, graph, 30) == 1 and len(set(graph.groups())) == 90


def test_bursts_that_fill_their_own_nearest_are_joined():
    places = [(street, 35 * burst, take) for burst in range(4) for street in (0, 1) for take in range(20)]
    views = {f"{n}.png": place for n, place in enumerate(places)}  # the order of names joins none of them
    assert sorted(np.unique(chosen(views).groups(), return_counts=True)[1]) == [80, 80]


def test_frames_are_tried_in_natural_order_and_blank_ones_are_nobodys_nearest():
    descriptors = {f"{n}.png": view(n, 0)[1][: SEEN * (n != 9)] for n in range(60)}
    pairs = pairing.choose_pairs(descriptors)
    assert {(f"{n}.png", f"{n + 1}.png") for n in range(59)} < set(pairs) and len(set(pairs)) == len(pairs) <= 15 * 60
    assert sum("9.png" in pair for pair in pairs) == 4
    assert len(pairing.choose_pairs(dict.fromkeys(descriptors, np.zeros((0, 64))))) == 59 + 58
    assert len(pairing.choose_pairs(dict(list(descriptors.items())[:50]))) == 50 * 49 / 2


def test_the_command_chooses_pairs_and_keeps_them_when_photos_are_added(capsys, made, monkeypatch):
    for name, value in {"FEW": 10, "NEAREST": 2, "BUDGET": 6}.items():  # which saves the time of a thousand pairs
        monkeypatch.setattr(pairing, name, value)
    views = shuffled([(street, 20 * step) for street in range(5) for step in range(4)])
    write(views)
    assert main(["match", "features.h5", "--out", "matches.h5", "--pairs-out", "pairs.txt"]) == 0
    assert "leave 5 groups of photos, of the sizes 4, 4, 4, 4, 4" in capsys.readouterr().out
    before, listed = matches(), [line.split() for line in Path("pairs.txt").read_text().splitlines()]
    assert len(before) <= 120 and 15 <= len(listed) <= 25 and all(shared(views[a], views[b]) for a, b in listed)

    write(views | {"5a.png": (0, 10), "new.png": (9, 0)})
    made.clear()
    assert match(pairs_out="pairs.txt").groups == [5, 4, 4, 4, 4, 1]
    assert made and not before.keys() & made and "5a.png" in Path("pairs.txt").read_text()
    match(out="fresh.h5")
    assert matches() == before | matches("fresh.h5") != matches("fresh.h5")
    assert match(overwrite=True).pairs_tried == len(matches("fresh.h5"))
    assert match(pairs="all").pairs_tried == 22 * 21 / 2


def test_a_list_called_all_comes_before_the_word():
    write({f"{n}.png": (0, n) for n in range(3)})
    Path("all").write_text("0.png 2.png")
    assert match(pairs="all")[2:] == (1, [2])


def test_a_list_is_written_only_if_hloc_can_read_it_and_nothing_is_lost():
    write({"a.png": (0, 0), "b.png": (0, 9), "c.png": (0, 18)})
    Path("one.txt").write_text("c.png a.png")
    for text in "my notes\n", "b.png c.png\na.png b.png\n", "a.png b.png\n":
        Path("pairs.txt").write_text(text)
        with pytest.raises(PatchmillError, match=r"pairs\.txt.*--overwrite"):
            match(pairs="one.txt", pairs_out="pairs.txt")
    write({"a b.png": (0, 0), "c.png": (0, 9)})
    with pytest.raises(PatchmillError, match=r"rename a b\.png"):
        match(pairs_out="new.txt")
    assert not Path("matches.h5").exists()


# Against a map


def test_queries_are_matched_with_the_map_alone_and_come_first():
    mapped = {f"{n}.png": (n // 3, 12 * (n % 3)) for n in range(60)}
    queries = {"0.png": (7, 5), "21.png": (0, 5), "22.png": (7, 6), "59.png": mapped["59.png"], "lost.png": (99, 0)}
    write(mapped, "map.h5")
    write(queries)
    assert match(against="map.h5", pairs_out="pairs.txt")[1:] == (11, 4 * 20 - 1 + 30, [])
    listed = {tuple(line.split()) for line in Path("pairs.txt").read_text().splitlines()}
    assert listed == {(q, m) for q in queries for m in mapped if shared(queries[q], mapped[m])} - {("59.png",) * 2}
    partners = np.array(matches()["0.png", "21.png"][0])
    assert (partners >= 0).sum() > 45 and (partners == np.arange(SEEN) + 5)[partners >= 0].all()

    Path("some.txt").write_text("0.png 21.png\n21.png 0.png\n0.png 0.png\n3.png lost.png")
    assert match(out="some.h5", against="map.h5", pairs="some.txt")[1:3] == (2, 4)
    assert ("lost.png", "3.png") in matches("some.h5")
    with pytest.raises(PatchmillError, match="other pairs"):
        match()


def test_a_map_must_be_of_the_same_model():
    save(Path("photos/a.png"), painting(0)[:150, :200])
    for model in "rootsift", "pretrained":
        describe_photos(model, "photos", model + ".h5", max_keypoints=20)
    write({"b.png": (0, 0)}, "foreign.h5")
    for other, options, told in (
        ("pretrained.h5", {}, "different models"),
        ("foreign.h5", {}, "the length 128.* 64"),
        ("rootsift.h5", {}, "no other photo"),
        ("rootsift.h5", COLMAP, "cannot go with --against"),
    ):
        with pytest.raises(PatchmillError, match=told):
            match("rootsift.h5", against=other, **options)
    assert not list(Path().glob("*matches*"))


# Kept work


FIVE = {f"{n}.png": (0, 8 * n) for n in range(4)} | {"other.png": (1, 0)}
KILLED = """
import itertools, os
from patchmill.features import match_photos
from patchmill.features.jobs import matcher
calls, verify = itertools.count(), matcher.verify_matches
matcher.verify_matches = lambda *given: os._exit(9) if next(calls) == 4 else verify(*given)
match_photos("features.h5", "matches.h5", colmap="database.db", photos="photos", cameras="single", workers=1)
"""


def test_a_killed_run_goes_on_to_the_unbroken_runs_result(made):
    write(FIVE)
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == 9
    counts = match(cameras="single", **COLMAP)
    assert len(made) == 6 and not list(Path().glob(".*"))
    assert match(out="whole.h5", colmap="whole.db", photos="photos", cameras="single") == counts
    assert matches() == matches("whole.h5") and tables() == tables("whole.db")


@pytest.mark.parametrize("verify", [True, False])
def test_only_the_pairs_of_new_and_changed_photos_are_matched_again(made, verify):
    write(FIVE)
    match(verify=verify, **COLMAP)
    write(FIVE | {"2.png": (0, 20), "0a.png": (0, 3)})
    made.clear()
    match(verify=verify, **COLMAP)
    assert len(made) == 9 and all({"2.png", "0a.png"} & set(pair) for pair in made)
    match(out="whole.h5", colmap="whole.db", photos="photos", verify=verify)
    assert matches() == matches("whole.h5") and tables() == tables("whole.db")


def test_a_database_needs_no_new_matching_and_other_settings_do(made):
    write(FIVE)
    assert match() == match(**COLMAP) and len(made) == 10
    match(ratio=0.95)
    match(ratio=0.95, verify=False)
    assert len(made) == 30


# Reading


def read(path="matches.h5"):
    with closing(FeatureFile(Path("features.h5"))) as features, closing(MatchFile(Path(path), features)) as file:
        return {pair: found.pairs.tolist() for pair, found in file}


def test_matches_are_read_only_with_their_own_features():
    write({"x/a_1.png": (0, 0), "b.png": (0, 9)})
    match(verify=False)
    assert {(row, row + 9) for row in range(SEEN - 9)} <= set(map(tuple, read()["b.png", "x/a_1.png"]))
    write({"x/a_1.png": (0, 0), "b.png": (0, 10)})
    with pytest.raises(PatchmillError, match=r"other features of b\.png"):
        read()


@pytest.mark.parametrize("group", ["x-a_1.png/b.png", "x-a_1.png_b.png"])
def test_hlocs_matches_are_read(group):
    def theirs(partners):
        with h5py.File("hloc.h5", "w") as file:
            file.create_group(group).update(matches0=np.int16(partners), matching_scores0=np.float16(partners) * 0)
        return read("hloc.h5")

    write({"x/a_1.png": (0, 0), "b.png": (0, 9)})
    assert theirs([-1, 7] + [-1] * (SEEN - 2)) == theirs([-1, 7]) == {("x/a_1.png", "b.png"): [[1, 7]]}
    for partners in [-1, 7, -1], [-1, SEEN], [-1] * SEEN + [7]:
        with pytest.raises(PatchmillError, match="other keypoints"):
            theirs(partners)


@pytest.mark.parametrize("stored", ["shipped-v1/matches.h5", "features-v2/matches.h5", "features-v2/keyed-matches.h5"])
def test_stored_matches_are_read(stored):
    shutil.copy((DATA / stored).with_name("features.h5"), "features.h5")
    partners, _ = matches(DATA / stored)["a.png", "b.png"]
    wanted = [[i, j] for i, j in enumerate(partners) if j >= 0]
    assert wanted and read(DATA / stored) == {("a.png", "b.png"): wanted}
