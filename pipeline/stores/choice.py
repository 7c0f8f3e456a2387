"""Which store a run gets, and which window. The window changes the batches, so it is settled once and then kept."""

from argparse import ArgumentTypeError
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from patchmill.ingest.base.environment import byte_size, cache_size
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.pipeline.decoders.choice import Choice, check_decoder, choose_decoder
from patchmill.pipeline.devices import HOST, free_memory
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.budget import Footprint, shard_bytes
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.pipeline.stores.resident import ResidentStore, resident_bytes
from patchmill.pipeline.stores.store import Store
from patchmill.pipeline.stores.streamed import StreamedStore

STORES = ("auto", "resident", "mapped", "streamed")


class StoreChoice(NamedTuple):
    store: str
    window: int | None
    reason: str
    budget: int = 0
    """The bytes that each rank's streamed store may take."""


def choose_store(
    sampler: Sampler,
    device: torch.device,
    choice: str = "auto",
    *,
    window: int | Literal["auto"] | None = "auto",
    memory: int | str | None = None,
    reserve: int | None = None,
    local_ranks: int = 1,
    decoder: str = "auto",
) -> StoreChoice:
    """The store and the window that a run would get, and why. This logs nothing and opens nothing.

    `window` is "auto" while it is still open. `memory` is the budget of the node, which its `local_ranks` share.
    `reserve` is the device's memory to leave for the model: by default, half of what is free.
    """
    if choice not in STORES:
        raise PatchmillError(f"the store cannot be {choice!r}; choose from auto, resident, mapped and streamed")
    check_decoder(decoder)
    if (choice, decoder) == ("resident", "dali"):
        raise PatchmillError(
            "--decoder dali cannot serve --store resident, whose patches are on the device already; "
            "leave out either, or use --store mapped, which gives the same batches"
        )
    sampler = sampler.with_window(None if window == "auto" else window)
    node = _Node(sampler, device, _parse(memory), reserve, local_ranks)
    if choice == "streamed":
        return node.streamed("--store streamed asks for it", window == "auto")
    if choice == "mapped":
        return StoreChoice("mapped", sampler.window, "--store mapped asks for it")

    size, room = resident_bytes(sampler.corpus, sampler.samples), node.room()
    sizes = f"the patches take {format_bytes(size)}, and {format_bytes(room)} is free beside the model"
    if choice == "resident":
        if size > room:
            raise PatchmillError(f"the resident store does not fit on {device}: {sizes}; use --store mapped")
        return StoreChoice("resident", sampler.window, "--store resident asks for it")
    if decoder == "dali":
        return _choose_freely(node, window == "auto", False, "--decoder dali needs the patches to come from the host")
    return _choose_freely(node, window == "auto", device.type == "cuda" and size <= room, sizes)


def decoder_for(store: str, sampler: Sampler, device: torch.device, choice: str, reserve: int | None) -> Choice:
    """The decoder that a store which has been chosen would start, and why."""
    if store == "resident":
        return Choice("torch", "the patches are on the device already")
    rows, room = sampler.identities * sampler.views + sampler.confusers, _Node(sampler, device, None, reserve, 1).room()
    return choose_decoder(choice, device, sampler.corpus.manifest.encoding, rows, room)


def resolve_window(
    sampler: Sampler,
    device: torch.device,
    choice: str = "auto",
    *,
    memory: int | str | None = None,
    reserve: int | None = None,
    local_ranks: int = 1,
    decoder: str = "auto",
) -> int | None:
    """The window for a new run that names none. Record it, and give it to the sampler from then on."""
    chosen = choose_store(
        sampler, device, choice, memory=memory, reserve=reserve, local_ranks=local_ranks, decoder=decoder
    )
    if chosen.window is not None:
        tell = log.warning if memory is None else log.info  # free memory differs from one day to the next
        tell(f"window auto: chose {chosen.window} shards, which shapes the batches; {chosen.reason}")
    return chosen.window


def open_store(
    sampler: Sampler,
    device: torch.device,
    choice: str,
    reserve: int | None = None,
    decoder: str = "torch",
    *,
    memory: int | str | None = None,
    local_ranks: int = 1,
) -> Store:
    """A store for a sampler whose window is settled. The arguments are those of `choose_store`."""
    chosen = choose_store(
        sampler,
        device,
        choice,
        window=sampler.window,
        memory=memory,
        reserve=reserve,
        local_ranks=local_ranks,
        decoder=decoder,
    )
    if choice in ("auto", "streamed"):
        tell = log.info if chosen.store == "streamed" else log.debug
        tell(f"store {choice}: chose {chosen.store}; {chosen.reason}")
    name, reason = decoder_for(chosen.store, sampler, device, decoder, reserve)
    if decoder != "torch":
        log.debug(f"decoder {decoder}: chose {name}; {reason}")
    if chosen.store == "resident":
        return ResidentStore(sampler.corpus, device, sampler.samples)
    if chosen.store == "mapped":
        return MappedStore(sampler.corpus, device, name, optional=decoder == "auto")
    capacities = _footprint(sampler, device, local_ranks).capacities(chosen.budget)
    return StreamedStore(sampler, device, capacities, name, shared=local_ranks > 1, optional=decoder == "auto")


def _choose_freely(node: "_Node", window_is_open: bool, fits_on_gpu: bool, sizes: str) -> StoreChoice:
    window, size = node.sampler.window, shard_bytes(node.sampler)
    too_large = f"the shards take {format_bytes(size)}, more than"
    if node.memory is not None and node.memory < size:
        return node.streamed(f"{too_large} --memory gives", window_is_open)
    if node.sampler.corpus.remote and size > cache_size():  # the other stores read at random, if only while loading
        why = f"{too_large} the {format_bytes(cache_size())} of PATCHMILL_CACHE_SIZE"
    elif fits_on_gpu:
        return StoreChoice("resident", window, sizes)
    elif size <= node.free:
        return StoreChoice("mapped", window, sizes if node.device.type == "cuda" else "the page cache serves a CPU")
    else:
        why = f"{too_large} the {format_bytes(node.free)} of free memory"
    try:
        return node.streamed(why, window_is_open)
    except PatchmillError:
        if node.memory is not None or window is not None:
            raise
        hindrance = "no window fits either" if window_is_open else "the batches are drawn without a window"
        return StoreChoice("mapped", None, f"{why}, but {hindrance}, so reading will be slow")


@dataclass
class _Node:
    sampler: Sampler
    device: torch.device
    memory: int | None
    reserve: int | None
    ranks: int

    def __post_init__(self) -> None:
        on_host = self.device.type == "cpu"
        self.ranks_on_device = self.ranks if on_host else 1
        self.free = max(0, free_memory(HOST) - on_host * self.ranks * (self.reserve or 0))
        """The host's memory, beside any models that live in it."""

    def room(self) -> int:
        """The device's memory that one rank has free beside its model."""
        free = free_memory(self.device) // self.ranks_on_device
        return max(0, free - (free // 2 if self.reserve is None else self.reserve))

    def streamed(self, why: str, window_is_open: bool) -> StoreChoice:
        footprint, window = _footprint(self.sampler, self.device, self.ranks), self.sampler.window
        # A new window takes half of what is free, so that it still fits on a day when there is less.
        offered = self.memory or (self.free // 2 if window_is_open else self.free)
        total = min(offered, self.free)
        budget = total // self.ranks
        if window_is_open and footprint.least(None) > budget:
            window = footprint.largest_window(budget) or 1
        needed = footprint.least(window) * self.ranks
        shards = self.sampler.identity_shards
        held = f"a window of {'all' if window is None else min(window, shards)} of the {shards} shards of identities"
        held += f" for each of {self.ranks} ranks" * (self.ranks > 1)
        limit = f"--memory gives {format_bytes(total)}" if total == self.memory else f"{format_bytes(total)} can be had"
        if needed <= total:
            return StoreChoice("streamed", window, f"{why}; {held} needs {format_bytes(needed)}, and {limit}", budget)
        remedy = (
            "draw a smaller batch, or ingest with a smaller --shard-size"
            if window_is_open or window == 1
            else "use --store mapped, which gives the same batches, or start a new run with a smaller --window"
        )
        more = "Raise --memory" if total == self.memory else "Give the job more memory"
        raise PatchmillError(f"streaming with {held} needs {format_bytes(needed)}, but {limit}. {more}, {remedy}")


def _footprint(sampler: Sampler, device: torch.device, local_ranks: int) -> Footprint:
    """Several ranks share one more copy of the window, in the page cache."""
    return Footprint(sampler, device, copies=1 if local_ranks == 1 else 1 + 1 / local_ranks)


def _parse(memory: int | str | None) -> int | None:
    try:
        size = byte_size(memory) if isinstance(memory, str) else memory
    except ArgumentTypeError as error:
        raise PatchmillError(f"the memory budget {error}") from error
    if size is not None and size < 1:
        raise PatchmillError(f"the memory budget cannot be {memory}; write it like 4GB")
    return None if size is None else int(size)
