import copy
import re
from dataclasses import replace

import pytest
import torch
from training import same_tensors

from patchmill.pipeline import Batch
from patchmill.train import DescriptorNet, supcon_loss
from patchmill.train.engine import Engine
from patchmill.train.memory import GIB, Footprint, MemoryEstimate
from patchmill.train.settings import Settings
from patchmill.train.step import Trainer

SKIPPED = 2
SETTINGS = Settings(identities=3, views=2, confusers=2, steps=4)


def batch(step, device, side=16):
    patches = torch.rand(8, 1, side, side, generator=torch.Generator().manual_seed(step))
    return Batch(patches=patches.to(device), labels=torch.tensor([0, 0, 1, 1, 2, 2, -1, -1], device=device), step=step)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_steps_are_the_textbook_loops(optimizer):
    """In float64, since Adam makes whole steps of a gradient that is only rounding."""
    torch.manual_seed(0)
    cpu, net = torch.device("cpu"), DescriptorNet(width=2, size=16, dropout=0).double()
    plain = copy.deepcopy(net)
    trainer = Trainer(Engine(net, cpu, torch.float64, False), replace(SETTINGS, optimizer=optimizer))
    kind, options = {"adamw": (torch.optim.AdamW, {}), "sgd": (torch.optim.SGD, {"momentum": 0.9})}[optimizer]
    textbook = kind(plain.parameters(), lr=1e-3, weight_decay=1e-4, **options)
    schedule = torch.optim.lr_scheduler.LinearLR(textbook, 1, 0, 4)
    for step in range(4):
        loss = supcon_loss(plain(batch(step, cpu).patches.double()), batch(step, cpu).labels)
        loss.backward()
        textbook.step(), textbook.zero_grad(), schedule.step()
        assert trainer.step(batch(step, cpu))[0].item() == pytest.approx(loss.item(), 1e-4)
    torch.testing.assert_close(net.state_dict(), plain.state_dict(), atol=1e-8, rtol=1e-8)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon"])
@pytest.mark.parametrize("fault", ["loss", "gradient"])
@pytest.mark.parametrize("bad_step", [0, 1])
def test_a_step_that_is_not_finite_leaves_no_trace(device, optimizer, fault, bad_step):
    side, gpu = (64, True) if device.type == "cuda" else (16, False)

    def weights(with_bad_step):
        torch.manual_seed(0)
        net = DescriptorNet(width=32 if gpu else 2, size=side).to(device)
        trainer = Trainer(
            Engine(net, device, torch.bfloat16 if gpu else torch.float32, gpu), replace(SETTINGS, optimizer=optimizer)
        )
        for step in range(3):
            if step != bad_step:
                assert not trainer.step(batch(step, device, side))[SKIPPED].item()
            elif with_bad_step:
                bad = batch(step, device, side)
                bad.patches[3, 0, 0, 0] = torch.nan if fault == "loss" else 0
                with net.body[2].conv.weight.register_hook(lambda g: g * (torch.inf if fault == "gradient" else 1)):
                    assert trainer.step(bad)[SKIPPED].item()
        return net.state_dict()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert same_tensors(weights(True), weights(False))


def test_a_batch_that_cannot_fit_is_refused_with_settings_that_fit():
    def estimate(settings):
        return MemoryEstimate(Footprint.of(DescriptorNet(width=settings.width)), 4, False)

    refusal = estimate(Settings()).refusal(Settings(), 8 * GIB, "here")
    assert re.search(r"5,888 patches needs about 2\d\.\d GiB .* 8\.0 GiB free", refusal)
    for remedy in refusal.split("would fit: ")[1].split(", or "):
        words = remedy.split()
        smaller = Settings(**{name[2:]: int(value) for name, value in zip(words[::2], words[1::2], strict=True)})
        assert 4 * GIB < estimate(smaller).of(smaller) < 8 * GIB
