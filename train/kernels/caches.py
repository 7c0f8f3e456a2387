"""Where Triton and Inductor keep what they build, so that it lasts from job to job."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from patchmill.ingest.base.progress import log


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
