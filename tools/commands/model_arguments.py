"""The arguments that the commands which use a model have in common."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from patchmill.ingest.sources.image_files import has_image_suffix
from patchmill.train.settings import Placement, add_flags

PLACEMENT = "device", "precision", "kernels", "threads"
OWN_NETWORK = "the network that the run was trained with, if it is your own: a checkpoint never runs code"


def similarity(text: str) -> float:
    if not -1 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from -1 to 1")
    return float(text)


def model_path(text: str) -> Path:
    """If the model is left out, the first photos take its place, and argparse would miss those."""
    path = Path(text)
    files = path.rglob("*") if path.is_dir() and not any(path.glob("*.pt")) else [path]
    if any(has_image_suffix(file.name) and file.is_file() for file in files):
        raise argparse.ArgumentTypeError(f"it is missing before {text}; give `pretrained`, a run or an ONNX file first")
    return path


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    about = "which checkpoint of a run's folder to use (default: best)"
    parser.add_argument("--checkpoint", choices=["best", "last"], default="best", help=about)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    about = "`pretrained`, a run's folder, a checkpoint, an ONNX file, or `rootsift` for the baseline"
    parser.add_argument("model", type=model_path, metavar="MODEL", help=about)
    add_checkpoint(parser)
    parser.add_argument("--network", metavar="FILE.py:NAME", help=OWN_NETWORK)
    add_flags(parser, PLACEMENT)


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = (
        "`pretrained`, a run's folder, a checkpoint, any ONNX model of patches, a .npy of descriptors in embed's "
        "order, or the baselines `rootsift` and `pixels`; the others are compared with the first"
    )
    add("models", type=Path, nargs="+", metavar="MODEL", help=about)
    add_checkpoint(parser)
    about = f"{OWN_NETWORK}; give it once for each such network"
    add("--network", action="append", default=[], metavar="FILE.py:NAME", help=about)
    add("--split", help="the split to score (default: val, or else the identities that the run held out)")
    about = "also give the recall and the false accepts at this similarity"
    add("--threshold", type=similarity, metavar="X", help=about)
    add_flags(parser, PLACEMENT)


def placement_of(arguments: argparse.Namespace) -> Placement:
    return Placement.among(vars(arguments))


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `open_model`."""
    return {"checkpoint": arguments.checkpoint, "network": arguments.network, **asdict(placement_of(arguments))}
