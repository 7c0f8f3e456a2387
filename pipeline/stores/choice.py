"""Which store, decoder and window a run gets. The window changes the batches, so it is settled once and kept."""

import math
from argparse import ArgumentTypeError
from importlib.util import find_spec
from typing import NamedTuple

import torch

from patchmill.ingest.base.environment import byte_size, cache_size
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.pipeline.devices import HOST, free_memory
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.budget import Footprint, shard_bytes
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.pipeline.stores.resident import ResidentStore, resident_bytes
from patchmill.pipeline.stores.streamed import StreamedStore

NO_DALI = "DALI is not installed; `pip install 'patchmill[cuda12]'` or `'patchmill[cuda13]'` brings it on Linux"


def has_dali() -> bool:
    return find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None


def dali_bytes(values: int) -> int:
    """What DALI holds on a GPU for batches of so many values: those on their way, and those between its operators."""
    return 10 * 4 * values


class StoreChoice(NamedTuple):
    store: str
    window: int | None
    reason: str
    budget: int = 0
    """The bytes that each rank's streamed store may take."""


class Storage:
    """What a user asks of the store, and the memory that there is for it.

    `memory` is the budget of the node, which its `local_ranks` share. `reserve` is the device's memory to leave for
    the model: by default, half of what is free.
    """

    def __init__(
        self,
        device: torch.device,
        store: str = "auto",
        decoder: str = "auto",
        memory: int | str | None = None,
        reserve: int | None = None,
        local_ranks: int = 1,
    ) -> None:
        if store not in ("auto", "resident", "mapped", "streamed"):
            raise PatchmillError(f"the store cannot be {store!r}; choose from auto, resident, mapped and streamed")
        if decoder not in ("auto", "dali", "torch"):
            raise PatchmillError(f"the decoder cannot be {decoder!r}; choose from auto, dali and torch")
        if decoder == "dali" and not has_dali():
            raise PatchmillError(f"{NO_DALI}; or use --decoder torch")
        if (store, decoder) == ("resident", "dali"):
            raise PatchmillError("--decoder dali takes its patches from the host; use --store mapped, or leave it out")
        self.device, self.store, self.decoder, self.memory = device, store, decoder, _parse(memory)
        self.reserve, self.ranks = reserve, local_ranks

    def widest_window(self, sampler: Sampler) -> int | None:
        """The window for a new run that names none. Record it, and give it to the sampler from then on."""
        chosen = self.choose(sampler, window_is_open=True)
        if chosen.window is not None:
            tell = log.warning if self.memory is None else log.info  # free memory differs from one day to the next
            tell(f"window auto: chose {chosen.window} shards, which shapes the batches; {chosen.reason}")
        return chosen.window

    def open(self, sampler: Sampler) -> MappedStore:
        """A store for a sampler whose window is settled."""
        chosen = self.choose(sampler)
        tell = log.info if chosen.store == "streamed" else log.debug
        tell(f"store {self.store}: chose {chosen.store}; {chosen.reason}")
        decoder, reason = self.decoder_for(chosen.store, sampler)
        log.debug(f"decoder {self.decoder}: chose {decoder}; {reason}")
        optional = self.decoder == "auto"
        if chosen.store == "resident":
            return ResidentStore(sampler.corpus, self.device, sampler.samples)
        if chosen.store == "mapped":
            return MappedStore(sampler.corpus, self.device, decoder, optional)
        capacities = self._footprint(sampler).capacities(chosen.budget)
        return StreamedStore(sampler, self.device, capacities, decoder, optional, shared=self.ranks > 1)

    def choose(self, sampler: Sampler, window_is_open: bool = False) -> StoreChoice:
        """The store and the window that a run would get, and why. This logs nothing and opens nothing."""
        if self.store == "streamed":
            return self._streamed(sampler, "it is asked for", window_is_open)
        patches, room = resident_bytes(sampler.corpus, sampler.samples), self._device_room()
        sizes = f"the patches take {format_bytes(patches)}, and {format_bytes(room)} is free beside the model"
        if self.store == "resident" and patches > room:
            raise PatchmillError(f"the resident store does not fit on {self.device}: {sizes}; use --store mapped")
        if self.store != "auto":
            return StoreChoice(self.store, sampler.window, "it is asked for")

        window, size, free = sampler.window, shard_bytes(sampler), self._host_room()
        too_large = f"the shards take {format_bytes(size)}, more than"
        if self.memory is not None and self.memory < size:
            why = f"{too_large} --memory gives"
        elif sampler.corpus.remote and size > cache_size():  # the other stores read at random, if only while loading
            why = f"{too_large} the {format_bytes(cache_size())} of PATCHMILL_CACHE_SIZE"
        elif self.device.type == "cuda" and patches <= room and self.decoder != "dali":
            return StoreChoice("resident", window, sizes)
        elif size <= free:
            return StoreChoice("mapped", window, f"the shards fit in the host's {format_bytes(free)} of free memory")
        else:
            why = f"{too_large} the {format_bytes(free)} of free memory"
        try:
            return self._streamed(sampler, why, window_is_open)
        except PatchmillError:
            if self.memory is not None or window is not None:
                raise
            return StoreChoice("mapped", None, f"{why}, but they cannot be streamed, so reading will be slow")

    def decoder_for(self, store: str, sampler: Sampler) -> tuple[str, str]:
        """The decoder that a store which has been chosen would start, and why. This does not touch DALI."""
        encoding = sampler.corpus.manifest.encoding
        if self.decoder != "auto":
            return self.decoder, "it is asked for"
        if store == "resident" or self.device.type != "cuda" or encoding.codec != "lz4":
            return "torch", "DALI helps only to bring LZ4 shards from the host to a GPU"
        if not has_dali():
            return "torch", NO_DALI
        needed, room = dali_bytes(sampler.rows * encoding.channels * math.prod(encoding.shape)), self._device_room()
        sizes = f"DALI needs {format_bytes(needed)} of the {format_bytes(room)} that is free beside the model"
        return "dali" if needed <= room else "torch", sizes

    def _streamed(self, sampler: Sampler, why: str, window_is_open: bool) -> StoreChoice:
        footprint, window, free = self._footprint(sampler), sampler.window, self._host_room()
        # A new window takes half of what is free, so that it still fits on a day when there is less.
        total = min(self.memory or (free // 2 if window_is_open else free), free)
        budget = total // self.ranks
        if window_is_open and footprint.least(None) > budget:
            window = footprint.largest_window(budget)

        needed, shards = footprint.least(window) * self.ranks, sampler.identity_shards
        held = f"a window of {'all' if window is None else min(window, shards)} of the {shards} shards of identities"
        if self.ranks > 1:
            held += f" for each of {self.ranks} ranks"
        sizes = f"{held} needs {format_bytes(needed)}, and {format_bytes(total)} can be had"
        if needed <= total:
            return StoreChoice("streamed", window, f"{why}; {sizes}", budget)
        raise PatchmillError(
            f"streaming with {sizes}. Give --memory or the job more, or use --store mapped. A new run needs less with "
            "a smaller --window or batch, or from a corpus with a smaller --shard-size"
        )

    def _device_room(self) -> int:
        """The device's memory that one rank has free beside its model."""
        free = free_memory(self.device) // (self.ranks if self.device.type == "cpu" else 1)
        return max(0, free - (free // 2 if self.reserve is None else self.reserve))

    def _host_room(self) -> int:
        """The host's free memory, beside any models that live in it."""
        models = self.ranks * (self.reserve or 0) if self.device.type == "cpu" else 0
        return max(0, free_memory(HOST) - models)

    def _footprint(self, sampler: Sampler) -> Footprint:
        """Several ranks share one more copy of the window, in the page cache."""
        return Footprint(sampler, self.device, copies=1 if self.ranks == 1 else 1 + 1 / self.ranks)


def _parse(memory: int | str | None) -> int | None:
    try:
        size = byte_size(memory) if isinstance(memory, str) else memory
    except ArgumentTypeError as error:
        raise PatchmillError(f"the memory budget {error}") from error
    if size is not None and size < 1:
        raise PatchmillError(f"the memory budget cannot be {memory}; write it like 4GB")
    return None if size is None else int(size)
