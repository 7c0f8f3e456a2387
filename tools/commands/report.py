"""Write one self-contained HTML page that compares runs and other models: scores, curves, times and mistakes."""

import argparse
import math
from pathlib import Path

from patchmill.ingest.base.durable import write_atomically
from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.wording import counted
from patchmill.ingest.corpus.reading import Corpus
from patchmill.tools.commands.model_arguments import add_scoring_arguments, placement_of
from patchmill.tools.inspect.unwarp import OCTAVES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scoring_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="REPORT.html", help="the page to write")
    about = "the corpus to score on (default: each run's own, and the first run's for models that are not runs)"
    add("--corpus", metavar="CORPUS", help=about)
    about = "score a fixed sample of at most N patches (default: 8192)"
    add("--patches", type=at_least(8), default=8192, metavar="N", help=about)
    about = "show this many false matches and this many misses for each model (default: 12)"
    add("--mistakes", type=at_least(1), default=12, metavar="N", help=about)
    about = f"the doublings of radius across a log-polar patch, to unwarp it (default: by its radii, or {OCTAVES:g})"
    add("--octaves", type=float, metavar="X", help=about)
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
    names = "corpus", "split", "checkpoint", "patches", "mistakes", "octaves", "threshold"
    flags = {name: getattr(arguments, name) for name in names}
    options = Options(placement=placement_of(arguments), networks=arguments.network, **flags)
    entries = entries_of(arguments.models)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, page(entries, results_of(entries, options)).encode())
    kind = "run" if all(entry.history for entry in entries) else "model"
    print(f"{out}: {counted(len(entries), kind)}")
