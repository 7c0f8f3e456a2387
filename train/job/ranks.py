"""The ranks of a job, and all that passes between them. A rank that is alone exchanges nothing."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.train.job.launch import Launch, choose_interface
from patchmill.train.job.lifeline import Lifeline
from patchmill.train.job.stopping import RunError, Status
from patchmill.train.job.watchdog import phase

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """Tensors travel in `group`. What hosts tell each other goes over gloo, and so never waits for a GPU."""

    rank: int = 0
    size: int = 1
    on_this_node: int = 1
    group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, rows: int) -> slice:
        """This rank's rows. Shares differ by one row at most."""
        return slice(rows * self.rank // self.size, rows * (self.rank + 1) // self.size)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, with no gradient."""
        if self.size == 1:
            return tensor.detach()
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def total(self, part: Tensor) -> Tensor:
        """The sum over the ranks. Its gradient flows back into this rank's `part`."""
        return part if self.size == 1 else self.sum(part) + (part - part.detach())

    def shared(self, tensor: Tensor) -> Tensor:
        """A tensor that all ranks hold, for each to do its share of some work with. Their gradients are summed."""
        return tensor if self.size == 1 else cast(Tensor, _Shared.apply(tensor, self))  # type: ignore[no-untyped-call]

    def gather(self, own: Tensor, rows: int) -> Tensor:
        """All `rows` rows, from each rank's share. The gradient flows back into this rank's own."""
        if self.size == 1:
            return own
        share, whole = self.share(rows), own.new_zeros(rows, *own.shape[1:])
        whole[share] = own.detach()
        whole = self.sum(whole)
        return torch.cat([whole[: share.start], own, whole[share.stop :]])

    def sum_each(self, tensors: Sequence[Tensor]) -> None:
        """Replace each with its sum over the ranks, in one exchange."""
        if self.size > 1:
            sums = self.sum(torch.cat([tensor.flatten() for tensor in tensors]))
            for tensor, total in zip(tensors, torch.split(sums, [t.numel() for t in tensors]), strict=True):
                tensor.copy_(total.view(tensor.shape))

    def highest(self, number: int) -> int:
        value = torch.tensor(number)
        if self.size > 1:
            dist.all_reduce(value, dist.ReduceOp.MAX)
        return int(value)

    def everyones(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def leaders(self, value: Value) -> Value:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0)
        return box[0]

    def insist_on_same(self, what: str, value: object) -> None:
        first, *others = self.everyones(value)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise PatchmillError(f"the ranks must have the same {what}, but 0 has {first} and {rank} has {other}")


ALONE = Ranks()


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.sum(gradient), None


@contextmanager
def joined(launch: Launch, device: torch.device, stall_timeout: float) -> Iterator[Ranks]:
    """Meet the other ranks. From then on, a failure of any one ends them all, with its message and its status."""
    if launch.size == 1:
        yield ALONE
        return
    os.environ.update(launch.meeting)
    patience = timedelta(seconds=2 * stall_timeout or 10**6)  # the watchdog speaks first
    place = "{MASTER_ADDR}:{MASTER_PORT}".format(**launch.meeting)
    try:
        with phase(f"meeting the other ranks at {place}"):
            meeting, *_ = next(rendezvous("env://", launch.rank, launch.size, timeout=patience))
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)  # torchrun's store outlives a failed one
            store: Any = dist.PrefixStore(f"patchmill/{attempt}", meeting)  # type: ignore[attr-defined]
            choose_interface(launch, store)
            dist.init_process_group("gloo", store=store, rank=launch.rank, world_size=launch.size, timeout=patience)
    except RuntimeError as error:
        fault = f"the ranks could not meet at {place}; MASTER_ADDR and MASTER_PORT choose another place ({error})"
        raise RunError(fault, Status.RANK_LOST) from error
    with Lifeline(store.clone(), launch.rank, launch.size):
        ranks = Ranks(launch.rank, launch.size)
        ranks.insist_on_same("kind of device", device.type)
        nodes, group = ranks.everyones(socket.gethostname()), None
        if device.type == "cuda":
            if len(set(ranks.everyones(str(torch.cuda.get_device_properties(device).uuid)))) == launch.size:
                group = dist.new_group(backend="nccl", timeout=patience)
            else:
                log.warning("some ranks share a GPU, which is slower than one rank on it; start one rank for each GPU")
        log.info(f"{launch.size} ranks on {len(set(nodes))} node(s), over {'gloo' if group is None else 'NCCL'}")
        yield Ranks(launch.rank, launch.size, nodes.count(socket.gethostname()), group)
        ranks.highest(0)  # a launcher kills the others once one has left, so none leaves before rank 0 has saved
    dist.destroy_process_group()
