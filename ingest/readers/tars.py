"""WebDataset tars with a sample a patch."""

import tarfile
from pathlib import Path


def recognises(path: Path) -> bool:
    return tarfile.is_tarfile(path)
