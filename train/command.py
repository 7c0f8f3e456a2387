"""Train a descriptor on a corpus. Running the same command again resumes."""

import argparse
import logging
import os
import sys
from dataclasses import fields
from pathlib import Path

from patchmill.ingest.base.progress import log
from patchmill.train.job.launch import Launch
from patchmill.train.job.stopping import RunError, Status, Stopper
from patchmill.train.job.watchdog import Watchdog, phase
from patchmill.train.settings import PRESETS, Placement, Settings, add_flags, layered, read_config, seconds_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help="a corpus's folder or URL")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run's folder")
    parser.add_argument(
        "--preset",
        choices=PRESETS,
        action="append",
        default=[],
        help="tiny, compact or precise for log-polar patches, and cartesian for ordinary ones; add a second, small, "
        "for a batch that suits a CPU (default: recipe)",
    )
    parser.add_argument(
        "--config", type=Path, metavar="F.toml", help="settings that override the preset; flags override both"
    )
    parser.add_argument("--verbose", action="store_true", help="log each phase of the start, its time and its choices")
    for kind in Settings, Placement:
        add_flags(parser.add_argument_group(kind.__doc__), (setting.name for setting in fields(kind)))
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> int:
    config = read_config(arguments.config) if arguments.config else {}
    layers = [*(PRESETS[name] for name in arguments.preset), config, vars(arguments)]
    settings, placement = layered(*layers)
    launch = Launch.of(os.environ)
    if launch.rank > 0:
        log.setLevel(logging.ERROR)  # rank 0 speaks for all
    elif arguments.verbose:
        log.setLevel(logging.DEBUG)
    with (
        Stopper(None if placement.time_limit is None else seconds_in(placement.time_limit)) as stopper,
        Watchdog(placement.stall_seconds, placement.stall_timeout, f"rank {launch.rank}: " * (launch.size > 1)),
    ):
        with phase("importing torch"):
            from patchmill.train.run.fine_tuning import inheriting
            from patchmill.train.start import run_training
        settings = inheriting(layers, arguments.out)
        try:
            ending = run_training(
                arguments.corpus,
                arguments.out,
                settings,
                placement,
                stopper,
                launch,
                preset_named=bool(arguments.preset),
            )
        except RunError as error:
            print(f"error: {error}", file=sys.stderr)
            return error.status
    if launch.rank == 0:
        print(f"{arguments.out}: {ending}")
    return Status.STOPPED if ending.stopped_by else 0
