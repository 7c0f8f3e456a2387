"""Whether `describe` gives a photo the same descriptors on this device as on the CPU."""

import time

import numpy as np
import torch
import torch.nn.functional as F

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.reading import Corpus
from patchmill.tools.bench.card.runs import train_on
from patchmill.tools.bench.card.speed import LEAST_SIMILARITY
from patchmill.tools.bench.card.trial import SMALL_NETWORKS, Findings, Skip, Trial, unless
from patchmill.tools.synth.blobs import RADII
from patchmill.train.settings import Placement

SHAPE = 768, 1024


def describing(trial: Trial) -> Findings:
    try:
        from patchmill.features.describing import PhotoModel
        from patchmill.ingest.photos.reading import Photo
    except PatchmillError as error:  # they need an extra
        yield Skip(str(error))
        return
    texture = torch.rand(1, 1, 96, 128, generator=torch.Generator().manual_seed(0))
    pixels = F.interpolate(255 * texture, SHAPE, mode="bicubic").clamp(0, 255).byte()
    photo, radii = Photo.of(pixels[0, 0].numpy()), Corpus(trial.corpus).radii or RADII
    for preset in SMALL_NETWORKS:
        run = trial.scratch / f"describing-{preset}"
        train_on(trial, run, trial.flags(preset, steps=30, validate_every=0))  # BatchNorm's statistics settle
        on_cpu = PhotoModel.open(run, radii, Placement(device="cpu"), "last", None)
        model = PhotoModel.open(run, radii, Placement(device=trial.device), "last", None)
        keypoints = model.detect(photo, 50 if trial.small else 2000, max(SHAPE))
        model.describe(photo, keypoints[1:])  # another count, as another photo would have
        began = time.perf_counter()
        found = model.describe(photo, keypoints)
        figures = {"keypoints": len(keypoints), "describe_ms": 1e3 * (time.perf_counter() - began)}
        similarity = float(np.vecdot(found, on_cpu.describe(photo, keypoints)).min())
        yield {preset: figures | {"least_similarity_to_cpu": similarity}}
        yield from unless(similarity >= LEAST_SIMILARITY, f"{preset}: its descriptors are not the CPU's")
