"""Put this machine's GPU to the test, or time a training step, inference, describing a photo, or ingest."""

import argparse
import json
from importlib import import_module
from pathlib import Path

from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.model_names import PRETRAINED
from patchmill.ingest.base.url import place_of
from patchmill.ingest.base.wording import outline
from patchmill.tools.bench import card
from patchmill.tools.bench.harness import machine
from patchmill.train.settings import PRESETS, add_flags

BENCHMARKS = {
    "card": "check that training is right on this GPU, and time it; exits with 1 if a part fails",
    "step": "time a whole training step, beside the same step in eager PyTorch and under torch.compile",
    "inference": "time each preset's exported file in ONNX Runtime, beside the first one's",
    "photos": "time detecting and describing a photo's keypoints on the CPU, beside OpenCV's SIFT",
    "ingest": "time the ingest of a made-up file from a cold disk, beside the disk's own speed",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    parsers = {}
    for name, about in BENCHMARKS.items():
        parsers[name] = benchmarks.add_parser(name, help=about, description=about, allow_abbrev=False)
        parsers[name].add_argument("--json", action="store_true", help="print the results as JSON")
        parsers[name].set_defaults(command=command, benchmark=name)
    for name in "step", "inference", "photos":
        about = "the timed rounds, of which the median counts (default: 7)"
        parsers[name].add_argument("--rounds", type=at_least(1), default=7, metavar="N", help=about)
    card.add_arguments(parsers["card"])
    _add_step_arguments(parsers["step"])
    _add_inference_arguments(parsers["inference"])
    _add_photos_arguments(parsers["photos"])
    _add_ingest_arguments(parsers["ingest"])


def command(arguments: argparse.Namespace) -> None:
    results = machine() | import_module(f"{__package__}.{arguments.benchmark}").measure(arguments)
    print(json.dumps(results) if arguments.json else outline(results))


def _add_step_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", nargs="?", type=place_of, metavar="CORPUS", help="the corpus to draw from (default: a synthetic one)")
    about = "as for `patchmill train` (default: recipe on a GPU; tiny and small on a CPU)"
    add("--preset", choices=PRESETS, action="append", default=[], help=about)
    about = "the other --kernels to time (default: both on a GPU; reference, which is eager PyTorch, on a CPU)"
    add("--baselines", nargs="*", choices=["reference", "compiled"], help=about)
    add_flags(parser, ["identities", "views", "confusers", "width", "device", "precision", "kernels", "threads"])
    add_flags(parser, ["store", "decoder", "recompute", "deterministic"])


def _add_inference_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    usual = ["blobboards", "recipe", "precise", "compact", "tiny"]
    about = f"the networks to time (default: {' '.join(usual)})"
    add("--presets", nargs="+", choices=PRESETS, default=usual, metavar="NAME", help=about)
    add("--batch", type=at_least(1), default=64, metavar="N", help="the patches in one call (default: 64)")
    add("--precision", choices=["fp32", "fp16"], default="fp32", help="that of the exported files (default: fp32)")
    add_flags(parser, ["device", "threads"])


def _add_photos_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("photo", type=Path, metavar="PHOTO", help="a photo, or a folder for its first photo")
    add("--model", default=PRETRAINED, metavar="MODEL", help=f"the model to time (default: {PRETRAINED})")
    add("--whole-image", type=Path, metavar="FILE.onnx", help="also time this file of `export --whole-image`")
    about = "the threads of every side (default: the job's cores)"
    add("--threads", type=at_least(1), metavar="N", help=about)


def _add_ingest_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gigabytes", type=float, default=6.0, metavar="GB", help="the size of the HDF5 file (default: 6)")
    add("--views", type=at_least(1), default=64, metavar="N", help="the views of each identity (default: 64)")
    about = "a patch's side in pixels; a small one gives a large corpus's count of patches in few bytes (default: 64)"
    add("--side", type=at_least(2), default=64, metavar="N", help=about)
    add("--folder", type=Path, metavar="DIR", help="a folder on the disk to measure (default: the temporary folder)")
    about = "instead, ingest .tracks files of N and of 10 N patches, beside plain h5py reading them (default N: 40000)"
    add("--tracks", type=at_least(1), nargs="?", const=40_000, metavar="N", help=about)
