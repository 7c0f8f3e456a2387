"""`patchmill bench card`: each part's result is written as it comes, so a run that is cut short leaves those before."""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

from patchmill.ingest.base.wording import outline
from patchmill.tools.bench.card.parts import MINUTES, PARTS
from patchmill.tools.bench.card.runner import FAIL, INCOMPLETE, PASS, SKIPPED, run_parts
from patchmill.tools.bench.card.trial import Trial
from patchmill.train.settings import add_flags


def minutes(text: str) -> float:
    if not 1 <= float(text) <= 10**4:
        raise argparse.ArgumentTypeError("must be from 1 to 10000")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, names = parser.add_argument, [part.name for part in PARTS]
    add("--only", nargs="+", choices=names, default=names, metavar="PART", help=f"any of {', '.join(names)}")
    add("--minutes", type=minutes, default=MINUTES, metavar="N", help=f"the time for all parts (default: {MINUTES})")
    add("--small", action="store_true", help="a few patches and steps, as a CPU gets unasked")
    add_flags(parser, ["device"])
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> int:
    began, parts = time.monotonic(), [part for part in PARTS if part.name in arguments.only]
    names: dict[str, list[str]] = {PASS: [], FAIL: [], SKIPPED: [], INCOMPLETE: []}
    with tempfile.TemporaryDirectory(prefix="patchmill-bench-") as scratch:
        trial = Trial(Path(scratch), vars(arguments).get("device", "auto"), arguments.small)
        for number, (name, result) in enumerate(run_parts(trial, parts, arguments.minutes)):
            names[result["status"]].append(name)
            if arguments.json:  # one object in the end, and a line of it for each part
                print("," if number else '{"parts": {', f'"{name}":', json.dumps(_finite(result)), flush=True)
            else:
                title = f"{name.replace('_', ' ')}: {result['status'].replace(FAIL, 'FAIL')}"
                print(title, outline({k: v for k, v in result.items() if k != "status"}, "  "), sep="\n", flush=True)
    seconds = time.monotonic() - began
    if arguments.json:
        print(f'}}, "status": "{FAIL if names[FAIL] else PASS}", "seconds": {seconds}}}')
    else:
        failed = f" ({', '.join(names[FAIL])})" * bool(names[FAIL])
        counts = f"{len(names[PASS])} passed, {len(names[FAIL])} failed{failed}, {len(names[SKIPPED])} skipped"
        counts += f", {len(names[INCOMPLETE])} incomplete" * bool(names[INCOMPLETE])
        print(f"\n{counts}, in {seconds:.0f} s")
    return 1 if names[FAIL] else 0


def _finite(value: Any) -> Any:
    """JSON has no NaN, and a failing GPU may well give one."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
