"""Write one self-contained HTML page that compares runs and other models: scores, curves, times and mistakes."""

import argparse
from pathlib import Path

from patchmill.ingest.base.entry import add_overwrite, at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.outputs import Output, unless_signed
from patchmill.ingest.base.wording import counted
from patchmill.ingest.corpus.reading import Corpus
from patchmill.tools.commands.model_arguments import add_scoring_arguments
from patchmill.tools.inspect.unwarp import add_octaves_argument

SIGNATURE = rb'(?s)\A\s*<!doctype html>.*"Content-Security-Policy".*<title>Patchmill report: '


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scoring_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="REPORT.html", help="the page to write")
    add_overwrite(parser)
    about = "the corpus to score on (default: each run's own, and the first run's for models that are not runs)"
    add("--corpus", metavar="CORPUS", help=about)
    about = "score a fixed sample of at most N patches (default: 8192)"
    add("--patches", type=at_least(8), default=8192, metavar="N", help=about)
    about = "show this many false matches and this many misses for each model (default: 12)"
    add("--mistakes", type=at_least(1), default=12, metavar="N", help=about)
    add_octaves_argument(parser)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.tools.report.entries import entries_of
    from patchmill.tools.report.page import page
    from patchmill.tools.report.results import results_of

    out = arguments.out
    if out.suffix.lower() not in (".html", ".htm"):
        raise PatchmillError(f"the report is one page, so --out must name a file that ends in .html, unlike {out}")
    output = Output(out, unless_signed(SIGNATURE), arguments.overwrite, arguments.models)
    if arguments.corpus is not None:
        Corpus(arguments.corpus)  # a run's own corpus may be gone, but one that is asked for must open
    entries = entries_of(arguments.models)
    output.write_bytes(page(entries, list(results_of(entries, arguments)), arguments.threshold).encode())
    print(f"{out}: {counted(len(entries), 'model')}")
