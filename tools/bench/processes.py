"""What a command costs, as a process of its own."""

import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from patchmill.ingest.base.errors import PatchmillError

SAMPLING_SECONDS = 0.02


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_private_bytes: int


def cost_of(module: str, *arguments: str | Path) -> Cost:
    """A whole process, its start included."""
    with tempfile.TemporaryFile() as output:
        began, cpu_before, peak = time.perf_counter(), _cpu_of_children(), 0
        with subprocess.Popen([sys.executable, "-m", module, *arguments], stdout=output, stderr=output) as process:
            while process.poll() is None:
                peak = max(peak, _private_bytes(process.pid))
                time.sleep(SAMPLING_SECONDS)
        cost = Cost(time.perf_counter() - began, _cpu_of_children() - cpu_before, peak)
        if process.returncode:
            output.seek(0)
            raise PatchmillError(f"`python -m {module}` failed:\n{output.read().decode(errors='replace')}")
    return cost


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _private_bytes(pid: int) -> int:
    """Unlike the resident size, this leaves out mapped files, which the kernel can take back at any time."""
    return 1024 * int(proc_field(Path(f"/proc/{pid}/status"), "RssAnon", "0").split()[0])


def proc_field(path: Path, name: str, default: str) -> str:
    with suppress(OSError):
        for line in path.read_text().splitlines():
            if line.startswith(name):
                return line.partition(":")[2].strip()
    return default
