"""Delete the shards that appends have replaced.

A run that started before those appends can then neither resume, nor be scored on identities that it held out of train.
`patchmill inspect` says how much would be freed.
"""

import argparse

from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.build.workspace import prune
from patchmill.ingest.remote.url import place_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", type=place_of, metavar="CORPUS", help="the corpus's folder")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    freed = prune(arguments.corpus)
    print(f"{arguments.corpus}: {f'freed {format_bytes(freed)}' if freed else 'nothing to prune'}")
