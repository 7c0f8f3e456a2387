"""How soon `compact` reaches a top-1, beside `best` at a size that suits a CPU."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.devices import device_name
from patchmill.train import score, train
from patchmill.train.engine import start_device
from patchmill.train.settings import PRESETS, from_values

BASELINE, CANDIDATE = ("best", "cpu"), ("compact", "small")
LENGTHS = 1 / 6, 1 / 4, 1 / 3, 5 / 12, 1 / 2, 2 / 3, 1, 2, 5
"""Of the candidate's runs, in those of the baseline. The learning rate falls to 0, so each length is a fresh run."""


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {
        name: value for name, value in vars(arguments).items() if name in ("device", "precision", "threads", "seed")
    }
    corpus, device = Corpus(arguments.corpus), start_device(from_values(given)[1])
    steps = vars(arguments).get("steps", PRESETS["cpu"]["steps"])

    def run(presets: tuple[str, str], steps: int) -> dict[str, float]:
        """The whole of `train`, with one validation at its end; then the whole validation set's top-1."""
        with tempfile.TemporaryDirectory(prefix="patchmill-bench-") as scratch:
            began = time.perf_counter()
            model = train(corpus, Path(scratch), preset=presets, steps=steps, validate_every=steps, **given)
            seconds = time.perf_counter() - began
        return {"steps": steps, "seconds": seconds, "top1": score(model.to(device), corpus)["top1"]}

    run(CANDIDATE, 1)  # so that neither pays for imports
    baseline = run(BASELINE, steps)
    target = baseline["top1"] if arguments.top1 is None else arguments.top1
    results = {"device": device_name(device), "threads": torch.get_num_threads(), "top1": target, "best_cpu": baseline}
    for length in sorted({max(1, round(share * steps)) for share in LENGTHS}):
        results["compact"] = found = run(CANDIDATE, length)
        if found["top1"] >= target:
            return results | {"compact_is_sooner_by": baseline["seconds"] / found["seconds"]}
    return results | {"not_reached": f"compact did not reach it in {length:,} steps"}
