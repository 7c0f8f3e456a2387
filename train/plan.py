"""How a run's settings are carried out on this machine. `train` follows the plan, and `doctor` prints it."""

from dataclasses import dataclass, replace

import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.pipeline.devices import device_name, free_memory
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.choice import Storage
from patchmill.pipeline.stores.resident import ResidentStore
from patchmill.pipeline.stores.store import Store
from patchmill.train.engine import DTYPES, Engine, choose_engine, choose_precision, obstacle_to_fast_path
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

    def widest_window(self, sampler: Sampler) -> int | None:
        """The widest that every rank can hold, or None if the corpus need not be streamed."""
        return min(filter(None, self.ranks.everyones(self.storage.widest_window(sampler))), default=None)

    def out_of_memory(self, store: Store | None) -> str:
        """The message, with the flags that the run could resume with and that are not in force already."""
        engine, precision = self.engine, choose_precision(self.engine.device, "auto")
        fast_path_is_unused = not (engine.fast or obstacle_to_fast_path(engine.net, engine.device, precision, "auto"))
        resident = self.storage.store in ("auto", "resident") if store is None else isinstance(store, ResidentStore)
        would_help = {
            "--recompute": engine.fast and not engine.recompute,
            "--kernels fast": fast_path_is_unused,
            f"--precision {precision}": DTYPES[precision].itemsize < engine.dtype.itemsize,
            "--store mapped": resident,
            "--decoder torch": store is not None and store.decoder.name == "dali",
        }
        flags = " or ".join(flag for flag, helps in would_help.items() if helps)
        advice = f"It would need less with {flags}; or start" if flags else "Otherwise start"
        return f"the GPU ran out of memory; is another process using it? {advice} a new run with a smaller batch"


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
