"""Match photos with a small learnt descriptor, and train one on your own photos or patches."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.metadata import version

from patchmill.ingest.base import entry

# Each module has `add_arguments(parser)`, and its docstring's first line is its help. Importing one imports no torch.
COMMANDS = {
    "demo": "patchmill.tools.commands.demo",
    "synth": "patchmill.tools.commands.synth",
    "ingest": "patchmill.ingest.command",
    "cut": "patchmill.tools.commands.cut",
    "inspect": "patchmill.tools.commands.inspect",
    "verify": "patchmill.tools.commands.verify",
    "prune": "patchmill.tools.commands.prune",
    "show": "patchmill.tools.commands.show",
    "train": "patchmill.train.command",
    "eval": "patchmill.tools.commands.eval",
    "embed": "patchmill.tools.commands.embed",
    "describe": "patchmill.tools.commands.describe",
    "match": "patchmill.tools.commands.match",
    "draw": "patchmill.tools.commands.draw",
    "export": "patchmill.tools.commands.export",
    "report": "patchmill.tools.commands.report",
    "bench": "patchmill.tools.bench.command",
    "doctor": "patchmill.tools.commands.doctor",
}


def build_parser(names: Iterable[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = entry.new_parser("patchmill", __doc__)
    parser.add_argument("--version", action="version", version=f"patchmill {version('patchmill')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names:
        module = import_module(COMMANDS[name])
        about = module.__doc__ or ""
        module.add_arguments(
            commands.add_parser(name, help=about.partition("\n")[0], description=about, allow_abbrev=False)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    named = COMMANDS.keys() & argv[:1]  # a command loads only its own code
    return entry.run(build_parser(named or COMMANDS), argv)
