"""The parts of `bench card`. Each has a process to itself, so it may change torch's switches as it likes."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from patchmill.features import open_model
from patchmill.features.model import Model
from patchmill.ingest import Corpus
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.model_names import PRETRAINED
from patchmill.pipeline import Batches
from patchmill.pipeline.batches import stream_batches
from patchmill.pipeline.devices import device_name, free_memory
from patchmill.pipeline.drivers import unusable_gpu
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.choice import Storage, has_dali
from patchmill.pipeline.stores.resident import ResidentStore
from patchmill.tools.bench import verdicts
from patchmill.tools.bench.breakdown import synchronizer
from patchmill.tools.bench.harness import cost_of, machine, median_ms, seconds_of
from patchmill.tools.bench.step import GIB, compare_steps
from patchmill.tools.bench.trainer import FEW_PATCHES, Flags, batch_of, device_of, synthetic_corpus
from patchmill.tools.bench.trial import Failure, Findings, Skip, Trial
from patchmill.tools.doctor import versions
from patchmill.tools.synth.blobs import RADII
from patchmill.train import train
from patchmill.train.export.embedding import embed_corpus
from patchmill.train.job.isolation import isolated
from patchmill.train.run.checkpoint import LAST, PREVIOUS, Checkpoint

NO_FAST_PATH = Skip("the fast path needs a GPU with bf16")
SMALL_NETWORKS = "tiny", "compact"
DESIGNS: dict[str, dict[str, Any]] = {
    "recipe": {"channels": 1},
    "wrapped": {"channels": 1, "wrap": True},
    "cartesian": {"channels": 1, "head": "grid"},
    "harmonic": {"channels": 1, "wrap": True, "head": "harmonic"},
    "wrapped_with_masks": {"channels": 2, "wrap": True},
}
DEMANDING = {"wrap": True, "augment": "log-polar", "optimizer": "muon"}
"""With these, the default network draws the most random numbers, and needs the most memory."""
ROUTES = ("resident", "torch"), ("mapped", "torch"), ("streamed", "torch"), ("mapped", "dali"), ("streamed", "dali")
CORPUS_BATCHES = 8
SETTLING_STEPS = 30
"""Until BatchNorm's statistics have settled, all descriptors are alike."""
CAP = 7 * GIB
"""What an 8 GB GPU has left, beside CUDA's own needs."""


def set_up(trial: Trial) -> Findings:
    """Find the device and the size of work that suits it, and render a corpus for the other parts."""
    device = device_of({"device": trial.device})
    if device.type == "cpu" and trial.device == "auto" and (trouble := unusable_gpu()):
        yield Failure(f"{trouble}. --device cpu tries the CPU instead")
        return
    small = trial.small or device.type == "cpu"
    fast_path = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    size: dict[str, int] = {}
    if small:
        size = FEW_PATCHES if fast_path else FEW_PATCHES | {"width": 4}
    elif free_memory(device) < (20 if fast_path else 40) * GIB:  # eager PyTorch would not fit
        size = {"identities": 96, "confusers": 512}
    yield {"name": device_name(device), "versions": versions()} | machine()
    yield {"device": str(device), "small": small, "fast_path": fast_path, "size": size}
    synthetic_corpus(trial.corpus, size if small else {}, CORPUS_BATCHES, device)


def self_check(trial: Trial) -> Findings:
    """The fast path's own check, for each kind of network that it serves."""
    if not trial.fast_path:
        yield NO_FAST_PATH
        return
    from patchmill.train.kernels.self_check import SelfCheck  # imports Triton

    device, began = torch.device(trial.device), time.perf_counter()
    failure = SelfCheck(device, torch.bfloat16, **DESIGNS["recipe"]).run()  # as a run does it, with cold caches
    yield {"first_check_s": time.perf_counter() - began}
    if failure:
        yield Failure(failure)
    torch.cuda.set_device(device)
    for name, design in DESIGNS.items():
        check = SelfCheck(device, torch.bfloat16, **design)
        comparisons = list(check.compare())
        closest = max(comparisons, key=lambda found: found.error / found.allowed)
        yield {name: {"comparisons": len(comparisons), "closest": closest._asdict()}}
        if failure := check.judge(comparisons):
            yield Failure(f"{name}: {failure}")


def training(trial: Trial) -> Findings:
    """The same run on the fast path and in eager PyTorch. Without dropout, they differ by rounding alone."""
    if not trial.fast_path:
        yield NO_FAST_PATH
        return
    runs = {}
    for kernels in "fast", "reference":
        runs[kernels] = _learn(trial, f"training-{kernels}", trial.flags("recipe", kernels=kernels, dropout=0.0))
        yield dict(runs)
    if not trial.small:
        yield from verdicts.same_first_step("the fast path", runs["fast"], runs["reference"])
        yield from verdicts.same_ending(runs["fast"], runs["reference"])


def learning(trial: Trial) -> Findings:
    """The networks that most people train must learn the synthetic blobs."""
    for preset in SMALL_NETWORKS:
        run = _learn(trial, f"learning-{preset}", trial.flags(preset))
        yield {preset: run}
        if not trial.small:
            yield from verdicts.has_learnt(preset, run)


def resuming(trial: Trial) -> Findings:
    """Deterministic runs, and then their second halves again, in another process and from another store."""
    half = 2 if trial.small else 20
    common = {"steps": 2 * half, "checkpoint_every": half, "validate_every": 0, "deterministic": True}
    runs = {preset: trial.flags(preset, **common) for preset in SMALL_NETWORKS}
    runs["recipe"] = trial.flags("recipe", **common, **DEMANDING)
    whole, resumed = trial.scratch / "whole", trial.scratch / "resumed"
    logs = list(isolated(_train_each, trial, whole, runs, "auto"))
    shutil.copytree(whole, resumed, ignore=shutil.ignore_patterns(LAST))  # which leaves the checkpoint before it
    starts = [Checkpoint.load(resumed / preset / PREVIOUS).step for preset in runs]
    other_logs = isolated(_train_each, trial, resumed, runs, "streamed")

    for preset, start, lines, other_lines in zip(runs, starts, logs, other_logs, strict=True):
        pairs = list(zip(_tensors(whole / preset / LAST), _tensors(resumed / preset / LAST), strict=True))
        differing = {
            "tensors_differing": sum(not torch.equal(ours, theirs) for ours, theirs in pairs),
            "losses_differing": sum(ours != theirs for ours, theirs in zip(lines, other_lines, strict=True)),
        }
        yield {preset: {"steps": 2 * half, "resumed_from": start, "tensors": len(pairs)} | differing}
        if any(differing.values()):
            yield Failure(f"{preset}: the resumed run is not bit-identical to the unbroken one")


def batches(trial: Trial) -> Findings:
    """Every store and decoder must give the very batches that the CPU gets."""
    device = device_of({"device": trial.device})
    lz4 = synthetic_corpus(trial.scratch / "lz4", trial.size, CORPUS_BATCHES, device, "lz4")
    corpora = {"plain": Corpus(trial.corpus), "lz4": lz4}
    routes = list(ROUTES)
    if not has_dali():
        routes = [route for route in ROUTES if "dali" not in route]
        yield Skip("DALI is not installed, so only the torch decoder was tried")
    for codec, (store, decoder) in product(corpora, routes):
        name = f"{codec}_{store}_{decoder}"
        try:
            figures = _try_route(trial, corpora[codec], store, decoder)
        except PatchmillError as error:  # the next route may yet work
            yield Failure(f"{name}: {error}")
            continue
        yield {name: figures}
        if figures["equal_batches"] < CORPUS_BATCHES:
            yield Failure(f"{name} gives other batches than the CPU gets")


def memory(trial: Trial) -> Findings:
    """The default batch must train and validate within the memory of an 8 GB GPU."""
    if not trial.fast_path:
        yield NO_FAST_PATH
        return
    device = device_of({"device": trial.device})
    torch.cuda.set_per_process_memory_fraction(min(1.0, CAP / torch.cuda.mem_get_info(device)[1]), device)
    flags = {"preset": ["recipe"], "device": trial.device, "kernels": "fast", "steps": 20, "validate_every": 10}
    if trial.small:  # so few patches would fit without recomputing
        flags |= trial.size | {"recompute": True, "steps": 2, "validate_every": 1}
    lines = _train(trial, trial.scratch / "capped", flags | DEMANDING)
    steps = sum("loss" in line for line in lines)
    yield {"steps": steps, "cap_gib": CAP / GIB, "peak_gib": torch.cuda.max_memory_allocated() / GIB}


def first_step(trial: Trial) -> Findings:
    """A whole `patchmill train` of one step. It finds the kernels built, as a job does after the first."""
    flags = {"device": trial.device, "kernels": "fast" if trial.fast_path else "reference"} | trial.size
    words = [f"--{name}={value}" for name, value in flags.items()]
    words += ["--preset=recipe", "--steps=1", "--validate-every=0", f"--out={trial.scratch / 'first-step'}"]
    yield {"whole_process_s": cost_of("patchmill.train", trial.corpus, *words).seconds}


def inference(trial: Trial) -> Findings:
    """`embed` with the default network, which takes the fast path where it can, against the CPU."""
    corpus, out = Corpus(trial.corpus), trial.scratch / "embedded.npy"
    rows = np.linspace(0, corpus.views.sum() - 1, 40 if trial.small else 512, dtype=int)
    descriptors = []
    for model in _here_and_on_the_cpu(trial, "recipe"):
        embed_corpus(model, corpus, rows, out)
        descriptors.append(np.load(out))
    yield from verdicts.same_descriptors("recipe", *descriptors)


def describing(trial: Trial) -> Findings:
    """`describe` of a made-up photo, against the CPU."""
    if not (find_spec("cv2") and find_spec("onnxruntime")):
        yield Skip("this needs OpenCV and ONNX Runtime; `pip install 'patchmill[photos]'` brings them")
        return
    from patchmill.features import describe

    texture = torch.rand(1, 1, 96, 128, generator=torch.Generator().manual_seed(0))
    photo = F.interpolate(255 * texture, (768, 1024), mode="bicubic").clamp(0, 255).byte()[0, 0].numpy()
    most = 50 if trial.small else 2048
    for preset in SMALL_NETWORKS:
        model, on_cpu = _here_and_on_the_cpu(trial, preset)
        keypoints, ours = describe(model, photo, max_keypoints=most, radii=RADII)
        _, theirs = describe(on_cpu, photo, keypoints, radii=RADII)
        yield from verdicts.same_descriptors(preset, ours, theirs)
    ways = {"": open_model(PRETRAINED, device=trial.device), "_on_cpu": open_model(PRETRAINED, device="cpu")}
    calls = {name: partial(describe, model, photo, max_keypoints=most) for name, model in ways.items()}
    yield from verdicts.same_descriptors(PRETRAINED, *(call()[1] for call in calls.values()))
    yield {f"{PRETRAINED}{name}_ms": ms for name, ms in median_ms(calls, 1 if trial.small else 5).items()}


def _step(preset: str, trial: Trial) -> Findings:
    """`bench step`. On a GPU it is first timed without the compiler, in case that takes all of the time."""
    corpus, rounds, baselines = Corpus(trial.corpus), 1 if trial.small else 3, []
    if trial.device != "cpu":
        kernels = "fast" if trial.fast_path and preset == "recipe" else "reference"
        uncompiled = next(compare_steps(corpus, trial.flags(preset, kernels=kernels), ["reference"], rounds))
        yield {"uncompiled": uncompiled}
        yield from verdicts.within_the_estimate(uncompiled)
        baselines = ["reference", "compiled"]
    step: dict[str, Any] = {}
    for figures in compare_steps(corpus, trial.flags(preset), baselines, rounds):
        step |= figures
        yield {"auto": step}
    if not trial.small:
        yield from verdicts.compiles_correctly(step)
        yield from verdicts.chose_the_quickest(step)


recipe_step = partial(_step, "recipe")
tiny_step = partial(_step, "tiny")
compact_step = partial(_step, "compact")


def _train(trial: Trial, run: Path, flags: Flags) -> list[dict[str, Any]]:
    """Returns the lines of the run's log."""
    train(trial.corpus, run, **flags)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    if any(line.get("skipped") for line in lines):
        raise PatchmillError(f"some steps of the run {run.name} were not finite")
    return lines


def _train_each(trial: Trial, folder: Path, runs: dict[str, Flags], store: str) -> Iterator[object]:
    for preset, flags in runs.items():
        yield _train(trial, folder / preset, {**flags, "store": store})


def _learn(trial: Trial, name: str, flags: Flags) -> dict[str, float]:
    steps = 4 if trial.small else 200
    *lines, validation = _train(trial, trial.scratch / name, {**flags, "steps": steps, "validate_every": steps})
    return {
        "steps": steps,
        "first_loss": lines[0]["loss"],
        "first_gradient_norm": lines[0]["gradient_norm"],
        "last_loss": float(np.mean([line["loss"] for line in lines[-20:]])),
        "top1": validation["top1"],
    }


def _here_and_on_the_cpu(trial: Trial, preset: str) -> tuple[Model, Model]:
    run = trial.scratch / f"settled-{preset}"
    _train(trial, run, trial.flags(preset, steps=SETTLING_STEPS, validate_every=0))
    return open_model(run, checkpoint="last", device=trial.device), open_model(run, checkpoint="last")


def _tensors(file: Path) -> list[torch.Tensor]:
    """A checkpoint's weights and its optimiser's state."""
    checkpoint = Checkpoint.load(file)
    tensors = list(checkpoint.model.values())
    for _, state in sorted(checkpoint.optimizer.items()):
        tensors += [state[name] for name in sorted(state)]
    return tensors


def _try_route(trial: Trial, corpus: Corpus, store_name: str, decoder: str) -> dict[str, float]:
    device, sampler = torch.device(trial.device), Sampler(corpus, seed=0, **batch_of(trial.size))
    store = Storage(device, store_name, decoder).open(sampler)
    stream = partial(stream_batches, sampler, store, 0, CORPUS_BATCHES)
    on_cpu = Batches(corpus, steps=CORPUS_BATCHES, device="cpu", store="mapped", **batch_of(trial.size))
    matrix = torch.rand((64, 64) if trial.small else (8192, 8192), device=device)
    with closing(store), on_cpu:
        if isinstance(store, ResidentStore):
            store.wait()  # until it is loaded, its batches come from the shards
        equal = 0
        for ours, theirs in zip(stream(), on_cpu, strict=True):
            torch.mm(matrix, matrix)  # the next batch arrives while the GPU is busy, as in training
            equal += torch.equal(ours.patches.cpu(), theirs.patches) and torch.equal(ours.labels.cpu(), theirs.labels)
        seconds = seconds_of(lambda: list(stream()), 1, synchronizer(device))
    return {"equal_batches": equal, "batch_ms": 1e3 * seconds / CORPUS_BATCHES}
