"""Describing a photo beside OpenCV's SIFT, and `cut` beside the detection that it cannot do without."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from patchmill.features import describe
from patchmill.ingest.base.threads import default_workers, ordered_map
from patchmill.ingest.corpus.manifest import Manifest
from patchmill.ingest.photos.detector import new_sift, reduced
from patchmill.ingest.photos.reading import Photo, photos_in
from patchmill.ingest.photos.scenes.planar import WARPS
from patchmill.pipeline.devices import HOST
from patchmill.tools.bench.processes import cost_of
from patchmill.tools.commands.cut import RADII, SHAPE
from patchmill.train.clock import Clock
from patchmill.train.engine import start_device
from patchmill.train.network.folding import fold
from patchmill.train.network.making import new_network
from patchmill.train.settings import PRESETS, Placement, layered

KEYPOINTS = 2000


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    files = list(photos_in(arguments.photos).values())
    start_device(Placement(device="cpu"))
    results: dict[str, Any] = {"threads": torch.get_num_threads(), "workers": default_workers()}
    results["describe"] = _describing(arguments.photo or files[0], arguments.rounds)
    with tempfile.TemporaryDirectory(prefix="patchmill-bench-") as scratch:
        cutting, detection = _cutting(files, 1, Path(scratch, "once")), _detection_seconds(files)
        beside = {"images": len(files) * (1 + WARPS), "detection_seconds": detection}
        results["cut"] = cutting | beside | {"times_detection": cutting["seconds"] / detection}
        if arguments.copies > 1:
            results["cut_of_copies"] = _cutting(files, arguments.copies, Path(scratch, "copies"))
    return results


def _describing(file: Path, rounds: int) -> dict[str, Any]:
    """With an untrained `compact`. Both sides detect, and they take turns."""
    image, net = reduced(Photo.read(file).pixels), fold(new_network(layered(PRESETS["compact"])[0], 1, SHAPE))

    def ours() -> int:
        return len(describe(net, image, max_keypoints=KEYPOINTS, radii=RADII["log-polar"])[0])

    def theirs() -> object:
        return new_sift(KEYPOINTS).detectAndCompute(image, None)

    clock, count, _ = Clock(HOST, 1), ours(), theirs()
    times = [(clock.round_ms(ours, 1), clock.round_ms(theirs, 1)) for _ in range(rounds)]
    ms, sift_ms = map(statistics.median, zip(*times, strict=True))
    size = "×".join(map(str, image.shape[::-1]))
    return {"size": size, "keypoints": count, "ms": ms, "sift_ms": sift_ms, "times_sift": ms / sift_ms}


def _cutting(files: list[Path], copies: int, folder: Path) -> dict[str, Any]:
    """A whole process. Bytes after a photo's end make each copy another photo, with other warps."""
    (photos := folder / "photos").mkdir(parents=True)
    for number, file in enumerate(files * copies):
        (photos / f"{number}{file.suffix}").write_bytes(file.read_bytes() + bytes(number // len(files)))
    cost = cost_of("patchmill.tools", "cut", photos, "--out", folder / "corpus")
    counts = {"photos": len(files) * copies, **Manifest.of_corpus(folder / "corpus").counts()}
    return counts | {"seconds": cost.seconds, "peak_private_mb": cost.peak_private_bytes / 1e6}


def _detection_seconds(files: list[Path]) -> float:
    def detect(file: Path) -> list[int]:
        image = reduced(Photo.read(file).pixels)
        return [len(new_sift().detect(image)) for _ in range(1 + WARPS)]

    began = time.perf_counter()
    list(ordered_map(detect, files, default_workers()))
    return time.perf_counter() - began
