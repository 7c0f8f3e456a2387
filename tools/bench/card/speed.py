"""A step of each preset, PyTorch's own beside it, and inference."""

import gc
import time

import numpy as np
import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.tools.bench.card.runs import ROUNDS, workbench_for
from patchmill.tools.bench.card.trial import SMALL_NETWORKS, Failure, Findings, Skip, Trial, unless
from patchmill.tools.bench.step.baselines import time_baseline
from patchmill.tools.bench.step.breakdown import by_kernel, floor
from patchmill.tools.bench.step.speed import time_inference, time_step
from patchmill.train.clock import Clock
from patchmill.train.engine import obstacle_to_fast_path, start_device
from patchmill.train.export.embedding import embed_corpus
from patchmill.train.inference import engine_model
from patchmill.train.plan import first_network
from patchmill.train.race import Race
from patchmill.train.settings import PRESETS, layered

LEAST_SIMILARITY = 0.98
"""Between a descriptor from `embed` and the float32 network's. bf16 costs about 0.001."""
COMPARED = 512
TIMED = [name for name in PRESETS if name != "small"]
"""The presets that have a network."""
COMPILED = "recipe", *SMALL_NETWORKS
"""Those that there is time to compile."""


def steps(trial: Trial) -> Findings:
    for preset in TIMED:
        try:
            yield from _step(trial, preset)
        except (PatchmillError, RuntimeError) as error:  # the next preset may yet run
            yield Failure(f"{preset}: {error}")
        gc.collect()


def _step(trial: Trial, preset: str) -> Findings:
    began, bench = time.perf_counter(), workbench_for(trial, preset)
    bench.step(batch := bench.first_batch())
    bench.finish()
    figures = {name: bench.describe()[name] for name in ("path", "batch", "width")}
    figures |= {"first_step_s": time.perf_counter() - began} | time_step(bench)
    yield {preset: figures}
    wanted_fast = not trial.no_fast_path and not obstacle_to_fast_path(bench.engine.net, bench.device, "bf16", "auto")
    yield from unless(bench.engine.fast or not wanted_fast, f"{preset}: it fell back to {bench.engine.description}")
    figures["floor"] = floor(bench.settings, tuple(batch.patches.shape), bench.engine.dtype, bench.clock)
    yield {preset: figures | {"ms_by_kernel": by_kernel(lambda: bench.step(batch), bench.clock)}}


def kernels(trial: Trial) -> Findings:
    """What `--kernels auto` does for a long run: it checks the compiled step, and times it beside the reference."""
    if not trial.on_gpu:
        yield Skip("--kernels auto compiles only on a GPU")
        return
    for preset in SMALL_NETWORKS:
        settings, placement = layered(trial.flags(preset))
        race = Race(first_network(settings, Corpus(trial.corpus)), settings, placement, start_device(placement))
        figures = {}
        for way in "reference", "compiled":
            began = time.perf_counter()
            if race.time(way):
                figures[way] = {"step_ms": 1e3 * race.seconds[way], "trial_s": time.perf_counter() - began}
            else:
                yield Failure(f"{preset}: the {way} step failed, and the log says how")
            yield {preset: dict(figures)}


def baseline(trial: Trial, name: str) -> Findings:
    clock = Clock(torch.device(trial.device), 1 if trial.small else ROUNDS, brief=trial.small)
    for number, preset in enumerate(COMPILED if name == "compiled" else TIMED):
        if name == "compiled" and number and not trial.on_gpu:
            yield Skip("a CPU compiles only the first preset, since each takes it half a minute")
            return
        settings, _ = layered(trial.flags(preset))
        figures = time_baseline(name, settings, (settings.batch_size, 1, 64, 64), clock)
        own = trial.earlier.get("steps", {}).get(preset, {})
        if "step_ms" in own and "step_ms" in figures:
            ways = own, *trial.earlier.get("kernels", {}).get(preset, {}).values()
            figures["patchmill_is_faster_by"] = figures["step_ms"] / min(way["step_ms"] for way in ways)
        yield {preset: figures}
        if own.get("path") == "fast" and not trial.small:
            yield from unless(figures.get("patchmill_is_faster_by", 1) >= 1, f"it beats the fast path on {preset}")


def inference(trial: Trial) -> Findings:
    """`embed`, from the shards to a file, against the float32 network; and its rate on the device alone."""
    bench = workbench_for(trial)
    net, corpus, out = bench.engine.net, bench.corpus, trial.scratch / "descriptors.npy"
    for norm in (module for module in net.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum = 1  # one batch then settles the statistics, without which all descriptors would be alike
    with torch.no_grad():
        bench.engine((batch := bench.first_batch()).patches)
    yield time_inference(bench, batch)

    patches, began = np.arange(4 * len(batch.labels) if trial.small else corpus.views.sum()), time.perf_counter()
    embed_corpus(engine_model(bench.engine.for_inference()), corpus, patches, out)
    yield {"embed_patches_per_second": len(patches) / (time.perf_counter() - began)}
    some = patches[:: -(-len(patches) // COMPARED)]
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wanted = net.eval()(MappedStore(corpus, bench.device).fetch(*corpus.locate(some)).decode())
    similarity = float((np.load(out)[some] * wanted.cpu().numpy()).sum(1).min())
    yield {"least_similarity_to_float32": similarity}
    yield from unless(similarity >= LEAST_SIMILARITY, "its descriptors are not the network's")
