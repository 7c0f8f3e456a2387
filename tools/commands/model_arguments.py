"""The arguments that the commands which use a trained model have in common."""

import argparse
from pathlib import Path

from patchmill.train.settings import add_flags


def add_model_arguments(parser: argparse.ArgumentParser, precision: bool = True) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or a checkpoint file")
    parser.add_argument("--checkpoint", choices=["best", "last"], default="best", help="(default: best)")
    about = "the network that the run was trained with, if it is your own: a checkpoint never runs code"
    parser.add_argument("--network", metavar="FILE.py:NAME", help=about)
    add_flags(parser, ["device", *["precision"] * precision, "kernels", "threads"])
