import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import lz4.block
import numpy as np
import pytest
import torch
from corpora import flip_bit
from training import make_corpus

from patchmill.ingest import DamagedCorpusError, PatchmillError
from patchmill.ingest.corpus.manifest import Encoding
from patchmill.pipeline import Batches
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.choice import Storage
from patchmill.pipeline.stores.decoding import Parcel, stage
from patchmill.pipeline.stores.mapped import MappedStore

# `make` installs DALI on Linux, so there its absence is a failure.
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DALI is for Linux only")

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SHAPE = {"identities": 7, "views": 3, "confusers": 9}


def encoding(pixels="uint8", channels=1, codec=None):
    return Encoding(shape=(12, 7), channels=channels, log_polar=True, pixels=pixels, codec=codec)


def rows_of(corpus, count, seed=0):
    return corpus.locate(np.random.default_rng(seed).integers(0, corpus.views.sum(), count))


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.cpu().view(torch.int32), b.cpu().view(torch.int32))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("lz4"), masked=True, ingest_with={"compress": "lz4"})


@pytest.fixture
def dali():
    from patchmill.pipeline.stores import dali as dali_decoder

    return dali_decoder


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("compress", [None, "lz4"])
@pytest.mark.parametrize("pixels", ["uint8", "float16", "float32"])
def test_dali_gives_the_torch_decoders_very_batches(tmp_path, device, pixels, compress, masked):
    settings = {"pixels": pixels, "compress": compress, "shard_size": 40_000}
    corpus = make_corpus(tmp_path, side=13, masked=masked, ingest_with=settings)
    wanted = Batches(corpus, **SHAPE, steps=6, device="cpu", store="mapped", decoder="torch")
    with Batches(corpus, **SHAPE, steps=6, device=device, store="mapped", decoder="dali") as found:
        for ours, theirs in zip(found, wanted, strict=True):
            assert ours.patches.device == device and ours.patches.is_contiguous()
            assert same_bits(ours.patches, theirs.patches)


def test_threads_fetch_any_number_of_rows_and_the_patches_outlive_the_store(corpus, device):
    store, requests = MappedStore(corpus, device, "dali"), [rows_of(corpus, n % 37, n) for n in range(120)]
    assert store.dali.takes_blocks == (device.type == "cuda")
    with ThreadPoolExecutor(4) as pool:
        kept = list(pool.map(lambda rows: store.fetch(*rows).decode(), requests))
    store.close()
    gc.collect()
    MappedStore(corpus, device, "dali").fetch(*rows_of(corpus, 500))  # it would take any memory that was freed
    for patches, rows in zip(kept, requests, strict=True):
        assert same_bits(patches, MappedStore(corpus, CPU).fetch(*rows).decode())


@pytest.mark.parametrize("decoder", ["torch", "dali"])
def test_a_parcel_can_be_decoded_again(corpus, device, decoder):
    parcel = MappedStore(corpus, device, decoder).fetch(*rows_of(corpus, 20))
    assert same_bits(parcel.decode().clone(), parcel.decode())


def test_nothing_is_copied_on_the_way_in_or_out(dali, device, monkeypatch):
    staged, _ = dali.trial_batch(encoding(channels=2), pinned=device.type == "cuda")
    inputs = dali.pipeline_inputs(staged)
    assert [inputs[name].data_ptr() for name in ("pixels", "mask")] == [t.data_ptr() for t in staged.tensors[::2]]

    decoder, outputs, run = dali.DaliDecoder(encoding(channels=2), device), [], dali.Pipeline.run
    monkeypatch.setattr(dali.Pipeline, "run", lambda self, **inputs: outputs.append(run(self, **inputs)) or outputs[0])
    patches = decoder.send(staged).decode()
    assert patches.data_ptr() == outputs[0][0][0].data_ptr()


@pytest.mark.parametrize("pixels", ["uint8", "float16", "float32"])
def test_the_gpu_graph_is_valid_and_has_an_input_for_all_that_it_is_fed(dali, pixels):
    for codec, staged in zip((None, "lz4"), dali.trial_batch(encoding(pixels, 2), pinned=False), strict=True):
        pipeline = dali.define_pipeline(encoding(pixels, 2, codec), GPU)
        graph = pipeline.serialize()  # DALI checks each operator's arguments and devices against its schema
        assert pipeline._pipe.requires_gpu()
        assert (b"decoders__Inflate" in graph) == (b"check_output_size" in graph) == (codec == "lz4")
        sources = {op.name for op in pipeline._ops if not op.inputs}
        assert sources == dali.pipeline_inputs(staged).keys()


def test_the_chunks_for_the_gpu_inflate_to_the_patches(dali, corpus):
    rows, (plain, blocks) = rows_of(corpus, 50), dali.trial_batch(encoding("float16"), pinned=False)
    for staged, wanted in (
        (stage(corpus, *rows, CPU, blocks=True), corpus.gather(*rows).pixels),
        (blocks, plain.tensors[0].numpy()),
    ):
        data, offsets, sizes = (dali.pipeline_inputs(staged)[name].numpy() for name in ("pixels", "offsets", "sizes"))
        assert (data.ndim, data.dtype, offsets.dtype, sizes.dtype) == (1, np.uint8, np.int32, np.int32)
        for patch, start, size in zip(wanted, offsets, sizes, strict=True):
            assert lz4.block.decompress(data[start : start + size], patch.nbytes) == patch.tobytes()


@pytest.mark.gpu
def test_a_busy_stream_reads_each_batch_before_its_memory_is_reused(corpus):
    device, sampler = torch.device("cuda", 0), Sampler(corpus, **SHAPE, seed=0)
    store, copies = MappedStore(corpus, device, "dali"), []
    with torch.cuda.stream(torch.cuda.Stream(device)):
        for step in range(40):
            patches = store.fetch(*sampler.draw(step)[:2]).decode()
            torch.cuda._sleep(20_000_000)
            copies.append(patches.clone())
            del patches
    torch.cuda.synchronize(device)
    for step, copy in enumerate(copies):
        assert same_bits(copy, MappedStore(corpus, CPU).fetch(*sampler.draw(step)[:2]).decode())


@pytest.mark.real_gpu
def test_a_block_that_inflates_to_too_much_is_refused(dali):
    _, blocks = dali.trial_batch(encoding("float32"), pinned=True)
    decoder = dali.DaliDecoder(encoding("uint8", codec="lz4"), torch.device("cuda", 0))
    with pytest.raises((RuntimeError, ValueError, IndexError)):
        decoder.send(blocks)


def test_damage_surfaces_as_itself(tmp_path, device, logged):
    corpus = make_corpus(tmp_path, ingest_with={"compress": "lz4"})
    victim = corpus.index.to_pylist()[11]
    flip_bit(corpus.path / f"{victim['shard']}.tar", victim["pixels_offset"] + 5)
    store = MappedStore(corpus, device, "dali", optional=True)
    with pytest.raises(DamagedCorpusError, match="fails its checksum"):
        store.fetch(np.array([11]), np.array([0]))
    assert len(store.fetch(np.array([10]), np.array([0])).decode()) == 1
    assert store.dali and "FALLING BACK" not in logged()


@pytest.mark.parametrize(
    ("device", "codec", "room", "wanted", "reason"),
    [
        (GPU, "lz4", 2 * 10**9, "dali", "needs 964.7 MB of the 2.0 GB"),
        (GPU, "lz4", 9 * 10**8, "torch", "needs 964.7 MB of the 900.0 MB"),
        (GPU, None, 80 * 10**9, "torch", "LZ4 shards"),
        (CPU, "lz4", 80 * 10**9, "torch", "to a GPU"),
    ],
)
def test_auto_takes_dali_where_it_has_work_and_room(monkeypatch, device, codec, room, wanted, reason):
    monkeypatch.setattr("patchmill.pipeline.stores.choice.free_memory", lambda _: room)
    manifest = SimpleNamespace(encoding=replace(encoding(codec=codec), shape=(64, 64)))
    sampler = SimpleNamespace(corpus=SimpleNamespace(manifest=manifest), rows=5888)
    decoder, why = Storage(device, reserve=0).decoder_for("mapped", sampler)
    assert decoder == wanted and reason in why


@pytest.mark.parametrize("store", ["auto", "mapped", "streamed"])
@pytest.mark.parametrize("decoder", ["auto", "dali"])
def test_the_decoder_that_is_named_is_the_one_that_decodes(corpus, dali, device, monkeypatch, caplog, store, decoder):
    sent, send = [], dali.DaliDecoder.send
    monkeypatch.setattr(dali.DaliDecoder, "send", lambda *arguments: sent.append(1) or send(*arguments))
    caplog.set_level("DEBUG", "patchmill")
    with Batches(corpus, **SHAPE, steps=3, device=device, store=store, decoder=decoder) as batches:
        sent.clear()  # the trial
        assert len(list(batches)) == 3
    by_dali = decoder == "dali" or (device.type == "cuda" and store != "auto")
    assert len(sent) == 3 * by_dali and f"decoder {decoder}: chose {'dali' if by_dali else 'torch'};" in caplog.text


@pytest.mark.parametrize(("decoder", "message"), [("dali", "use --store mapped"), ("nvjpeg", "auto, dali and torch")])
def test_the_resident_store_ignores_no_decoder(corpus, decoder, message):
    with pytest.raises(PatchmillError, match=message):
        Batches(corpus, **SHAPE, device="cpu", store="resident", decoder=decoder)


@pytest.mark.parametrize("missing", ["nvidia", "nvidia.dali"])
def test_without_dali_the_extras_are_named(corpus, monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    decoder, reason = Storage(GPU).decoder_for("mapped", Sampler(corpus, **SHAPE, seed=0))
    assert decoder == "torch" and "patchmill[cuda12]" in reason
    with pytest.raises(PatchmillError, match=r"patchmill\[cuda12\].*patchmill\[cuda13\].*--decoder torch"):
        Batches(corpus, **SHAPE, device="cpu", decoder="dali")


def fuse(monkeypatch, dali):
    """One rounding where there should be two."""

    def send(self, staged):
        pixels, (low, step) = staged.tensors[0], staged.tensors[1].double().T[:, :, None, None]
        return Parcel(lambda: (pixels * step + low).float()[:, None])

    monkeypatch.setattr(dali.DaliDecoder, "send", send)


def starve(monkeypatch, dali):
    """A real failure inside the pipeline: inputs that do not go together."""
    inputs = dali.pipeline_inputs
    monkeypatch.setattr(dali, "pipeline_inputs", lambda staged: inputs(staged) | {"low": torch.zeros(3, 1, 1, 1)})


def uninstall_half(monkeypatch, dali):
    monkeypatch.setitem(sys.modules, dali.__name__, None)


@pytest.mark.parametrize(
    ("fault", "told"), [(fuse, "differently from torch"), (starve, "DALI raised"), (uninstall_half, "ModuleNotFound")]
)
def test_a_dali_that_fails_its_trial_is_not_used(dali, tmp_path, logged, monkeypatch, fault, told):
    corpus = make_corpus(tmp_path)
    fault(monkeypatch, dali)
    assert MappedStore(corpus, CPU, "dali", optional=True).dali is None
    assert "FALLING BACK" in logged() and told in logged()
    with pytest.raises(PatchmillError, match=f"--decoder torch.*{told}"):
        MappedStore(corpus, CPU, "dali")


def test_a_later_failure_loses_no_batch(corpus, dali, logged, monkeypatch):
    lenient, strict = MappedStore(corpus, CPU, "dali", optional=True), MappedStore(corpus, CPU, "dali")
    rows = rows_of(corpus, 20)
    wanted = lenient.fetch(*rows).decode()
    starve(monkeypatch, dali)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: same_bits(lenient.fetch(*rows).decode(), wanted), range(8)))
    assert "FALLING BACK" in logged() and lenient.dali is None
    with pytest.raises(PatchmillError, match="--decoder dali failed"):
        strict.fetch(*rows)


def test_dali_is_imported_only_when_used_and_lets_a_process_end_in_mid_stream(corpus):
    script = f"""
import sys, torch
from patchmill.pipeline.stores.choice import has_dali
from patchmill.pipeline import Batches
assert has_dali()
Batches({str(corpus.path)!r}, device="cpu")[0]
assert "nvidia.dali" not in sys.modules
unfinished = iter(Batches({str(corpus.path)!r}, device="cpu", decoder="dali"))
kept = next(unfinished)
assert "nvidia.dali" in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
