"""Digests by which a file that was made from a model knows that model again."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from patchmill.ingest.corpus.manifest import digest_of
from patchmill.train.settings import Settings

RUN, WEIGHTS = "run_fingerprint", "weights_fingerprint"
UNCOUNTED = "steps", "epochs", "blend"
"""The length may grow. A setting that came later would change the fingerprints of earlier runs."""


def fingerprints_of(run: Path, settings: Settings, corpus: str, weights: Mapping[str, Any]) -> dict[str, str]:
    """The run's stays the same through all its checkpoints, also after --extend, and when its folder is moved.

    Two runs may differ only in their length, so the folder's name counts too.
    """
    folder = (run.parent if run.is_file() else run).resolve()
    lasting = {name: value for name, value in asdict(settings).items() if name not in UNCOUNTED}
    return {RUN: digest_of([folder.name, corpus, lasting]), WEIGHTS: weights_fingerprint(weights)}


def weights_fingerprint(weights: Mapping[str, Any]) -> str:
    digest = xxhash.xxh3_64()
    for values in weights.values():
        if isinstance(values, Tensor):
            digest.update(values.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
