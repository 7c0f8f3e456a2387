"""How the benchmarks time a call and a whole process, and what they say of the machine. This imports no torch."""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from patchmill.ingest.base.allocation import usable_cores
from patchmill.ingest.base.errors import PatchmillError

ROUND_SECONDS = 0.3
SAMPLING_SECONDS = 0.02

Work = Callable[[], object]


def seconds_of(work: Work, calls: int = 1, wait: Work = lambda: None) -> float:
    """The mean time of a call. `wait` returns once a GPU has finished what it was given."""
    wait()
    began = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - began) / calls


def median_ms(works: Mapping[str, Work], rounds: int, wait: Work = lambda: None) -> dict[str, float]:
    """The median time of a call of each. They take turns in every round, so that a drift slows all alike."""
    calls = {}
    for name, work in works.items():
        work()
        calls[name] = max(1, round(ROUND_SECONDS / seconds_of(work, 1, wait)))
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            for _ in range(calls[name] - 1):  # meanwhile, the threads of the work before this one stop spinning
                work()
            seconds[name].append(seconds_of(work, calls[name], wait))
    return {name: 1e3 * statistics.median(seconds[name]) for name in works}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_private_bytes: int
    """Unlike the resident size, this leaves out mapped files, which the kernel can take back at any time."""


def cost_of(module: str, *arguments: object) -> Cost:
    """Run a module in a fresh process. Its start counts too."""
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    with tempfile.TemporaryFile() as output:
        began, before, peak = time.perf_counter(), os.times(), 0
        with subprocess.Popen(command, stdout=output, stderr=output) as process:
            while process.poll() is None:
                private = _field(Path(f"/proc/{process.pid}/status"), "RssAnon", "0 kB")
                peak = max(peak, 1024 * int(private.split()[0]))
                time.sleep(SAMPLING_SECONDS)
        seconds, after = time.perf_counter() - began, os.times()
        if process.returncode:
            output.seek(0)
            raise PatchmillError(f"`python -m {module}` failed:\n{output.read().decode(errors='replace')}")
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(seconds, cpu_seconds, peak)


@contextmanager
def scratch_folder(within: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="patchmill-bench-", dir=within) as folder:
        yield Path(folder)


def machine() -> dict[str, object]:
    return {
        "processor": _field(Path("/proc/cpuinfo"), "model name", platform.machine()),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
    }


def _field(path: Path, name: str, default: str) -> str:
    with suppress(OSError):  # a process may end while it is being read
        for line in path.read_text().splitlines():
            if line.startswith(name):
                return line.partition(":")[2].strip()
    return default
