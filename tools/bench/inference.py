"""`bench inference`: each preset's exported file in ONNX Runtime, beside the first one's."""

import argparse
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from patchmill.ingest.base.errors import needing_the_extra
from patchmill.pipeline.devices import HOST, device_name
from patchmill.tools.bench.harness import median_ms, scratch_folder
from patchmill.tools.bench.trainer import barely_trained, device_of
from patchmill.train import export_onnx


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    with needing_the_extra("export"):
        from patchmill.features.onnx_model import open_session
    flags = {name: value for name, value in vars(arguments).items() if name in ("device", "threads")}
    device, asked = device_of(flags), flags.get("device", "auto")
    patches = torch.rand(arguments.batch, 1, 64, 64)
    models, runs = {}, {}
    for preset in arguments.presets:
        with scratch_folder() as scratch:
            net, file = barely_trained(preset, scratch), scratch / "model.onnx"
            with FlopCounterMode(display=False) as counter:
                net(patches[:1])
            export_onnx(net, file, threshold=0.5, precision=arguments.precision)
            session = open_session(file, asked, torch.get_num_threads())
            models[preset] = {"mflop": counter.get_total_flops() / 1e6, "file_mb": file.stat().st_size / 1e6}
            runs[preset] = partial(session.run, None, {"patches": patches.numpy()})

    batch_ms, first = median_ms(runs, arguments.rounds), arguments.presets[0]
    for preset, ms in batch_ms.items():
        models[preset] |= {
            "batch_ms": ms,
            "patches_per_second": 1e3 * arguments.batch / ms,
            f"times_as_fast_as_{first}": batch_ms[first] / ms,
        }
    provider = session.get_providers()[0]
    return {
        "device": device_name(device if provider.startswith("CUDA") else HOST),
        "provider": provider,
        "precision": arguments.precision,
        "batch": arguments.batch,
        "models": models,
    }
