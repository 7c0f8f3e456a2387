"""From a corpus and settings to the parts of a run."""

from dataclasses import replace
from pathlib import Path

import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.batches import Feed
from patchmill.pipeline.devices import device_name, free_memory
from patchmill.pipeline.sampling import chance
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.choice import open_store, resolve_window
from patchmill.pipeline.stores.resident import ResidentStore
from patchmill.pipeline.stores.store import Store
from patchmill.train.engine import DTYPES, Engine, choose_precision, obstacle_to_fast_path
from patchmill.train.evaluate.holdout import leak, training_sampler, validation_judges
from patchmill.train.evaluate.validation import Examination, chunk_size
from patchmill.train.job.ranks import ALONE, Ranks
from patchmill.train.memory import Demand
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.run.checkpoint import new_network
from patchmill.train.run.fine_tuning import start_from
from patchmill.train.settings import Placement, Settings


def resolve(settings: Settings, corpus: Corpus) -> tuple[Settings, Sampler]:
    """The settings with the batch that this corpus can fill, and the run's length in steps."""
    if (settings.wrap or settings.augment == "log-polar") and not corpus.log_polar:
        log.warning("these settings are for log-polar patches, but the corpus's are Cartesian; see --preset cartesian")
    if (settings.head == "grid" or settings.augment == "cartesian") and corpus.log_polar:
        log.warning("these settings are for Cartesian patches, but the corpus is marked log-polar (ingest --geometry)")
    sampler = training_sampler(corpus, settings)
    steps = settings.steps or settings.epochs * sampler.steps_per_epoch
    return replace(settings, identities=sampler.identities, confusers=sampler.confusers, steps=steps), sampler


def first_network(settings: Settings, corpus: Corpus) -> DescriptorNet:
    torch.manual_seed(chance.key(settings.seed, "weights"))
    net = new_network(settings, corpus.channels, corpus.shape)
    if settings.init is not None:
        start_from(Path(settings.init), net)
    return net


def demand_of(engine: Engine, placement: Placement, ranks: Ranks = ALONE) -> Demand:
    """DALI counts only where it is asked for. `auto` takes it if there is room left over."""
    net, dali = engine.net, placement.decoder == "dali" and engine.device.type == "cuda"
    return Demand(net.size, engine.dtype.itemsize, engine.fast, engine.recompute, ranks.size, net.channels, dali)


def fit(engine: Engine, settings: Settings, placement: Placement, ranks: Ranks = ALONE) -> tuple[Engine, int]:
    """The engine, recomputing if it must, and the memory to keep free for it; or a refusal."""
    if settings.batch_size < ranks.size:
        raise PatchmillError(f"a batch of {settings.batch_size} patches cannot be split over {ranks.size} ranks")
    on_gpu = engine.device.type == "cuda"
    free = free_memory(engine.device) // (1 if on_gpu else ranks.on_this_node)
    demand = demand_of(engine, placement, ranks)
    if engine.fast and (placement.recompute or demand.of(settings) > 0.9 * free):
        why = f"a step would take {format_bytes(demand.of(settings))} of the {format_bytes(free)} that are free"
        log.info(f"recomputing activations in the backward pass, which gives the same gradients: {why}")
        engine, demand = replace(engine, recompute=True), replace(demand, recompute=True)
    return engine, demand.check(settings, free, device_name(engine.device) if on_gpu else "this machine") * 5 // 4


def ways_to_need_less(engine: Engine, placement: Placement, store: Store | None) -> list[str]:
    """Flags that a run which is out of memory could resume with, and that are not in force already."""
    precision = choose_precision(engine.device, "auto")
    fast_path_is_spurned = placement.kernels in ("reference", "compiled") and not obstacle_to_fast_path(
        engine.net, engine.device, precision, "auto"
    )
    ways = {
        "--recompute": engine.fast and not engine.recompute,
        "--kernels auto": fast_path_is_spurned,
        f"--precision {precision}": DTYPES[precision].itemsize < engine.dtype.itemsize,
        "--store mapped": isinstance(store, ResidentStore)
        or (store is None and placement.store in ("auto", "resident")),
        "--decoder torch": store is not None and store.decoder.name == "dali",
    }
    return [flag for flag, would_help in ways.items() if would_help]


def settle_window(
    sampler: Sampler, device: torch.device, settings: Settings, placement: Placement, reserve: int, ranks: Ranks
) -> Settings:
    """A new run's window: the one asked for, or the largest that every rank can hold."""
    if settings.window is not None:
        return settings
    own = resolve_window(
        sampler,
        device,
        placement.store,
        memory=placement.memory,
        reserve=reserve,
        local_ranks=ranks.on_this_node,
        decoder=placement.decoder,
    )
    return replace(settings, window=min(filter(None, ranks.everyones(own)), default=None))


def open_feed(
    sampler: Sampler, device: torch.device, settings: Settings, placement: Placement, reserve: int, ranks: Ranks = ALONE
) -> Feed:
    sampler, memory, neighbours = sampler.with_window(settings.window), placement.memory, ranks.on_this_node
    store = open_store(
        sampler, device, placement.store, reserve, placement.decoder, memory=memory, local_ranks=neighbours
    )
    return Feed(sampler, store, ranks.share(settings.batch_size))


def open_examination(corpus: Corpus, engine: Engine, settings: Settings, ranks: Ranks) -> Examination | None:
    if not settings.validate_every:
        return None
    judges = validation_judges(corpus)
    if judges is None:
        log.warning("there is no validation split, and too few identities to hold any out: training without validation")
        return None
    if judges.held_out:
        reason = "the val split has too few identities" if "val" in corpus.splits else "there is no validation split"
        log.warning(f"{reason}, so training holds out {judges.description}")
    if warning := leak(corpus, judges):
        log.warning(f"{judges.description}: {warning}")
    # A forward pass is a third of a step, so three batches' worth cost one step in every fifty.
    draw = judges.sample(corpus, min(8192, max(64, 3 * settings.batch_size)))
    log.info(f"validating every {settings.validate_every} steps on a fixed sample of {len(draw.labels):,} patches")
    engine = replace(engine, compiled=None)  # so little work would never repay compiling it
    return Examination(corpus, draw, engine, min(chunk_size(engine), settings.batch_size // ranks.size), ranks)
