"""How long a fresh `train` process takes to finish its first step. This imports no torch, so it holds no GPU."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.train.settings import flag


class FirstStep(NamedTuple):
    seconds: float
    self_check_seconds: float


def time_first_step(corpus: str, flags: Mapping[str, object], checks: Path, builds: Path) -> FirstStep:
    """`checks` is where passed self-checks are remembered, and `builds` where compilers keep their work."""
    log.info("timing a fresh process to its first step")
    words = [flag(name) if value is True else f"{flag(name)}={value}" for name, value in flags.items() if _given(value)]
    caches = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "CUDA_CACHE_PATH": "cuda"}
    environment = os.environ | {name: str(builds / folder) for name, folder in caches.items()}
    environment["PATCHMILL_CACHE"] = str(checks)
    with tempfile.TemporaryDirectory(prefix="patchmill-run-") as run:
        words += [f"--out={run}", "--verbose", "--preset=recipe"]  # a named preset runs, however long it would take
        command = [sys.executable, "-P", "-m", "patchmill.train", *words, "--", corpus]
        began, check, line = time.perf_counter(), 0.0, ""
        with subprocess.Popen(command, env=environment, stdout=2, stderr=subprocess.PIPE, text=True) as process:
            try:
                for line in process.stderr or ():
                    log.info(f"  {line.rstrip()}")
                    if match := re.search(r"checking the fast path.* took ([\d.]+) s", line):
                        check = float(match[1])
                    if "the first step took" in line:
                        return FirstStep(time.perf_counter() - began, check)
            finally:
                process.kill()
    raise PatchmillError(f"training ended before its first step: {line.strip()}")


def _given(value: object) -> bool:
    return value is not None and value is not False
