"""This process's place in a job, as torchrun or srun describes it in the environment."""

import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any, Self

import psutil

from patchmill.ingest.base.allocation import usable_cores
from patchmill.ingest.base.errors import PatchmillError


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    """Among the ranks on this node."""
    meeting: dict[str, str] = field(default_factory=dict)
    """Rank 0's `MASTER_ADDR` and `MASTER_PORT`."""

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> Self:
        try:
            if "RANK" in environment and "WORLD_SIZE" in environment:
                names = "RANK", "WORLD_SIZE", "LOCAL_RANK"
            # A batch script has SLURM_NTASKS too, but is one process. Only srun's tasks have this.
            elif "SLURM_STEP_NUM_TASKS" in environment:
                names = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"
            else:
                return cls()
            rank, size, local_rank = int(environment[names[0]]), int(environment[names[1]]), environment.get(names[2])
            if not 0 <= rank < size:
                raise ValueError(f"{names[0]} is {rank}, but {names[1]} is {size}")
            return cls(rank, size, int(local_rank or 0), _meeting(environment)) if size > 1 else cls()
        except (KeyError, ValueError) as error:
            fault = f"{error} is not set" if isinstance(error, KeyError) else error
            raise PatchmillError(f"this looks like one rank of a job, but {fault}; use torchrun or srun") from error


def _meeting(environment: Mapping[str, str]) -> dict[str, str]:
    known = dict(environment)
    if nodes := known.get("SLURM_STEP_NODELIST"):
        # Jobs may share a node, so each step has a port of its own, below those that the kernel hands out.
        step = int(known["SLURM_JOB_ID"]) * 101 + int(known.get("SLURM_STEP_ID", 0))
        known = {"MASTER_ADDR": first_node(nodes), "MASTER_PORT": str(20_000 + step % 10_007)} | known
    return {"MASTER_ADDR": known["MASTER_ADDR"], "MASTER_PORT": str(int(known["MASTER_PORT"]))}


def first_node(nodes: str) -> str:
    """`gpu07` of SLURM's `gpu[07-09,12],big3`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def threads_for(own_count: int) -> int:
    """For a library that has counted the node's cores or read OMP_NUM_THREADS."""
    return usable_cores() if _torchrun_chose_one_thread() else min(own_count, usable_cores())


def _torchrun_chose_one_thread() -> bool:
    """It sets OMP_NUM_THREADS=1 unless the user has set it, which shows in the environment that it started with."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        with suppress(psutil.Error):
            for parent in psutil.Process().parents():
                if "TORCHELASTIC_RUN_ID" not in (inherited := parent.environ()):  # past any wrapper, torchrun itself
                    return "OMP_NUM_THREADS" not in inherited
    return False


def choose_interface(launch: Launch, store: Any) -> None:
    """Gloo listens at the address of the node's name, which Debian and Ubuntu give as loopback: no other node's way in.

    Rank 0 cannot tell which of its interfaces faces the others, so all say from which address they reach it.
    """
    store.set(f"address/{launch.rank}", _address_towards(launch.meeting["MASTER_ADDR"]) or "")
    if "GLOO_SOCKET_IFNAME" in os.environ or _address_towards(socket.gethostname()):
        return
    addresses = (store.get(f"address/{rank}").decode() for rank in range(launch.size))
    if peer := next(filter(None, addresses), None):
        own = _address_towards(peer)
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == own for entry in entries):
                os.environ["GLOO_SOCKET_IFNAME"] = name


def _address_towards(host: str) -> str | None:
    """This node's address on the route to `host`, unless that is loopback or there is none. Nothing is sent."""
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            own = str(probe.getsockname()[0])
        return None if ip_address(own).is_loopback else own
    return None
