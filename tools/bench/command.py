"""Measure a training step, the loader or ingest on this machine."""

import argparse
import json
from importlib import import_module
from pathlib import Path
from typing import Any

from patchmill.ingest.entry import at_least
from patchmill.tools.bench import ingest_speed
from patchmill.train.settings import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)

    def add(name: str, about: str) -> argparse.ArgumentParser:
        benchmark = benchmarks.add_parser(name, help=about, description=about, allow_abbrev=False)
        benchmark.add_argument("--json", action="store_true")
        benchmark.set_defaults(command=command, module=f"{__package__}.{name}_speed")
        return benchmark

    step = add("step", "a whole step beside stock PyTorch's, its memory, the loss, and the time to the first step")
    loader = add("loader", "each store alone, and the share of a step spent waiting for it")
    for benchmark in step, loader:
        benchmark.add_argument(
            "corpus", nargs="?", type=Path, metavar="CORPUS", help="(default: a small synthetic one)"
        )
        benchmark.add_argument("--rounds", type=at_least(1), default=5, metavar="N", help="timed rounds (default: 5)")
        add_flags(benchmark, ["identities", "views", "confusers", "width", "device", "precision", "kernels"])
    add_flags(step, ["store", "deterministic"])
    step.add_argument(
        "--baseline", choices=["compiled", "eager", "none"], help="(default: compiled on a GPU, else eager)"
    )
    step.add_argument(
        "--start-up", action=argparse.BooleanOptionalAction, default=True, help="time fresh processes too"
    )
    ingest_speed.add_arguments(add("ingest", "ingest of a shuffled file from a cold disk, beside the disk's own speed"))


def command(arguments: argparse.Namespace) -> None:
    results = import_module(arguments.module).measure(arguments)
    print(json.dumps(results) if arguments.json else "\n".join(_lines(results)))


def _lines(results: dict[str, Any], indent: str = "") -> list[str]:
    lines = []
    for name, value in results.items():
        label = indent + name.replace("_", " ")
        if isinstance(value, dict):
            lines += [label, *_lines(value, indent + "  ")]
        else:
            lines.append(
                f"{label:44} {f'{value:,.{0 if value >= 1000 else 3}f}' if isinstance(value, float) else value}"
            )
    return lines
