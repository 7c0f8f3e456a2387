"""Delete the shards that appends have replaced, except those that unfinished runs need.

A finished run that started before those appends needs them to be scored on the identities that it held out of train,
so score it first.
`patchmill inspect` says how much would be freed.
"""

import argparse

from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.base.url import place_of
from patchmill.ingest.corpus.runs import prune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", type=place_of, metavar="CORPUS", help="the corpus's folder")
    parser.add_argument(
        "--force",
        action="store_true",
        help="also delete those that unfinished runs need; such runs can no longer resume",
    )
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    freed = prune(arguments.corpus, force=arguments.force)
    outcome = f"freed {format_bytes(freed)}" if freed else "nothing to prune"
    print(f"{arguments.corpus}: {outcome}")
