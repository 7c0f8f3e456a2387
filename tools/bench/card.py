"""`bench card`: each part runs in a process of its own, with a time limit, and is printed as soon as it ends.

This process imports no torch, so it holds no GPU. The parts themselves are in `parts.py`.
"""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from time import monotonic
from typing import Any

from patchmill.ingest.base.handing_on import without_folders
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.wording import outline
from patchmill.tools.bench.harness import scratch_folder
from patchmill.tools.bench.trial import Failure, Findings, Trial
from patchmill.train.job.isolation import IsolatedError, OutOfTimeError, isolated
from patchmill.train.settings import add_flags

MINUTES = 8
PARTS_MODULE = f"{__package__}.parts"
MOST_SECONDS = {
    "set_up": 90,
    "self_check": 150,
    "training": 120,
    "learning": 60,
    "resuming": 90,
    "batches": 60,
    "memory": 60,
    "first_step": 45,
    "inference": 60,
    "describing": 60,
    "recipe_step": 240,
    "tiny_step": 180,
    "compact_step": 180,
}
"""The parts in order, each with the time after which it has hung. `--minutes` stretches these."""
COMPILING = "recipe_step", "tiny_step", "compact_step"
"""Compiling is the hardest to foresee, so these come last, and do not fail for want of time."""
LEAST_SECONDS = 20
"""What a part must leave for each part after it."""
CLOSING_SECONDS = 5

Result = dict[str, Any]


def minutes(text: str) -> float:
    if not 1 <= float(text) <= 10**4:
        raise argparse.ArgumentTypeError("must be from 1 to 10000")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, names = parser.add_argument, list(MOST_SECONDS)[1:]
    about = f"run only these parts, from {', '.join(names)} (default: all)"
    add("--only", nargs="+", choices=names, default=names, metavar="PART", help=about)
    add("--minutes", type=minutes, default=MINUTES, metavar="N", help=f"the time for all parts (default: {MINUTES})")
    add("--small", action="store_true", help="run every part on a few patches, as is always done on a CPU")
    add_flags(parser, ["device"])
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> int:
    began = monotonic()
    names = [name for name in MOST_SECONDS if name == "set_up" or name in arguments.only]
    parts_with: dict[str, list[str]] = {}
    with scratch_folder() as scratch:
        trial = Trial(scratch, vars(arguments).get("device", "auto"), arguments.small)
        for name, result in _run_parts(trial, names, arguments.minutes):
            if arguments.json:  # one object in the end, with a line for each part
                finite = json.loads(json.dumps(result), parse_constant=lambda _: None)  # a failing GPU may give NaN
                print("," if parts_with else '{"parts": {', f'"{name}":', json.dumps(finite), flush=True)
            else:
                print(outline({name: result}), flush=True)
            parts_with.setdefault(result["status"], []).append(name)
    status, seconds = "fail" if "fail" in parts_with else "pass", monotonic() - began
    if arguments.json:
        print(f'}}, "status": "{status}", "seconds": {seconds}}}')
    else:
        summary = {status: ", ".join(parts) for status, parts in parts_with.items()}
        print("", outline(summary | {"seconds": round(seconds)}), sep="\n")
    return int(status == "fail")


def _run_parts(trial: Trial, names: Sequence[str], minutes: float) -> Iterator[tuple[str, Result]]:
    deadline, stretch = monotonic() + 60 * minutes - CLOSING_SECONDS, minutes / MINUTES
    for number, name in enumerate(names, 1):
        unclaimed = deadline - monotonic() - stretch * LEAST_SECONDS * (len(names) - number)
        seconds = max(0, min(unclaimed, stretch * MOST_SECONDS[name]))
        log.info(f"part {number} of {len(names)}: {name}, in at most {seconds:.0f} s")
        result = _run_part(name, trial, seconds)
        yield name, result
        if name == "set_up":
            if result["status"] == "fail":  # there is no device, or no corpus, to go on with
                return
            trial = replace(trial, **{fact: result[fact] for fact in ("device", "small", "fast_path", "size")})


def _run_part(name: str, trial: Trial, seconds: float) -> Result:
    began, status = monotonic(), "pass"
    figures: Result = {}
    failures: list[str] = []
    gaps: list[str] = []
    try:
        for finding in isolated(_findings, PARTS_MODULE, name, trial, seconds=seconds):
            if isinstance(finding, dict):
                figures |= finding
            elif isinstance(finding, Failure):
                failures.append(finding.reason)
            else:
                gaps.append(finding.reason)
    except OutOfTimeError as error:
        gaps.append(f"it {error}; --minutes gives a slow GPU longer, and --only runs this part alone")
        status = "incomplete" if name in COMPILING else "fail"
    except IsolatedError as error:
        failures.append(f"it {error}")
    if failures:
        status = "fail"
    elif status == "pass" and not figures:
        status = "skipped"
    result: Result = {"status": status, "seconds": monotonic() - began}
    if failures or gaps:
        result["why"] = without_folders("; ".join(failures + gaps), trial.scratch)
    return result | figures


def _findings(module: str, name: str, trial: Trial) -> Findings:
    """This runs in the part's process. Caches start empty, so that the same is checked and timed on every run."""
    os.environ["PATCHMILL_CACHE"] = str(trial.scratch / "cache")
    for variable in "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR":
        os.environ.pop(variable, None)
    yield from getattr(import_module(module), name)(trial)
