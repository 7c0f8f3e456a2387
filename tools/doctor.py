"""What a run would find here. It prints the trainer's own plan, short of timing the kernels."""

import os
import platform
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import psutil
import torch

from patchmill.ingest.base.allocation import cgroup_headroom, core_limits
from patchmill.ingest.base.environment import cache_folder, cache_size, compiler_cache, kernel_cache
from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.base.threads import default_workers
from patchmill.ingest.base.url import Place
from patchmill.ingest.corpus.manifest import Encoding
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.decoders.choice import choose_decoder, open_decoder
from patchmill.pipeline.devices import HOST, device_name, free_memory
from patchmill.pipeline.drivers import has_kernels_for, unusable_gpu
from patchmill.tools.bench.storage import corpus_speed, folder_speed
from patchmill.train.engine import start_device
from patchmill.train.job.watchdog import Watchdog
from patchmill.train.network.making import check_size, new_network
from patchmill.train.plan import make_plan
from patchmill.train.settings import Placement, Settings, from_values
from patchmill.train.settling import settle

LIBRARIES = "patchmill", "torch", "triton", "numpy", "pyarrow", "h5py", "nvidia-dali", "fsspec", "onnxruntime"
USUAL_ENCODING = Encoding(shape=(64, 64), channels=1, log_polar=True, pixels="uint8", codec=None)


def examine(location: Place | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    settings, placement = from_values(flags)
    corpus, device = None if location is None else Corpus(location), start_device(placement)
    return {
        "cards": _gpus(),
        "versions": versions(),
        "threads": core_limits() | {"torch": torch.get_num_threads(), "loading": default_workers()},
        "memory": {
            "installed": format_bytes(psutil.virtual_memory().total),
            "left_by_the_cgroup": format_bytes(min(room)) if (room := cgroup_headroom()) else "no limit",
            "free_for_this_job": format_bytes(free_memory(HOST)),
        },
        "caches": {
            "folder": _cache(cache_folder()),
            "kernels": _cache(kernel_cache()),
            "compiled": _cache(compiler_cache()),
            "cap_on_remote_shards": format_bytes(cache_size()),
        },
        "storage": folder_speed(Path.cwd()) if corpus is None else corpus_speed(corpus),
        "run": _plan(corpus, device, settings, placement),
    }


def _gpus() -> dict[str, str] | str:
    gpus = {}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        gpus[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {format_bytes(gpu.total_memory)}"
    if not any(map(has_kernels_for, range(len(gpus)))) and (trouble := unusable_gpu()):
        return f"CANNOT BE USED: {trouble}"
    return gpus or "none"


def versions() -> dict[str, object]:
    installed = {
        (found.metadata["Name"] or "").lower().partition("-cuda")[0]: found.version for found in distributions()
    }
    cuda = {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}  # type: ignore[no-untyped-call]
    found = {"python": platform.python_version()} | {name: installed.get(name) for name in LIBRARIES} | cuda
    return {name: version or "not installed" for name, version in found.items()}


def _cache(folder: Path) -> str:
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.exists(place))  # noqa: PTH110
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) if nearest == folder else 0
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return f"{folder}, {format_bytes(size)}" + ", which CANNOT BE WRITTEN; set PATCHMILL_CACHE" * (not writable)


def _plan(corpus: Corpus | None, device: torch.device, settings: Settings, placement: Placement) -> dict[str, str]:
    """As far as a run would get. Without a corpus, patches are taken to be 64×64, and not compressed."""
    shape = (1, (64, 64)) if corpus is None else (corpus.channels, corpus.shape)
    if corpus is not None:
        settings, sampler = settle([], asdict(settings), corpus)
    if settings.network is None:
        check_size(settings, *shape)
    with Watchdog(placement.stall_seconds):
        net = new_network(settings, *shape, settings.network)
        made = make_plan(net, settings, placement, device)
    fits, reserve = (
        f"{settings.batch_size:,} patches fit" + ", by recomputing activations" * made.engine.recompute,
        made.storage.reserve or 0,
    )
    plan = {"device": f"{device} ({device_name(device)})", "kernels": made.engine.description}
    if device.type == "cuda" and placement.kernels == "auto":
        plan["kernels"] += " works here; a run takes whichever way is quickest for its length"
    plan["batch"] = f"REFUSED: {made.refusal}" if made.refusal else fits

    if corpus is None:
        room, host = max(0, free_memory(device) - reserve), free_memory(HOST) - reserve * (device == HOST)
        resident = f"resident for a corpus of up to {format_bytes(room)}, " * (device != HOST)
        plan["store"] = f"{resident}mapped up to {format_bytes(max(0, host))}, streamed beyond"
        decoder, reason = choose_decoder(placement.decoder, device, USUAL_ENCODING, settings.batch_size, room)
        return plan | {"decoder": f"{decoder}: {reason}"}
    chosen = made.storage.choose(sampler.with_window(settings.window), window_is_open=settings.window is None)
    decoder, reason = made.storage.decoder_for(chosen.store, sampler)
    with closing(open_decoder(decoder, corpus.manifest.encoding, device, placement.decoder == "auto")) as opened:
        if opened.name != decoder:
            decoder, reason = "torch", "DALI failed its trial"
    return plan | {"store": f"{chosen.store}: {chosen.reason}", "decoder": f"{decoder}: {reason}"}
