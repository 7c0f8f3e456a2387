"""How a run's settings are carried out on this machine. `train` follows the plan, and `doctor` prints it."""

from dataclasses import dataclass, replace

import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.pipeline.devices import device_name, free_memory
from patchmill.pipeline.stores.choice import Storage
from patchmill.train.engine import Engine, choose_engine
from patchmill.train.job.ranks import ALONE, Ranks
from patchmill.train.memory import Footprint, MemoryEstimate
from patchmill.train.network.base import Network
from patchmill.train.settings import PRESETS, Placement, Settings, flags_for_a_cpu


@dataclass(frozen=True, kw_only=True)
class Plan:
    settings: Settings
    ranks: Ranks
    engine: Engine
    memory: MemoryEstimate
    storage: Storage
    refusal: str | None
    """Why the batch does not fit."""


def make_plan(
    net: Network, settings: Settings, placement: Placement, device: torch.device, ranks: Ranks = ALONE
) -> Plan:
    """Choose how `net` is run, recomputing if it must, and find whether its batch fits."""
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
        small = Settings(**PRESETS["small"]).batch_size
        remedy = f"On a CPU, use the batch of {small} that comes with {flags_for_a_cpu(settings)}"
        refusal = memory.refusal(settings, free, "this machine", remedy if settings.batch_size > small else None)
    reserve = 0 if refusal else memory.of(settings) * 5 // 4
    storage = Storage(device, placement.store, placement.decoder, placement.memory, reserve, ranks.on_this_node)
    return Plan(settings=settings, ranks=ranks, engine=engine, memory=memory, storage=storage, refusal=refusal)
