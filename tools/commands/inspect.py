"""Look inside a corpus, or inside a source before ingesting it.

For a corpus, it prints the splits, sizes and precision, and lists what will harm training, such as duplicate patches.
For a source, it prints the arrays in it and how `ingest` would read them. It writes nothing.
"""

import argparse

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.url import place_of
from patchmill.ingest.base.wording import print_report
from patchmill.ingest.command import add_read_arguments, read_options
from patchmill.ingest.corpus.manifest import is_corpus
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.sources.source import ReadOptions
from patchmill.tools.inspect.corpus import corpus_lines, corpus_report
from patchmill.tools.inspect.source import source_lines, source_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", type=place_of, metavar="CORPUS|SOURCE", help="a corpus's folder or URL, or a source's path"
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    add_read_arguments(parser)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    path, options = arguments.path, read_options(arguments)
    if is_corpus(path):
        if options != ReadOptions():
            raise PatchmillError(f"{path} is a corpus, so leave out the flags that say how to read a source")
        print_report(corpus_report(Corpus(path)), corpus_lines, as_json=arguments.json)
        return
    report = source_report(path, options)
    print_report(report, source_lines, as_json=arguments.json)
    if not report["ok"]:
        raise PatchmillError(report["refusal"])
