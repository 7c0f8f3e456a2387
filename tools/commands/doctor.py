"""Report this machine's GPU, libraries, limits, caches and storage, and how a run would use them."""

import argparse
import json

from patchmill.ingest.base.url import place_of
from patchmill.ingest.base.wording import outline
from patchmill.train.settings import DESIGN, add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "with a corpus, its storage is timed too, and the store and decoder are chosen for it"
    parser.add_argument("corpus", nargs="?", type=place_of, metavar="CORPUS", help=about)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    add_flags(parser, ["identities", "views", "confusers", "window", "masks", "network", *DESIGN])
    add_flags(parser, ["device", "precision", "kernels", "store", "memory", "decoder", "threads"])
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.tools.doctor import examine

    findings = examine(arguments.corpus, vars(arguments))
    print(json.dumps(findings) if arguments.json else outline(findings))
