"""Write one self-contained HTML page about some runs: their curves, times, scores and worst mistakes."""

import argparse
import math
from pathlib import Path

from patchmill.ingest.base.durable import write_atomically
from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.reading import Corpus
from patchmill.tools.inspect.unwarp import OCTAVES
from patchmill.tools.wording import counted
from patchmill.train.settings import add_flags, from_values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder; it may still be training")
    add("--out", type=Path, required=True, metavar="REPORT.html")
    add("--corpus", metavar="CORPUS", help="to try the models on (default: the one that each run trained on)")
    add("--split", help="(default: val, or the identities that the run held out)")
    add("--checkpoint", choices=["best", "last"], default="best", help="(default: best)")
    add("--patches", type=at_least(8), default=8192, metavar="N", help="the most to sample (default: 8192)")
    add("--mistakes", type=at_least(1), default=12, metavar="N", help="how many of each kind to show (default: 12)")
    add("--octaves", type=float, default=OCTAVES, metavar="X", help=f"of radius, for unwarping (default: {OCTAVES:g})")
    about = "for runs of your own network, since a checkpoint never runs code; once for each network"
    add("--network", dest="networks", action="append", default=[], metavar="FILE.py:NAME", help=about)
    add_flags(parser, ["device", "precision", "kernels", "threads"])
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.tools.report.history import histories
    from patchmill.tools.report.page import Run, page
    from patchmill.tools.report.results import Options, results_of

    out = arguments.out
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise PatchmillError(f"the report is one page, so --out must name a file that ends in .html, unlike {out}")
    if not 0 < arguments.octaves < math.inf:
        raise PatchmillError("--octaves must be a number above 0")
    if arguments.corpus is not None:
        Corpus(arguments.corpus)  # a run's own corpus may be gone, but one that is asked for must open
    names = "corpus", "split", "checkpoint", "patches", "mistakes", "octaves", "networks"
    options = Options(placement=from_values(vars(arguments))[1], **{name: vars(arguments)[name] for name in names})
    read = histories(arguments.runs)
    out.parent.mkdir(parents=True, exist_ok=True)
    runs = [Run(colour, history, results_of(history, options)) for colour, history in enumerate(read)]
    write_atomically(out, page(runs).encode())
    print(f"{out}: {counted(len(runs), 'run')}")
