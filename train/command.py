"""Train a descriptor on a corpus. Running the same command again resumes."""

import argparse
from dataclasses import fields
from pathlib import Path

from patchmill.train.settings import PRESETS, Placement, Settings, add_flags, layered, read_config
from patchmill.train.watchdog import Watchdog


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run's folder")
    parser.add_argument("--preset", choices=PRESETS, default="recipe", help="cpu is a narrow network on a small batch")
    parser.add_argument(
        "--config", type=Path, metavar="F.toml", help="settings that override the preset; flags override both"
    )
    for kind in Settings, Placement:
        add_flags(parser.add_argument_group(kind.__doc__), (setting.name for setting in fields(kind)))
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> int:
    config = read_config(arguments.config) if arguments.config else {}
    settings, placement = layered(PRESETS[arguments.preset], config, vars(arguments))
    with Watchdog(placement.stall_seconds) as watchdog:
        with watchdog.phase("importing torch"):
            from patchmill.train.loop import train
        ending = train(arguments.corpus, arguments.out, settings, placement, watchdog)
    if ending.stopped_by is not None:
        print(
            f"{arguments.out}: stopped by {ending.stopped_by.name} after step {ending.step:,}; the same command resumes"
        )
        return 128 + ending.stopped_by
    print(f"{arguments.out}: {ending.step:,} steps" + (f"; best validation {ending.best}" if ending.best else ""))
    return 0
