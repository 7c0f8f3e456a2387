"""Whether accepted runs fit. Whole steps run on shapes alone, and their allocations go through a model allocator."""

import os
import re
from contextlib import nullcontext

import pytest
import torch
from allocator import Trace
from training import ON_GPU, make_corpus, patchmill, settings_of

pytest.importorskip("triton")

from patchmill.pipeline import Batch
from patchmill.pipeline.devices import free_memory
from patchmill.train import plan, step
from patchmill.train.engine import Engine, start_device
from patchmill.train.evaluate.validation import describe
from patchmill.train.kernels import norm_relu, pool, stem
from patchmill.train.memory import GIB, WORKSPACE, Footprint, MemoryEstimate
from patchmill.train.network.making import new_network
from patchmill.train.settings import PRESETS, Placement, Settings
from patchmill.train.step import Trainer

AUGMENTED = {"wrap": True, "augment": "log-polar", "optimizer": "muon"}
META, GPU = torch.device("meta"), torch.device("cuda", 0)


def estimate_of(settings, channels, fast, recompute):
    return MemoryEstimate(Footprint.of(new_network(settings, channels, (64, 64))), 2, fast, recompute).of(settings)


@pytest.fixture
def trace_of(monkeypatch):
    for module in norm_relu, pool, stem:
        for kernel in (value for name, value in vars(module).items() if name.endswith("_kernel")):
            monkeypatch.setattr(kernel, "run", lambda *_, **__: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())

    monkeypatch.setattr(step, "_running_statistics", lambda _: [])  # it reads values

    def steps_and_a_validation(settings, channels, fast, recompute):
        with Trace() as trace:
            net = new_network(settings, channels, (64, 64)).to(META, torch.float32 if fast else torch.bfloat16)
            trainer = Trainer(Engine(net, META, torch.bfloat16, fast, recompute), settings)
            _optimisers_state = [torch.empty_like(parameter) for parameter in 2 * list(net.parameters())]
            for n in range(3):
                patches = torch.empty(settings.batch_size, channels, 64, 64, device=META)
                batch = Batch(patches=patches, labels=patches.new_empty(len(patches), dtype=torch.int64), step=n)
                trainer.backward(batch)
                net.zero_grad()
                if n == 1:
                    describe(trainer.engine, patches[:2048])
        return trace

    return steps_and_a_validation


@pytest.mark.parametrize("flags", [{}, AUGMENTED, PRESETS["cartesian"]], ids=["recipe", "augmented", "cartesian"])
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("recompute", "most"), [(False, 10 * GIB), (True, 5.5 * GIB)])
def test_the_fast_path_fits_in_its_estimate_with_the_allocators_slack(trace_of, flags, channels, recompute, most):
    settings = Settings(**flags)
    trace = trace_of(settings, channels, True, recompute)
    estimate = estimate_of(settings, channels, True, recompute)
    assert 0.6 * estimate < trace.peak() < most
    assert all(trace.fits(estimate - WORKSPACE + spare) for spare in range(0, GIB, GIB // 8))
    assert estimate < 7 * GIB or not recompute


@pytest.mark.parametrize(
    "flags",
    [
        {},
        AUGMENTED | {"blur_pool": True},
        {"width": 16, "identities": 300, "head": "grid"},
        {"body": "deep", "head": "harmonic", "wrap": True},
    ],
    ids=str,
)
def test_eager_pytorch_fits_in_its_estimate_too(trace_of, flags):
    settings = Settings(**flags)
    trace, estimate = trace_of(settings, 1, False, False), estimate_of(settings, 1, False, False)
    assert trace.fits(estimate - WORKSPACE) and trace.peak() > 0.7 * estimate


@pytest.mark.parametrize("preset", ["tiny", "compact", "precise"])
def test_a_small_network_fits_in_its_estimate(trace_of, preset):
    settings = settings_of(preset)
    assert trace_of(settings, 1, False, False).fits(estimate_of(settings, 1, False, False) - WORKSPACE)


def test_the_model_allocator_strands_memory_between_live_tensors():
    trace = Trace()
    trace.events = [(0, 3 * GIB), (0, 0), (1, GIB), (2, 3 * GIB)]
    assert trace.peak() == 4 * GIB and not trace.fits(5 * GIB) and trace.fits(6 * GIB)


@pytest.fixture
def fit_on(monkeypatch):
    monkeypatch.setattr(plan, "device_name", lambda _: "the GPU")

    def fit(gib, **placement):
        monkeypatch.setattr(plan, "free_memory", lambda _: int(gib * GIB))
        monkeypatch.setattr(plan, "choose_engine", lambda net, *_: Engine(net, GPU, torch.bfloat16, True))
        net = new_network(Settings(), 1, (64, 64))
        return plan.make_plan(net, Settings(), Placement(**placement), GPU)

    return fit


def test_a_small_gpu_gets_the_whole_batch_by_recomputing_and_a_smaller_one_a_refusal(fit_on):
    assert fit_on(7).engine.recompute and not fit_on(15).engine.recompute
    assert re.search(r"needs about 6\.4 GiB .* 5\.9 GiB free. This would fit: --identities", fit_on(5.9).refusal)


def test_dali_counts_where_it_is_asked_for(fit_on):
    assert fit_on(13.5, decoder="dali").engine.recompute and not fit_on(13.5).engine.recompute
    assert re.search(r"needs about 7\.3 GiB .* This would fit: --decoder torch", fit_on(7, decoder="dali").refusal)


@pytest.mark.gpu
def test_a_cap_on_the_process_counts_as_the_gpus_size():
    held = torch.cuda.memory_allocated(GPU)
    torch.cuda.set_per_process_memory_fraction((held + GIB) / torch.cuda.mem_get_info(GPU)[1], GPU)
    try:
        assert free_memory(GPU) == pytest.approx(GIB, rel=0.01)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("own", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_segments_expand_unless_the_user_has_set_the_allocator_up(monkeypatch, own):
    monkeypatch.setattr(os, "environ", {own: "max_split_size_mb:512"} if own else {})
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", (asked := []).append)
    start_device(Placement(device="cuda"))
    assert asked == ([] if own else ["expandable_segments:True"])


@pytest.mark.gpu
def test_running_out_of_memory_ends_with_a_message(tmp_path, monkeypatch, capsys):
    def take_a_terabyte(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "step", take_a_terabyte)
    assert patchmill("train", make_corpus(tmp_path, side=64).path, "--out", tmp_path / "run", *ON_GPU) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert "ran out of memory" in message and "a smaller batch" in message
