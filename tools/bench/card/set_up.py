"""The device, the size of work that suits it, and a synthetic corpus for the other parts."""

from dataclasses import replace

import torch

from patchmill.ingest.build.passes import build
from patchmill.ingest.build.request import Request
from patchmill.pipeline.devices import device_name
from patchmill.pipeline.drivers import unusable_gpu
from patchmill.tools.bench.card.trial import Failure, Findings, Trial
from patchmill.tools.bench.step.breakdown import matrix_rate
from patchmill.tools.bench.workbench import synthetic_patches
from patchmill.tools.doctor import versions
from patchmill.train.clock import Clock
from patchmill.train.engine import choose_precision, obstacle_to_fast_path, start_device
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.settings import Placement, layered

SLOWEST_RATE = 10**12
"""Float32 operations a second. A device below it could not finish at full size, whatever it calls itself."""
SHARD_BYTES = 2**24
"""Small enough for the streamed store to have several."""


def set_up(trial: Trial) -> Findings:
    device = start_device(Placement(device=trial.device))
    if device.type == "cpu" and trial.device == "auto" and (trouble := unusable_gpu()):
        yield Failure(f"{trouble}. --device cpu tries the CPU instead")
        return
    small = trial.small or device.type == "cpu" or matrix_rate(Clock(device, 3), torch.float32, 1024) < SLOWEST_RATE
    obstacle = obstacle_to_fast_path(DescriptorNet(), device, choose_precision(device, "auto"), "auto")
    yield {"device": str(device), "name": device_name(device), "small": small, "versions": versions()}
    if obstacle:
        yield {"no_fast_path": obstacle}
    settings, _ = layered(replace(trial, small=small).flags())
    corpus = build([synthetic_patches(settings, device)], trial.corpus, Request(shard_size=SHARD_BYTES))
    yield {"corpus_patches": int(corpus.views.sum())}
