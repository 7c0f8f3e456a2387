import copy
import platform
import subprocess
import sys
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from patchmill.train import DescriptorNet
from patchmill.train.cpu.forward import cpu_forward
from patchmill.train.cpu.fourier import fourier_conv
from patchmill.train.network.descriptor_net import wrapped

NETWORKS = [
    {"size": 64},
    {"size": 64, "channels": 2, "wrap": True},
    {"size": (69, 65), "wrap": True, "dropout": 0.0},
    {"size": (64, 98), "channels": 2, "head": "grid", "width": 3},
    {"size": 96},
    {"size": 32, "head": "grid"},
    {"size": (21, 37), "blur_pool": True},
    {"size": 64, "blur_pool": True, "wrap": True},
    {"size": 4, "wrap": True},
    {"size": 64, "width": 1},
]


@pytest.fixture(autouse=True)
def small_batches_take_the_fourier_layers(monkeypatch):
    monkeypatch.setattr("patchmill.train.cpu.forward.FEWEST_PATCHES", 4)


def network_and_patches(dtype=torch.float32, **options):
    torch.manual_seed(0)
    net = DescriptorNet(**{"width": 2} | options).to(dtype)
    with torch.no_grad():
        for layer in net.body:
            layer.norm.weight.normal_(0.5), layer.norm.bias.normal_(0.2, 0.3), layer.norm.running_mean.normal_(0, 0.1)
    patches = torch.rand(7, net.channels, *net.size, dtype=dtype)
    return net, patches


def step(forward, net, patches, seed=1):
    net = copy.deepcopy(net)
    torch.manual_seed(seed)
    descriptors = forward(net, patches)
    descriptors.backward(torch.randn_like(descriptors))
    return (
        {"descriptors": descriptors}
        | {name: p.grad for name, p in net.named_parameters()}
        | net.state_dict(prefix="state.")
    )


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("rows", "columns", "kernel"), [(32, 32, 5), (7, 10, 3), (13, 9, 7), (16, 3, 9), (1, 1, 3)])
def test_the_fourier_convolution_is_as_exact_as_float32(rows, columns, kernel, stride, wrap):
    torch.manual_seed(0)
    x, weight = torch.rand(6, 3, rows, columns).requires_grad_(), torch.randn(4, 3, kernel, kernel).requires_grad_()
    reach = kernel // 2
    padded = wrapped(x, reach) if wrap else F.pad(x, (0, 0, reach, reach))
    wanted = F.conv2d(padded.double(), weight.double(), None, stride, (0, reach))
    found = fourier_conv(x.permute(2, 3, 1, 0).contiguous(), weight, stride, wrap).permute(3, 2, 0, 1)
    gradient = torch.randn(wanted.shape)
    for ours, theirs in zip(
        *([y, *torch.autograd.grad(y, (x, weight), gradient)] for y in (found, wanted)), strict=True
    ):
        assert ours.shape == theirs.shape and (ours - theirs).norm() <= 2e-6 * theirs.norm()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", NETWORKS, ids=str)
def test_outputs_gradients_statistics_and_dropout_equal_the_reference(options, training):
    net, patches = network_and_patches(torch.float64, **options)  # in which no rounding flips a ReLU or a maximum
    patches[0] = 0.5  # a flat patch, whose maxima tie
    net.train(training)
    found, wanted = step(cpu_forward, net, patches), step(DescriptorNet.forward, net, patches)
    torch.testing.assert_close(found, wanted, rtol=1e-7, atol=1e-8)


def test_the_demo_network_agrees_in_float32():
    net, patches = network_and_patches(width=8)
    found, wanted = step(cpu_forward, net, patches), step(DescriptorNet.forward, net.double(), patches.double())
    for name in found:
        if name == "descriptors" or "running" in name:
            assert (found[name] - wanted[name]).norm() <= 1e-4 * wanted[name].norm(), name


def test_the_seed_decides_every_bit():
    net, patches = network_and_patches()
    torch.testing.assert_close(step(cpu_forward, net, patches), step(cpu_forward, net, patches), rtol=0, atol=0)
    assert not torch.allclose(*(step(cpu_forward, net, patches, seed)["descriptors"] for seed in (1, 2)))


@pytest.mark.parametrize("head", ["max", "grid"])
def test_nan_spoils_the_batch_in_training_and_only_its_own_patch_in_evaluation(head):
    net, patches = network_and_patches(head=head)
    patches[2, 0, 5, 5] = torch.nan
    assert cpu_forward(net.eval(), patches).isnan().any(1).tolist() == [i == 2 for i in range(len(patches))]
    assert cpu_forward(net.train(), patches).isnan().all()


def test_it_trains_after_running_in_inference_mode():
    net, patches = network_and_patches(size=(72, 64))
    with torch.inference_mode():
        cpu_forward(net.eval(), patches)
    assert step(cpu_forward, net.train(), patches)["body.0.conv.weight"].any()


def peak_bytes(forward, net, patches):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        step(forward, net, patches)
    events = (event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def test_the_demo_step_needs_no_more_memory_than_the_reference():
    net, patches = DescriptorNet(width=8), torch.rand(176, 1, 64, 64)
    assert peak_bytes(cpu_forward, net, patches) <= peak_bytes(DescriptorNet.forward, net, patches)


def test_a_wrong_shape_is_named():
    net, patches = network_and_patches()
    with pytest.raises(ValueError, match="takes patches of shape"):
        cpu_forward(net, patches[:, :, :32])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_memory_that_is_kept_is_not_faulted_in_again():
    program = """
import resource
from patchmill.train.cpu.forward import keep_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [b"x" * 20_000_000 for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

faults(), print(faults()), keep_freed_memory(), faults(), print(faults())
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    returned, kept = map(int, printed.split())
    assert kept <= returned / 10
