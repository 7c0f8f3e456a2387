"""Train a patch descriptor: from files to shards to batches on the GPU to a model."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from patchmill.ingest.base import entry

# Each module has `add_arguments(parser)`, and its docstring's first line is its help. Importing one imports no torch.
COMMANDS = {
    "demo": "patchmill.tools.demo_command",
    "synth": "patchmill.tools.synth_command",
    "ingest": "patchmill.ingest.command",
    "inspect": "patchmill.tools.inspect_command",
    "verify": "patchmill.tools.verify_command",
    "prune": "patchmill.tools.prune_command",
    "show": "patchmill.tools.show_command",
    "train": "patchmill.train.command",
    "eval": "patchmill.tools.eval_command",
    "embed": "patchmill.tools.embed_command",
    "export": "patchmill.tools.export_command",
    "report": "patchmill.tools.report_command",
    "bench": "patchmill.tools.bench.command",
    "doctor": "patchmill.tools.doctor_command",
}


def build_parser() -> argparse.ArgumentParser:
    parser = entry.new_parser("patchmill", __doc__)
    parser.add_argument("--version", action="version", version=f"patchmill {version('patchmill')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module_name in COMMANDS.items():
        module = import_module(module_name)
        about = module.__doc__ or ""
        module.add_arguments(
            commands.add_parser(name, help=about.partition("\n")[0], description=about, allow_abbrev=False)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return entry.run(build_parser(), argv)
