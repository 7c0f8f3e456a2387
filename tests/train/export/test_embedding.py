import csv
import io
import json
import tarfile

import numpy as np
import pytest
import torch
from corpora import flip_bit, floats, save_npz
from PIL import Image
from servers import Server, running
from training import TINY, make_corpus, patchmill, write_source

from patchmill.ingest import ingest
from patchmill.ingest.sources import open_source
from patchmill.train import DescriptorNet, load_model
from patchmill.train.engine import Engine
from patchmill.train.export import embedding
from patchmill.train.inference import engine_model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedding")
    assert patchmill("train", make_corpus(folder, masked=True).path, "--out", folder / "run", *TINY, "--steps", 4) == 0
    return folder / "run"


@pytest.fixture
def embed(run, tmp_path, monkeypatch):
    """In chunks of seven, which straddle blocks, parts and shards."""
    monkeypatch.setattr(Engine, "chunk", 7)

    def descriptors(source, *flags, device="cpu"):
        out = tmp_path / "d.npy"
        flags = "--overwrite", "--device", device, "--precision", "fp32", *flags
        assert patchmill("embed", run, source, "--out", out, *flags) == 0
        return np.load(out)

    return descriptors


def described(run, patches):
    patches = torch.as_tensor(patches, dtype=torch.float32)
    with torch.no_grad():
        return load_model(run)(torch.cat([patches, torch.ones_like(patches)], 1)[:, :2])


def test_parts_of_unlike_types_layouts_and_masks_share_chunks(run, embed, tmp_path, device):
    as_bytes = (255 * floats(18, 16, 16)).astype(np.uint8)
    save_npz(tmp_path / "source/1.npz", as_bytes)
    patches, confusers, _ = write_source(tmp_path / "source/2.h5", views=(3,) * 7, confusers=9, masked=True)
    save_npz(tmp_path / "source/10.npz", floats(5, 16, 16), [1, -1, 1, 2, 2])
    last = floats(5, 1, 16, 16)
    parts = as_bytes[:, None] / 255, patches, last[[0, 2, 3, 4]], confusers, last[[1]]
    wanted = torch.cat([described(run, part) for part in parts])
    np.testing.assert_allclose(embed(tmp_path / "source", device=device), wanted, atol=1e-5)


@pytest.mark.parametrize("compress", [None, "lz4"])
def test_a_corpus_gives_its_sources_rows_and_their_labels(run, embed, tmp_path, compress, device):
    first = write_source(tmp_path / "x.h5", views=(3,) * 12, confusers=70, masked=True)
    second = write_source(tmp_path / "val.h5", views=(1, 2, 5, 4), confusers=3, masked=True, seed=1)
    sources = [tmp_path / "x.h5", tmp_path / "val.h5"]
    corpus = ingest(sources, tmp_path / "corpus", pixels="float32", compress=compress, shard_size=50_000)
    assert len(corpus.manifest.shards) > 4

    wanted = described(run, np.concatenate([first[0], second[0], first[1], second[1]]))
    np.testing.assert_allclose(embed(corpus.path, device=device), wanted, atol=1e-5)
    val = embed(corpus.path, "--split", "val", "--labels", tmp_path / "labels.csv", device=device)
    np.testing.assert_allclose(val, embed(tmp_path / "val.h5"), atol=1e-5)
    lines = list(csv.DictReader((tmp_path / "labels.csv").read_text().splitlines()))
    assert [line["label"] and tuple(json.loads(line["label"])) for line in lines] == [*second[2], "", "", ""]
    assert [int(line["row"]) for line in lines] == [*range(12), *range(3)]
    assert {(line["split"], line["file"]) for line in lines} == {("val", "val.h5")}


def arrays(folder):
    for number in 1, 2, 10:
        save_npz(folder / f"{number}.npz", floats(5, 16, 16, seed=number), [number, -1, 0, number, 0])


def images(folder):
    for n, pixels in enumerate((255 * floats(24, 16, 16)).astype(np.uint8)):
        path = folder / ("train", "val")[n % 2] / f"blob{n % 6 * 3}" / f"{n}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def tars(folder):
    """Their members are not in the order of their names."""
    folder.mkdir()
    for number in 2, 10:
        with tarfile.open(folder / f"{number}.tar", "w") as tar:
            for n in 4, 0, 5, 2, 1, 3:
                np.save(pixels := io.BytesIO(), floats(16, 16, seed=10 * number + n))
                for name, data in (f"{n}.npy", pixels.getvalue()), (f"{n}.cls", str(n % 3).encode()):
                    member = tarfile.TarInfo(name)
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize("write", [arrays, images, tars])
def test_a_corpus_keeps_the_order_of_a_source_of_many_files(embed, tmp_path, write):
    write(tmp_path / "source")
    assert len(open_source(tmp_path / "source").parts) > 1
    corpus = ingest(tmp_path / "source", tmp_path / "corpus", pixels="float32", shard_size=20_000)
    np.testing.assert_allclose(embed(corpus.path), embed(tmp_path / "source"), atol=1e-5)


def test_a_corpus_at_a_url_is_fetched_once(embed, tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    corpus = make_corpus(tmp_path, ingest_with={"shard_size": 50_000})
    with running(Server(tmp_path)) as server:
        assert np.array_equal(embed(f"{server.url}/corpus"), embed(corpus.path))
    assert len(corpus.manifest.shards) > 2 and {server.count(shard.tar) for shard in corpus.manifest.shards} == {1}


@pytest.mark.parametrize(("precision", "error"), [("bf16", 0.03), ("fp64", 1e-5)])
def test_every_precision_writes_float32(run, embed, tmp_path, precision, error):
    np.save(tmp_path / "a.npy", patches := floats(9, 16, 16))
    found = embed(tmp_path / "a.npy", "--precision", precision)
    assert found.dtype == np.float32 and 0 < np.abs(found - described(run, patches[:, None]).numpy()).max() < error


def test_skipped_patches_have_no_row_so_the_labels_must_be_asked_for(run, embed, tmp_path, capsys):
    patches = floats(12, 16, 16)
    patches[4, 0, 0] = np.nan
    corpus = ingest(save_npz(tmp_path / "a.npz", patches), tmp_path / "corpus", pixels="float32", skip_bad=True)
    assert patchmill("embed", run, corpus.path, "--out", tmp_path / "d.npy") == 2
    assert "would not line up" in capsys.readouterr().err
    found = embed(corpus.path, "--labels", tmp_path / "rows.csv")
    rows = [int(line["row"]) for line in csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())]
    assert len(rows) == 11
    np.testing.assert_allclose(found, described(run, patches[rows, None]), atol=1e-5)


def test_mistakes_are_named_and_leave_no_file(run, tmp_path, capsys):
    corpus, out = make_corpus(tmp_path / "a"), tmp_path / "out/d.npy"
    flip_bit(corpus.path / corpus.manifest.shards[0].tar, corpus.index["pixels_offset"][3].as_py())
    for arguments, cause in [
        ([corpus.path, "--split", "test"], "no split 'test'; choose from train"),
        ([corpus.path, "--axes", "nwh"], "is a corpus"),
        ([corpus.path, "--labels", corpus.path / "manifest.json"], "one of the files of a corpus"),
        ([corpus.path, "--labels", out], "is given twice"),
        ([make_corpus(tmp_path / "b", side=8).path], "--size 16x16"),
        ([tmp_path / "a/train.h5", "--split", "train"], "are for a corpus"),
        ([corpus.path], "fails its checksum"),
    ]:
        assert patchmill("embed", run, *arguments, "--out", out, "--device", "cpu") == 2
        assert cause in capsys.readouterr().err
    assert list(out.parent.iterdir()) == []


@pytest.mark.real_gpu
def test_the_fast_path_embeds_many_chunks_as_the_reference_does(tmp_path):
    torch.manual_seed(0)
    net, patches = DescriptorNet().cuda(), torch.rand(13_000, 1, 64, 64).cumsum(3)
    with torch.no_grad():
        for some in patches[:3200].cuda().split(64):
            net(some)
        wanted = torch.cat([net.eval()(some.cuda()) for some in patches.split(1000)]).cpu().numpy()
    np.save(tmp_path / "patches.npy", patches[:, 0].numpy())
    engine, source = Engine(net, torch.device("cuda", 0), torch.bfloat16, True), open_source(tmp_path / "patches.npy")
    embedding.embed_source(engine_model(engine), source, (64, 64), tmp_path / "d.npy", resize=False, skip_bad=False)
    assert (np.load(tmp_path / "d.npy") * wanted).sum(1).min() > 0.95
