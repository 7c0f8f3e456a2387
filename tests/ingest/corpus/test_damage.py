"""Any damage is found and named, and no damaged byte is handed out."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from corpora import files_of, flip_bit, floats, save_npz

from patchmill.ingest import Corpus, DamagedCorpusError, ingest
from patchmill.ingest.build.compare import compare
from patchmill.ingest.corpus.files import table_from
from patchmill.ingest.corpus.index import write_table
from patchmill.ingest.corpus.verify import rebuild_indexes, verify


def arrays():
    patches = floats(14, 24, 24)
    patches[13] = np.nan
    return {"patches": patches, "labels": np.arange(14) % 7 - 1, "masks": floats(14, 24, 24, seed=1) > 0.2}


@pytest.fixture(scope="module", params=[None, "lz4"])
def whole(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("whole")
    source = save_npz(folder / "a.npz", **arrays())
    return ingest(source, folder / "corpus", shard_size=35_000, compress=request.param, skip_bad=True)


@pytest.fixture
def copy(tmp_path, whole):
    return shutil.copytree(whole.path, tmp_path / "corpus")


def contents(sample):
    return sample.label, sample.origins, sample.pixels.tobytes(), sample.range.tobytes(), sample.mask.tobytes()


def refused_samples(folder, whole):
    """The samples that `folder` refuses to give. Every other one must be right."""
    try:
        corpus = Corpus(folder)
    except DamagedCorpusError:
        return list(range(len(whole)))
    refused = []
    for sample in range(len(whole)):
        where = np.full(whole.views[sample], sample), np.arange(whole.views[sample])
        try:
            assert contents(corpus[sample]) == contents(whole[sample])
        except DamagedCorpusError:
            refused.append(sample)
            with pytest.raises(DamagedCorpusError):
                corpus.gather(*where)
        else:
            assert all(map(np.array_equal, corpus.gather(*where), whole.gather(*where)))
    return refused


def samples_in(corpus, file, start, stop):
    return [
        sample
        for sample, row in enumerate(corpus.index.to_pylist())
        if f"{row['shard']}.tar" == file and row["offset"] < stop and start < row["offset"] + row["size"]
    ]


def assert_names(damage, corpus, samples):
    labels = [corpus.label(sample) for sample in samples]
    assert damage.identities == [label for label in labels if label is not None]
    assert damage.confusers == sum(corpus.views[n] for n, label in zip(samples, labels, strict=True) if label is None)


def test_any_flipped_bit(copy, whole):
    rng = np.random.default_rng(0)
    for file in sorted(copy.iterdir()):
        size = file.stat().st_size
        for byte in [0, size - 1, *rng.integers(size, size=8).tolist()]:
            flip_bit(file, byte, bit := int(rng.integers(8)))
            (damage,) = verify(copy)
            assert damage.file == file.name
            refused = refused_samples(copy, whole)
            if file.suffix == ".tar":
                assert refused == samples_in(whole, file.name, byte, byte + 1)
                assert_names(damage, whole, refused)
            flip_bit(file, byte, bit)
    assert verify(copy) == []


def test_a_flipped_bit_in_a_neighbours_name_costs_only_that_neighbour(copy, whole):
    tar, offset = copy / whole.manifest.shards[0].tar, whole.index["offset"][1].as_py()
    for byte, bit in (8, 0), (9, 0), (0, 7):  # the first makes its key the same as the sample's before it
        flip_bit(tar, offset + byte, bit)
        assert refused_samples(copy, whole) == [1]
        flip_bit(tar, offset + byte, bit)


def test_a_flipped_bit_in_the_version_is_damage_and_not_a_newer_format(copy):
    flip_bit(copy / "manifest.json", (copy / "manifest.json").read_text().index('"version": 2') + 11, 0)
    assert [damage.file for damage in verify(copy)] == ["manifest.json"]


def test_any_cut_or_missing_file(copy, whole):
    rng = np.random.default_rng(1)
    for file in sorted(copy.iterdir()):
        data = file.read_bytes()
        for kept in len(data) - 1, int(rng.integers(len(data))), len(data) // 1024 * 512, 0, None:
            file.unlink() if kept is None else os.truncate(file, min(kept, file.stat().st_size))
            (damage,) = verify(copy)
            assert damage.file == file.name
            refused = refused_samples(copy, whole)
            if file.suffix == ".tar":
                assert len(refused) == len(whole)
                left = file.stat().st_size if file.exists() else 0
                assert_names(damage, whole, samples_in(whole, file.name, left, len(data)))
        file.write_bytes(data)


def test_an_index_that_disagrees_with_its_shard(copy, whole):
    name = whole.manifest.shards[0].sample_index
    table = table_from(whole.folder.read(name))
    labels = table["label"].to_pylist()
    wrong = table.set_column(1, "label", [[labels[1], labels[0], *labels[2:]]])
    files = whole.manifest.files | write_table(copy / name, wrong)
    (copy / "manifest.json").write_bytes(replace(whole.manifest, files=files).to_bytes())
    (damage,) = verify(copy)
    assert (damage.file, damage.identities) == (name, [whole.label(0), whole.label(1)])
    assert "disagrees" in damage.what
    assert rebuild_indexes(copy) == [whole.manifest.shards[0].tar]
    assert files_of(copy) == files_of(whole.path)


def test_lost_indexes_are_made_again_from_the_tars(copy, whole):
    for file in [*copy.glob("*.arrow"), *copy.glob("*.idx")]:
        file.unlink()
    with pytest.raises(DamagedCorpusError, match="--rebuild-index"):
        Corpus(copy)
    assert rebuild_indexes(copy) == [shard.tar for shard in whole.manifest.shards]
    assert files_of(copy) == files_of(whole.path)
    assert rebuild_indexes(copy) == []


def test_a_damaged_tar_is_never_indexed_as_whole(copy, whole):
    shard = whole.manifest.shards[0]
    flip_bit(copy / shard.tar, 5000)
    (copy / shard.sample_index).unlink()
    assert rebuild_indexes(copy) == []
    assert [damage.file for damage in verify(copy)] == [shard.tar, shard.sample_index]


@pytest.mark.parametrize(
    ("key", "place", "change", "message"),
    [
        ("patches", (9, 3, 4), lambda value: value + 0.005, "row 9: a pixel differs"),
        ("patches", (9, 3, 4), lambda _: np.nan, "row 9: a pixel is NaN or infinite, but the corpus holds it"),
        ("patches", 13, lambda _: 0.5, "row 13: the corpus does not hold it"),
        ("labels", 9, lambda _: 4, "row 9: its label is 4, but the corpus holds it under 1"),
        ("labels", 0, lambda _: 4, "row 0: its label is 4, but the corpus holds it under null"),
        ("masks", (9, 3, 4), np.logical_not, "row 9: the mask differs"),
    ],
)
def test_comparing_finds_one_change_in_the_source(tmp_path, whole, key, place, change, message):
    changed = arrays()
    changed[key][place] = change(changed[key][place])
    result = compare(whole, save_npz(tmp_path / "renamed.npz", **changed))
    assert result.differences == 1
    assert message in result.examples[0]
    assert result.identities == ([1] if "row 9" in message else [])


def test_comparing_finds_rows_that_the_source_has_lost(tmp_path, whole):
    result = compare(whole, save_npz(tmp_path / "a.npz", **{key: array[:10] for key, array in arrays().items()}))
    assert (result.compared, result.differences) == (10, 3)
