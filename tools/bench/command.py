"""Put this machine's GPU to the test, or measure a step, learning, inference, photos, the loader or ingest."""

import argparse
import json
from importlib import import_module
from pathlib import Path

from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.environment import byte_size
from patchmill.ingest.base.url import place_of
from patchmill.ingest.base.wording import outline
from patchmill.tools.bench import ingest as ingest_speed
from patchmill.tools.bench.card import command as card
from patchmill.train.settings import PRESETS, add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)

    def add(name: str, module: str, about: str) -> argparse.ArgumentParser:
        benchmark = benchmarks.add_parser(name, help=about, description=about, allow_abbrev=False)
        benchmark.add_argument("--json", action="store_true")
        benchmark.set_defaults(command=command, module=f"{__package__}.{module}")
        return benchmark

    card.add_arguments(
        add(
            "card",
            "card.command",
            "the acceptance run: whether training is right on this GPU, and how fast; exits 1 if not",
        )
    )
    step = add(
        "step",
        "step.speed",
        "a whole step beside PyTorch's: its memory, its kernels, its floor and the time to the first",
    )
    loader = add(
        "loader", "loader.speed", "the wait for data, assembly beside stock readers, and streaming from a cold disk"
    )
    for benchmark in step, loader:
        benchmark.add_argument(
            "corpus", nargs="?", type=place_of, metavar="CORPUS", help="(default: a small synthetic one)"
        )
        benchmark.add_argument("--rounds", type=at_least(1), default=5, metavar="N", help="timed rounds (default: 5)")
        add_flags(benchmark, ["identities", "views", "confusers", "width", "device", "precision", "kernels", "threads"])
    about = "of the corpus to stream, where none is given; the batch grows with it, to the whole at 16GB (default: 2GB)"
    loader.add_argument("--streamed-size", type=byte_size, default="2GB", metavar="SIZE", help=about)
    add_flags(step, ["store", "decoder", "recompute", "deterministic"])
    step.add_argument("--preset", choices=PRESETS, default="recipe", help="laid over the device's own")
    step.add_argument(
        "--baselines",
        nargs="*",
        choices=["stock", "tuned", "compiled"],
        help="the ways of PyTorch to time too (default: all on a GPU; on a CPU, stock and tuned)",
    )
    step.add_argument(
        "--start-up", action=argparse.BooleanOptionalAction, default=True, help="time fresh processes too"
    )
    inference = add("inference", "inference", "each preset's exported file in ONNX Runtime, beside the first one's")
    usual = ["blobboards", "recipe", "precise", "compact", "tiny"]
    about = f"(default: {' '.join(usual)})"
    inference.add_argument("--presets", nargs="+", choices=PRESETS, default=usual, metavar="NAME", help=about)
    inference.add_argument("--batch", type=at_least(1), default=64, metavar="N", help="(default: 64)")
    inference.add_argument("--precision", choices=["fp32", "fp16"], default="fp32", help="(default: fp32)")
    inference.add_argument("--rounds", type=at_least(1), default=7, metavar="N", help="timed rounds (default: 7)")
    add_flags(inference, ["device", "threads"])
    learning = add("learning", "learning", "how soon --preset compact reaches the top-1 of --preset best --preset cpu")
    learning.add_argument("corpus", type=place_of, metavar="CORPUS")
    learning.add_argument("--top1", type=float, metavar="X", help="the score to reach instead, such as 0.95")
    add_flags(learning, ["steps", "seed", "device", "precision", "threads"])
    photos = add("photos", "photos", "describe beside OpenCV's SIFT, and cut beside its detection alone")
    photos.add_argument("photos", type=Path, metavar="PHOTOS", help="a folder of plain photos, to cut")
    photos.add_argument("--photo", type=Path, metavar="FILE", help="the one to describe (default: the first)")
    photos.add_argument("--rounds", type=at_least(1), default=7, metavar="N", help="of describing (default: 7)")
    photos.add_argument("--copies", type=at_least(1), default=1, metavar="N", help="also cut N times as many")
    ingest_speed.add_arguments(
        add("ingest", "ingest", "ingest of a shuffled file from a cold disk, beside the disk's own speed")
    )


def command(arguments: argparse.Namespace) -> None:
    results = import_module(arguments.module).measure(arguments)
    print(json.dumps(results) if arguments.json else outline(results))
