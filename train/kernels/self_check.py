"""The fast path proves itself once on each kind of card and version of the software, and remembers that it did."""

import json
import os
from contextlib import suppress
from pathlib import Path

import torch
import triton
import xxhash

from patchmill.ingest.durable import write_atomically
from patchmill.ingest.manifest import digest_of
from patchmill.ingest.progress import log
from patchmill.pipeline.devices import device_name
from patchmill.train.kernels.agreement import stage_errors

TOLERANCES = {torch.bfloat16: 0.015, torch.float32: 1e-4}
"""Rounding to bf16 costs about 0.002 each time; a slipped tap or lane costs 0.1 or more."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "patchmill"


class SelfCheck:
    def __init__(self, device: torch.device, dtype: torch.dtype, channels: int) -> None:
        self.device, self.dtype, self.channels = device, dtype, channels
        here = Path(__file__).parent
        code = b"".join(path.read_bytes() for path in [*sorted(here.glob("*.py")), here.parent / "network.py"])
        self.subject = {
            "card": device_name(device),
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),  # type: ignore[no-untyped-call]
            "triton": triton.__version__,
            "kernels": xxhash.xxh3_64_hexdigest(code),
            "dtype": str(dtype),
            "channels": channels,
        }
        self.record = cache_folder() / f"self-check-{digest_of(self.subject)}.json"

    def has_passed(self) -> bool:
        with suppress(OSError):
            return self.record.is_file()
        return False

    def run(self) -> str | None:
        """What is wrong, if anything. Only a pass is remembered: a failure's cause may be mended."""
        # On a GPU, enough patches for every program to go round its loop more than once.
        errors = stage_errors(self.device, self.dtype, self.channels, 149 if self.device.type == "cuda" else 2)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        for name, error in errors.items():
            if not error <= TOLERANCES[self.dtype]:
                return f"it failed its check: {name} is off by {error:.2g}, where {TOLERANCES[self.dtype]} is allowed"
        try:
            self.record.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.record, json.dumps(self.subject | {"errors": errors}, indent=1).encode())
        except OSError as error:
            log.warning(f"the check passed, but will be repeated: {error}; set XDG_CACHE_HOME to a writable folder")
        return None
