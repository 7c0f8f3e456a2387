"""What lasts from job to job: what Triton and Inductor have built, and what has been found out about a GPU."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import torch
import xxhash

from patchmill.ingest.base.environment import cache_folder
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.manifest import digest_of
from patchmill.pipeline import augment, plane
from patchmill.pipeline.devices import device_name


def record_of(kind: str, device: torch.device, subject: dict[str, object]) -> Path:
    """The file for a finding, which holds only for this kind of GPU, these libraries and this code."""
    circumstances = {
        "gpu": device_name(device),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),  # type: ignore[no-untyped-call]
        "triton": [found.version for found in distributions(name="triton")],
        "code": _digest_of_the_code(),
    }
    return cache_folder() / f"{kind}-{digest_of(circumstances | subject)}.json"


@cache
def _digest_of_the_code() -> str:
    files = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(augment.__file__), Path(plane.__file__)]
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in files))


def keep_builds_in(folder: Path, variable: str) -> Path:
    """Point a compiler's variable at `folder`, or at a temporary one if that cannot be written."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        log.warning(f"{folder} cannot be written, so every job will build its kernels anew; set PATCHMILL_CACHE")
        folder = Path(tempfile.mkdtemp(prefix="patchmill-kernels-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ[variable] = str(folder)
    return folder
