"""Write one self-contained HTML page that compares runs and other models: scores, curves, times and mistakes."""

import argparse
import math
from pathlib import Path

from patchmill.ingest.base.durable import write_atomically
from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.wording import counted
from patchmill.ingest.corpus.reading import Corpus
from patchmill.tools.commands.model_arguments import add_scoring_arguments
from patchmill.tools.inspect.unwarp import OCTAVES
from patchmill.train.settings import from_values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scoring_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="REPORT.html")
    add("--corpus", metavar="CORPUS", help="to score on (default: each run's own, and the first run's for the rest)")
    add("--patches", type=at_least(8), default=8192, metavar="N", help="the most to sample (default: 8192)")
    add("--mistakes", type=at_least(1), default=12, metavar="N", help="how many of each kind to show (default: 12)")
    add("--octaves", type=float, metavar="X", help=f"for unwarping (default: by the corpus's radii, or {OCTAVES:g})")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.tools.report.entries import entries_of
    from patchmill.tools.report.page import page
    from patchmill.tools.report.results import Options, results_of

    out = arguments.out
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise PatchmillError(f"the report is one page, so --out must name a file that ends in .html, unlike {out}")
    if arguments.octaves is not None and not 0 < arguments.octaves < math.inf:
        raise PatchmillError("--octaves must be a number above 0")
    if arguments.corpus is not None:
        Corpus(arguments.corpus)  # a run's own corpus may be gone, but one that is asked for must open
    names = "corpus", "split", "checkpoint", "patches", "mistakes", "octaves", "threshold", "networks"
    options = Options(placement=from_values(vars(arguments))[1], **{name: vars(arguments)[name] for name in names})
    entries = entries_of(arguments.models)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, page(entries, results_of(entries, options)).encode())
    kind = "run" if all(entry.history for entry in entries) else "model"
    print(f"{out}: {counted(len(entries), kind)}")
