"""What a run will do on this machine, settled once. `train` follows the plan, `doctor` prints it, `bench` times it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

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
from patchmill.train.engine import DTYPES, Engine, choose_engine, choose_precision, obstacle_to_fast_path
from patchmill.train.evaluate.holdout import training_sampler
from patchmill.train.job.ranks import ALONE, Ranks
from patchmill.train.loss import LOSSES, Loss
from patchmill.train.memory import Footprint, MemoryEstimate
from patchmill.train.network.base import Network
from patchmill.train.network.making import check_size, new_network
from patchmill.train.run.fine_tuning import start_from
from patchmill.train.settings import PRESETS, Placement, Settings, flags_for_a_cpu, layered
from patchmill.train.user_code import Function


@dataclass(frozen=True, kw_only=True)
class Plan:
    settings: Settings
    placement: Placement
    engine: Engine
    memory: MemoryEstimate
    loss: Loss = LOSSES["supcon"]
    ranks: Ranks = ALONE
    refusal: str | None = None
    """Why the batch does not fit."""

    @property
    def reserve(self) -> int:
        """The memory that the store must leave free."""
        return 0 if self.refusal else self.memory.of(self.settings) * 5 // 4

    def accepted(self) -> Self:
        if self.refusal:
            raise PatchmillError(self.refusal)
        return self

    def with_window(self, sampler: Sampler) -> Self:
        """For a new run: the window asked for, or the largest that every rank can hold."""
        if self.settings.window is not None:
            return self
        own = resolve_window(
            sampler,
            self.engine.device,
            self.placement.store,
            memory=self.placement.memory,
            reserve=self.reserve,
            local_ranks=self.ranks.on_this_node,
            decoder=self.placement.decoder,
        )
        window = min(filter(None, self.ranks.everyones(own)), default=None)
        return replace(self, settings=replace(self.settings, window=window))

    def open_feed(self, sampler: Sampler) -> Feed:
        sampler, placement = sampler.with_window(self.settings.window), self.placement
        store = open_store(
            sampler,
            self.engine.device,
            placement.store,
            self.reserve,
            placement.decoder,
            memory=placement.memory,
            local_ranks=self.ranks.on_this_node,
        )
        return Feed(sampler, store, self.ranks.share(self.settings.batch_size))

    def ways_to_need_less(self, store: Store | None) -> list[str]:
        """Flags that a run which is out of memory could resume with, and that are not in force already."""
        engine, placement = self.engine, self.placement
        precision = choose_precision(engine.device, "auto")
        fast_path_is_unused = not (engine.fast or obstacle_to_fast_path(engine.net, engine.device, precision, "auto"))
        resident = placement.store in ("auto", "resident") if store is None else isinstance(store, ResidentStore)
        ways = {
            "--recompute": engine.fast and not engine.recompute,
            "--kernels fast": fast_path_is_unused,
            f"--precision {precision}": DTYPES[precision].itemsize < engine.dtype.itemsize,
            "--store mapped": resident,
            "--decoder torch": store is not None and store.decoder.name == "dali",
        }
        return [flag for flag, would_help in ways.items() if would_help]


def make_plan(
    net: Network, loss: Loss, settings: Settings, placement: Placement, device: torch.device, ranks: Ranks = ALONE
) -> Plan:
    """Choose how `net` is run, recomputing if it must, and whether its batch fits."""
    if settings.batch_size < ranks.size:
        raise PatchmillError(f"a batch of {settings.batch_size} patches cannot be split over {ranks.size} ranks")
    footprint, on_gpu = Footprint.of(net), device.type == "cuda"
    engine = choose_engine(net, device, placement, ranks)
    free = free_memory(device) // (1 if on_gpu else ranks.on_this_node)
    dali = on_gpu and placement.decoder == "dali"  # `auto` takes it only if there is room left over
    memory = MemoryEstimate(footprint, engine.dtype.itemsize, engine.fast, ranks=ranks.size, dali=dali)
    if engine.fast and (placement.recompute or memory.of(settings) > 0.9 * free):
        why = f"a step would take {format_bytes(memory.of(settings))} of the {format_bytes(free)} that are free"
        log.debug(f"recomputing activations in the backward pass, which gives the same gradients: {why}")
        engine, memory = replace(engine, recompute=True), replace(memory, recompute=True)
    if on_gpu:
        refusal = memory.refusal(settings, free, device_name(device))
    else:  # the largest batch that fits could take weeks
        small = layered(PRESETS["small"])[0].batch_size
        remedy = f"On a CPU, use the batch of {small} that comes with {flags_for_a_cpu(settings)}"
        refusal = memory.refusal(settings, free, "this machine", remedy if settings.batch_size > small else None)
    return Plan(
        settings=settings, placement=placement, engine=engine, memory=memory, loss=loss, ranks=ranks, refusal=refusal
    )


def resolve(settings: Settings, corpus: Corpus) -> tuple[Settings, Sampler]:
    """The settings with the batch that this corpus can fill, and the run's length in steps."""
    if (settings.wrap or settings.augment.startswith("log-polar")) and not corpus.log_polar:
        log.warning("these settings are for log-polar patches, but the corpus's are Cartesian; see --preset cartesian")
    if (settings.head == "grid" or settings.augment == "cartesian") and corpus.log_polar:
        log.warning("these settings are for Cartesian patches, but the corpus is marked log-polar by its --geometry")
    sampler = training_sampler(corpus, settings)
    steps = settings.steps or settings.epochs * sampler.steps_per_epoch
    return replace(settings, identities=sampler.identities, confusers=sampler.confusers, steps=steps), sampler


def first_network(settings: Settings, corpus: Corpus, own: str | Function | None = None) -> Network:
    if own is None:
        check_size(settings, corpus.channels, corpus.shape)
    torch.manual_seed(chance.key(settings.seed, "weights"))
    net = new_network(settings, corpus.channels, corpus.shape, own)
    if not any(parameter.requires_grad for parameter in net.parameters()):
        raise PatchmillError(f"--network {settings.network} has no weights to train")
    if settings.init is not None:
        start_from(Path(settings.init), net, settings)
    return net
