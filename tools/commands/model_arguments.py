"""The arguments that the commands which use a trained model have in common."""

import argparse
from pathlib import Path

from patchmill.train.settings import add_flags


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or a checkpoint file")
    parser.add_argument("--checkpoint", choices=["best", "last"], default="best", help="(default: best)")
    add_flags(parser, ["device", "precision", "kernels", "threads"])
