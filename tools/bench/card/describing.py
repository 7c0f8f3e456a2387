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

SHAPE = 768, 1024


def describing(trial: Trial) -> Findings:
    try:
        from patchmill.features.describing import describe
        from patchmill.features.opening import open_model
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
        on_cpu = open_model(run, checkpoint="last", device="cpu")
        model = open_model(run, checkpoint="last", device=trial.device)
        keypoints, _ = describe(model, photo, max_keypoints=50 if trial.small else 2000, radii=radii)
        describe(model, photo, keypoints[1:], radii=radii)  # another count, as another photo would have
        began = time.perf_counter()
        _, found = describe(model, photo, keypoints, radii=radii)
        figures = {"keypoints": len(keypoints), "describe_ms": 1e3 * (time.perf_counter() - began)}
        similarity = float(np.vecdot(found, describe(on_cpu, photo, keypoints, radii=radii)[1]).min())
        yield {preset: figures | {"least_similarity_to_cpu": similarity}}
        yield from unless(similarity >= LEAST_SIMILARITY, f"{preset}: its descriptors are not the CPU's")
