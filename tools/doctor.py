"""What a run would find on this machine. It gives the trainer's own plan, short of timing the kernels."""

import os
import platform
import time
from collections.abc import Mapping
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
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.devices import HOST, device_name, free_memory
from patchmill.pipeline.drivers import has_kernels_for, unusable_gpu
from patchmill.pipeline.stores.shard_reading import ShardReader, new_buffer
from patchmill.train.engine import start_device
from patchmill.train.network.making import check_size, new_network
from patchmill.train.plan import make_plan
from patchmill.train.settings import Placement, Settings
from patchmill.train.settling import default_preset, settle

LIBRARIES = "patchmill", "torch", "triton", "numpy", "pyarrow", "h5py", "nvidia-dali", "fsspec", "onnxruntime"


def examine(location: Place | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    corpus = None if location is None else Corpus(location)
    run = _plan(corpus, flags)  # first, since it sets torch's threads
    headroom = cgroup_headroom()
    findings = {
        "cards": _gpus(),
        "versions": versions(),
        "threads": core_limits() | {"torch": torch.get_num_threads(), "loading": default_workers()},
        "memory": {
            "installed": format_bytes(psutil.virtual_memory().total),
            "left_by_the_cgroup": format_bytes(min(headroom)) if headroom else "no limit",
            "free_for_this_job": format_bytes(free_memory(HOST)),
        },
        "caches": {
            "folder": _cache(cache_folder()),
            "kernels": _cache(kernel_cache()),
            "compiled": _cache(compiler_cache()),
            "cap_on_remote_shards": format_bytes(cache_size()),
        },
    }
    if corpus is not None:
        findings["storage"] = _storage(corpus)
    return findings | {"run": run}


def versions() -> dict[str, object]:
    # DALI's name ends in the CUDA that it was built for.
    installed = {(each.metadata["Name"] or "").lower().partition("-cuda")[0]: each.version for each in distributions()}
    cuda = {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}  # type: ignore[no-untyped-call]
    found = {"python": platform.python_version()} | {name: installed.get(name) for name in LIBRARIES} | cuda
    return {name: version or "not installed" for name, version in found.items()}


def _gpus() -> dict[str, str] | str:
    gpus = {}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        gpus[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {format_bytes(gpu.total_memory)}"
    if not any(map(has_kernels_for, range(len(gpus)))) and (trouble := unusable_gpu()):
        return f"CANNOT BE USED: {trouble}"
    return gpus or "none"


def _cache(folder: Path) -> str:
    # Path.exists raises where a parent may not be entered.
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.exists(place))  # noqa: PTH110
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return str(folder)
    return f"{folder}, which CANNOT BE WRITTEN; set PATCHMILL_CACHE"


def _storage(corpus: Corpus) -> dict[str, str]:
    """Its largest shard, read as the streamed store reads it. A remote one may come from the local cache."""
    shard = max(range(len(corpus.manifest.shards)), key=corpus.shard_size)
    size = corpus.shard_size(shard)
    buffer = new_buffer(size)
    buffer.fill(0)  # so that its pages are not mapped on the clock
    began = time.perf_counter()
    ShardReader(corpus).read(shard, buffer)
    rate = size / (time.perf_counter() - began)
    return {"place": corpus.location, "reading": f"{format_bytes(rate)} a second, over {format_bytes(size)}"}


def _plan(corpus: Corpus | None, flags: Mapping[str, Any]) -> dict[str, str]:
    """Without a corpus, patches are taken to be 64×64, and there is no store to choose."""
    settings, placement = Settings.among(flags), Placement.among(flags)
    device = start_device(placement)
    channels, shape = 1, (64, 64)
    if corpus is not None:
        channels, shape = corpus.channels, corpus.shape
        settings, sampler = settle([], flags, corpus)
    if settings.network is None:
        check_size(settings, channels, shape)
    net = new_network(settings, channels, shape, settings.network)
    plan = make_plan(net, settings, placement, device)

    run = {"device": f"{device} ({device_name(device)})", "kernels": plan.engine.description}
    if device.type == "cuda" and placement.kernels == "auto":
        run["kernels"] += " works here; a run takes whichever way is quickest for its length"
    if plan.refusal:
        run["batch"] = f"REFUSED: {plan.refusal}"
    elif plan.engine.recompute:
        run["batch"] = f"{settings.batch_size:,} patches fit, by recomputing activations"
    else:
        run["batch"] = f"{settings.batch_size:,} patches fit"
    if corpus is not None:
        run["preset"] = f"{default_preset(corpus)}: {settings.last_step:,} steps of {sampler}"
        chosen = plan.storage.choose(sampler.with_window(settings.window), window_is_open=settings.window is None)
        decoder, reason = plan.storage.decoder_for(chosen.store, sampler)
        run |= {"store": f"{chosen.store}: {chosen.reason}", "decoder": f"{decoder}: {reason}"}
    return run
