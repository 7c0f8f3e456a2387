"""The arguments that the commands which use a trained model have in common."""

import argparse
from pathlib import Path

from patchmill.train.settings import add_flags

OWN_NETWORK = "the network that the run was trained with, if it is your own: a checkpoint never runs code"


def similarity(text: str) -> float:
    if not -1 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from -1 to 1")
    return float(text)


def add_model_arguments(parser: argparse.ArgumentParser, precision: bool = True, onnx: bool = False) -> None:
    about = f"a run's folder{', an exported model,' if onnx else ','} or a checkpoint file"
    parser.add_argument("run", type=Path, metavar="RUN", help=about)
    parser.add_argument("--checkpoint", choices=["best", "last"], default="best", help="(default: best)")
    parser.add_argument("--network", metavar="FILE.py:NAME", help=OWN_NETWORK)
    add_flags(parser, ["device", *["precision"] * precision, "kernels", "threads"])


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "a run's folder, a checkpoint, any ONNX model of patches, or a .npy of descriptors in embed's order"
    add("models", type=Path, nargs="+", metavar="MODEL", help=f"{about}; the others are compared with the first")
    add("--checkpoint", choices=["best", "last"], default="best", help="(default: best)")
    add("--network", dest="networks", action="append", default=[], metavar="FILE.py:NAME", help=OWN_NETWORK)
    add("--split", help="(default: val, or the identities that the run held out)")
    add("--threshold", type=similarity, metavar="X", help="also give the recall and the false accepts at this one")
    add_flags(parser, ["device", "precision", "kernels", "threads"])
