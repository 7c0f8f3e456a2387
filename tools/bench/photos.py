"""`bench photos`: detecting and describing a photo's keypoints, beside OpenCV's SIFT and a whole-image file."""

import argparse
from functools import partial
from typing import Any

from patchmill.features import describe, open_model
from patchmill.features.onnx_model import extract, open_whole_image
from patchmill.ingest.photos.detector import reduced, use_threads
from patchmill.ingest.photos.reading import Photo, photos_in
from patchmill.ingest.photos.sift import new_sift
from patchmill.tools.bench.harness import Work, median_ms

KEYPOINTS = 2048


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    file = next(iter(photos_in(arguments.photo).values()))
    image = reduced(Photo.read(file).pixels)
    model = open_model(arguments.model, device="cpu", threads=arguments.threads)
    use_threads(model.threads)
    ours = partial(describe, model, image, max_keypoints=KEYPOINTS)
    theirs = partial(new_sift(KEYPOINTS).detectAndCompute, image, None)
    works: dict[str, Work] = {"ours": ours, "theirs": theirs}
    if arguments.whole_image:
        whole = partial(extract, open_whole_image(arguments.whole_image, model.threads), image, KEYPOINTS)
        works["whole"] = whole
    ms = median_ms(works, arguments.rounds)
    results = {
        "model": model.name,
        "threads": model.threads,
        "describe": {
            "size": f"{image.shape[1]}×{image.shape[0]}",
            "keypoints": len(ours()[0]),
            "sift_keypoints": len(theirs()[0]),
            "ms": ms["ours"],
            "sift_ms": ms["theirs"],
            "times_sift": ms["ours"] / ms["theirs"],
        },
    }
    if arguments.whole_image:
        times = ms["whole"] / ms["ours"]
        results["whole_image"] = {"keypoints": len(whole()[0]), "ms": ms["whole"], "times_describe": times}
    return results
