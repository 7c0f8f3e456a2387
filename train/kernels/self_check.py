"""The fast path proves itself once on each kind of card and version of the software, and remembers that it did."""

import atexit
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import triton
import xxhash

from patchmill.ingest.environment import cache_folder, kernel_cache
from patchmill.ingest.manifest import digest_of
from patchmill.ingest.progress import log
from patchmill.pipeline.devices import device_name
from patchmill.train.kernels.agreement import stage_errors

TOLERANCES = {torch.bfloat16: 0.015, torch.float32: 1e-4}
"""Rounding to bf16 costs about 0.002 each time; a slipped tap or lane costs 0.1 or more."""


def settle_kernel_cache() -> None:
    folder = kernel_cache()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        log.warning(f"{folder} cannot be written, so every job will build its kernels anew; set PATCHMILL_CACHE")
        folder = Path(tempfile.mkdtemp(prefix="patchmill-kernels-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ["TRITON_CACHE_DIR"] = str(folder)


class SelfCheck:
    def __init__(self, device: torch.device, dtype: torch.dtype, channels: int, wrap: bool = False) -> None:
        self.device, self.dtype, self.channels, self.wrap = device, dtype, channels, wrap
        here = Path(__file__).parent
        files = [*sorted(here.glob("*.py")), here.parent / "network.py", here.parent / "normalisation.py"]
        code = b"".join(path.read_bytes() for path in files)
        self.subject = {
            "card": device_name(device),
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),  # type: ignore[no-untyped-call]
            "triton": triton.__version__,
            "kernels": xxhash.xxh3_64_hexdigest(code),
            "dtype": str(dtype),
            "channels": channels,
            "wrap": wrap,
        }
        self.record = cache_folder() / f"self-check-{digest_of(self.subject)}.json"

    def has_passed(self) -> bool:
        with suppress(OSError):
            return self.record.is_file()
        return False

    def run(self) -> str | None:
        """What is wrong, if anything. Only a pass is remembered: a failure's cause may be mended."""
        # On a GPU, enough patches for every program to go round its loop more than once.
        errors = stage_errors(
            self.device, self.dtype, self.channels, 149 if self.device.type == "cuda" else 2, self.wrap
        )
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        for name, error in errors.items():
            if not error <= TOLERANCES[self.dtype]:
                return f"it failed its check: {name} is off by {error:.2g}, where {TOLERANCES[self.dtype]} is allowed"
        try:
            self.record.parent.mkdir(parents=True, exist_ok=True)
            # Only its being there is ever read, so ranks may write it at once.
            self.record.write_text(json.dumps(self.subject | {"errors": errors}, indent=1))
        except OSError as error:
            log.warning(f"the check passed, but will be repeated: {error}; set PATCHMILL_CACHE to a writable folder")
        return None
