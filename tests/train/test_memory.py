"""The tensors alive during a full step of the fast path, counted on shapes alone. Libraries' scratch is not seen."""

import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from patchmill.pipeline import Batch
from patchmill.train import assembly
from patchmill.train.checkpoint import new_network
from patchmill.train.engine import Engine
from patchmill.train.kernels import norm_relu, pool, stem
from patchmill.train.learner import Learner
from patchmill.train.memory import GIB, WORKSPACE, Demand
from patchmill.train.settings import Placement, Settings

META = torch.device("meta")


class Tally(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if "convolution" in str(operator):  # cuDNN answers channels-last in kind, which the meta device does not
            last = [None if x is None else x.contiguous(memory_format=torch.channels_last) for x in tree_leaves(result)]
            result = tuple(last) if isinstance(result, tuple) else last[0]
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize(("recompute", "most"), [(False, 10 * GIB), (True, 6 * GIB)])
def test_the_estimate_bounds_a_steps_tensors_closely(monkeypatch, wrap, recompute, most):
    for module in norm_relu, pool, stem:
        for kernel in (value for name, value in vars(module).items() if name.endswith("_kernel")):
            monkeypatch.setattr(kernel, "run", lambda *_, **__: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    settings = Settings(wrap=wrap)
    net = new_network(settings, 1, (64, 64)).to(META)
    learner = Learner(Engine(net, META, torch.bfloat16, True, recompute), settings)
    with Tally() as tally:
        patches, labels = torch.empty(5888, 1, 64, 64, device=META), torch.empty(5888, dtype=torch.int64, device=META)
        learner.loss(Batch(patches=patches, labels=labels, step=0)).backward()
    estimate = Demand((64, 64), 2, True, recompute).of(settings)
    assert 0.8 * estimate < tally.peak + WORKSPACE <= estimate and tally.peak + WORKSPACE < most


@pytest.mark.parametrize(("free", "recomputes"), [(7.2 * GIB, True), (15 * GIB, False)])
def test_a_small_card_gets_the_whole_batch_by_recomputing(monkeypatch, free, recomputes):
    monkeypatch.setattr(assembly, "free_memory", lambda _: int(free))
    engine = Engine(new_network(Settings(), 1, (64, 64)), META, torch.bfloat16, True)
    assert assembly.fit(engine, Settings(), Placement())[0].recompute == recomputes
