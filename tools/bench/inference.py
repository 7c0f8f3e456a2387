"""Exported models in ONNX Runtime, each beside the first."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from patchmill.ingest.base.errors import needing_the_extra
from patchmill.pipeline.devices import HOST, device_name
from patchmill.train.api import export_onnx
from patchmill.train.clock import Clock
from patchmill.train.engine import start_device
from patchmill.train.network.making import new_network
from patchmill.train.settings import PRESETS, from_values, layered

ROUND_SECONDS = 0.3


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    """The weights are untrained, which changes no time. The models take turns, so that a drift hits all alike."""
    with needing_the_extra("export"):
        from patchmill.features.onnx_model import open_session
    device = start_device(
        from_values({name: value for name, value in vars(arguments).items() if name != "precision"})[1]
    )
    patches = {"patches": np.random.default_rng(0).random((arguments.batch, 1, 64, 64), np.float32)}
    clock, models, runs = Clock(HOST, 1), {}, {}
    with tempfile.TemporaryDirectory(prefix="patchmill-bench-") as scratch:
        for preset in dict.fromkeys(arguments.presets):
            net, file = new_network(layered(PRESETS[preset])[0], 1, (64, 64)).eval(), Path(scratch, "model.onnx")
            with FlopCounterMode(display=False) as counter:
                net(torch.zeros(1, 1, 64, 64))
            export_onnx(net, file, threshold=0.5, precision=arguments.precision)
            session = open_session(file, str(device), torch.get_num_threads())
            models[preset] = {"mflop": counter.get_total_flops() / 1e6, "file_mb": file.stat().st_size / 1e6}
            runs[preset] = partial(session.run, None, patches)

    repeats = {name: max(1, round(ROUND_SECONDS * 1e3 / clock.median_ms(run, 1))) for name, run in runs.items()}
    # Each turn begins with a round that is not timed, in which the threads of the model before it stop spinning.
    rounds = [
        {name: clock.median_ms(run, repeats[name]) for name, run in runs.items()} for _ in range(arguments.rounds)
    ]
    times, first = {name: statistics.median(each[name] for each in rounds) for name in runs}, next(iter(runs))
    for name, ms in times.items():
        models[name] |= {"batch_ms": ms, "patches_per_second": arguments.batch / ms * 1e3}
        models[name][f"times_as_fast_as_{first}"] = times[first] / ms
    provider = session.get_providers()[0]
    return {
        "device": device_name(device if provider.startswith("CUDA") else HOST),
        "provider": provider,
        "threads": torch.get_num_threads(),
        "precision": arguments.precision,
        "batch": arguments.batch,
        "models": models,
    }
