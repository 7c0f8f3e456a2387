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
from patchmill.train.settings import (
    FIELDS,
    PRESETS,
    Placement,
    Settings,
    add_flags,
    check_values,
    merged,
    read_config,
    seconds_in,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help="a corpus's folder or URL")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run's folder")
    parser.add_argument(
        "--preset",
        choices=PRESETS,
        action="append",
        default=[],
        help="tiny, compact and precise are for log-polar patches, and cartesian is for ordinary ones. Presets "
        "combine: add --preset small for a batch that suits a CPU (default: photos or photos-cartesian for a corpus "
        "from cut, and otherwise recipe, whose values are the defaults below)",
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="F.toml",
        help="a file with these flags as keys; it overrides the presets, and flags override it",
    )
    parser.add_argument("--verbose", action="store_true", help="log each phase of the start, its time and its choices")
    for kind in Settings, Placement:
        add_flags(parser.add_argument_group(kind.__doc__), (setting.name for setting in fields(kind)))
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> int:
    flags = {name: value for name, value in vars(arguments).items() if name in FIELDS}
    check_values(flags)
    given = merged(read_config(arguments.config) if arguments.config else {}, flags)
    placement = Placement.among(given)
    launch = Launch.of(os.environ)
    if launch.rank > 0:
        log.setLevel(logging.ERROR)  # rank 0 speaks for all
    elif arguments.verbose:
        log.setLevel(logging.DEBUG)
    prefix = f"rank {launch.rank}: " if launch.size > 1 else ""
    with (
        Stopper(seconds_in(placement.time_limit)) as stopper,
        Watchdog(placement.stall_seconds, placement.stall_timeout, prefix),
    ):
        with phase("importing torch"):
            from patchmill.train.start import run_training
        try:
            ending = run_training(arguments.corpus, arguments.out, arguments.preset, given, placement, stopper, launch)
        except RunError as error:
            print(f"error: {error}", file=sys.stderr)
            return error.status
    if launch.rank == 0:
        print(f"{arguments.out}: {ending}")
    return Status.STOPPED if ending.stopped_by else 0
