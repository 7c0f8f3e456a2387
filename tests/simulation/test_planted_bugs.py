"""Each fault that the simulated GPU is there to find, planted in a real run, ends that run."""

import pytest
import torch
from training import AUGMENTED, ON_GPU, make_corpus, patchmill

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("planted"), side=64).path


def weights_left_on_the_host(patch):
    from patchmill.train.kernels import folding

    links = folding._links
    patch(folding, "_links", lambda fold, _: links(fold, torch.device("cpu")))


def a_host_tensor_for_a_kernel(patch):
    patch(torch, "randint", lambda *_, **__: torch.ones(1, dtype=torch.int64))


def no_wait_for_the_upload(patch):
    patch(torch.cuda.Stream, "wait_event", lambda *_: None)


def no_record_stream(patch):
    patch(torch.Tensor, "record_stream", lambda *_: None)


def the_loss_read_before_it_arrives(patch):
    patch(torch.cuda.Event, "synchronize", lambda _: None)


def a_stand_in_for_the_convolutions_input(patch):
    def input_gradient(dy, weight, _bias, strides, padding, _unreached):
        x = dy.new_empty(1).expand(len(dy), 128, *(n * stride for n, stride in zip(dy.shape[2:], strides, strict=True)))
        wanted = True, False, False
        return torch.ops.aten.convolution_backward(
            dy, x, weight, None, strides, padding, (1, 1), False, (0, 0), 1, wanted
        )[0]

    patch(torch, "conv_transpose2d", input_gradient)


def maps_laid_out_channels_first(patch):
    convolve = torch.conv2d
    patch(torch, "conv2d", lambda *arguments: convolve(*arguments).contiguous())


def a_norm_read_on_the_host(patch):
    norm = torch.nn.utils.get_total_norm
    patch(torch.nn.utils, "get_total_norm", lambda tensors: (total := norm(tensors)).clamp(max=total.item()))


def labels_uploaded_with_a_wait(patch):
    from patchmill.pipeline import batches

    patch(batches, "upload", lambda tensor, device: tensor.to(device))


def each_step_read_at_once(patch):
    from patchmill.train.recorder import Recorder

    follow = Recorder.follow
    patch(Recorder, "follow", lambda recorder, outcome: (follow(recorder, outcome), recorder.catch_up()))


@pytest.mark.parametrize(
    ("plant", "found"),
    [
        (weights_left_on_the_host, "mixed devices: expected all tensors to be on the same device"),
        (a_host_tensor_for_a_kernel, "mixed devices: pool_kernel got a tensor"),
        (no_wait_for_the_upload, "race: a tensor is used on a stream that never waited"),
        (no_record_stream, "race: a tensor is used on another stream without record_stream"),
        (the_loss_read_before_it_arrives, "race: the host reads a non_blocking copy"),
        (a_stand_in_for_the_convolutions_input, "hidden copy: convolution_backward lays out the gradient"),
        (maps_laid_out_channels_first, "hidden copy: clone turns"),
        (a_norm_read_on_the_host, "host sync: step 3 leaves the GPU idle, by _local_scalar_dense"),
        (labels_uploaded_with_a_wait, "host sync: step 3 leaves the GPU idle, by a blocking upload"),
        (each_step_read_at_once, "host sync: step 3 leaves the GPU idle, by waiting for the newest event"),
    ],
)
def test_a_planted_bug_is_found(corpus, tmp_path, monkeypatch, faults, plant, found):
    plant(monkeypatch.setattr)
    with pytest.raises(RuntimeError, match=found):
        patchmill("train", corpus, "--out", tmp_path, *ON_GPU, "--steps", 4, "--store", "mapped", "--kernels", "fast")
    assert found in faults()


def test_a_fault_that_is_caught_is_still_on_record(faults):
    with pytest.raises(RuntimeError):
        torch.ones(2, device="cuda").numpy()
    assert "mixed devices" in (found := faults()) and "test_planted_bugs.py" in found


def test_the_gpu_runs_out_of_memory():
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_allocated() + 2**20) / torch.cuda.mem_get_info()[1])
    try:
        for _ in range(3):  # each is freed before the next
            torch.empty(2**19, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**30, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(("preset", "most"), [("recipe", 420), ("augmented", 520), ("compact", 420), ("tiny", 400)])
def test_a_step_launches_no_more_than_it_did(corpus, tmp_path, preset, most):
    from simulated_gpu.operators import launches

    counts = []
    for steps in 1, 1, 2:  # the first fills the caches
        launches.clear()
        design = AUGMENTED if preset == "augmented" else ["--preset", preset]
        flags = *design, "--steps", steps, "--validate-every", 0, "--store", "mapped"
        flags += "--kernels", "fast" if preset in ("recipe", "augmented") else "reference"
        assert patchmill("train", corpus, "--out", tmp_path / str(len(counts)), *ON_GPU, *flags) == 0
        counts.append(launches.total())
    assert 0.9 * most < counts[2] - counts[1] <= most
