"""Every launch of a step, made twice: by the kernel, under the interpreter or on a GPU, and by its twin."""

import pytest
import torch
from simulated_gpu import twins

pytest.importorskip("triton")

from patchmill.train import DescriptorNet
from patchmill.train.kernels import norm_relu, pool, stem
from patchmill.train.kernels.forward import fast_forward
from patchmill.train.kernels.whole import dropout_errors

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
KERNELS = {n: k for module in (norm_relu, pool, stem) for n, k in vars(module).items() if n.endswith("_kernel")}
SHARED_SUMS = {"sum_kernel": 3, "gram_kernel": 1, "stem_kernel": 3}
"""The argument that has a row for each program."""


def copies(arguments):
    """On the host, and one for each tensor however often it is passed, since kernels also work in place."""
    made = {}
    return [made.setdefault(id(a), a.detach().cpu().clone()) if isinstance(a, torch.Tensor) else a for a in arguments]


@pytest.mark.parametrize(("channels", "wrap"), [(1, False), (2, True)])
@pytest.mark.slow
def test_each_twin_leaves_what_its_kernel_leaves(monkeypatch, channels, wrap):
    compared = set()

    def beside_its_twin(name, launch):
        def run(*arguments, grid, warmup, **keywords):
            twins.run(name, *(wanted := copies(arguments)), **keywords)
            launch(*arguments, grid=grid, warmup=warmup, **keywords)
            for position, (ours, theirs) in enumerate(zip(wanted, copies(arguments), strict=True)):
                if isinstance(ours, torch.Tensor):
                    if position == SHARED_SUMS.get(name) and ours is not wanted[position - 1]:
                        ours, theirs = ours.sum(0), theirs.sum(0)
                    ours, theirs = ours.double(), theirs.double()
                    assert (ours - theirs).norm() <= 1e-4 * theirs.norm(), (name, position)
            compared.add(name)

        return run

    for name, kernel in KERNELS.items():
        monkeypatch.setattr(kernel, "run", beside_its_twin(name, kernel.run))
    # What a kernel leaves unwritten must not drown what it writes.
    empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *arguments, **more: empty(*arguments, **more).zero_())
    torch.manual_seed(0)
    net = DescriptorNet(channels=channels, wrap=wrap, dropout=0).to(DEVICE)
    descriptors = fast_forward(net, torch.rand(3, channels, 64, 64, device=DEVICE), torch.float32)
    descriptors.backward(torch.randn_like(descriptors))
    assert compared == {name for name in vars(twins) if name.endswith("_kernel")} == KERNELS.keys()


def test_the_twins_dropout_meets_the_kernels_own_check(monkeypatch):
    for name, kernel in KERNELS.items():
        monkeypatch.setattr(kernel, "run", lambda *a, grid, warmup, name=name, **k: twins.run(name, *a, **k))
    assert max(dropout_errors(torch.device("cpu"), torch.float32, 16).values()) < 1e-6
