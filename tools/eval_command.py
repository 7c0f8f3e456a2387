"""Score a trained model on a split of a corpus, by FPR95 and top-1."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from patchmill.ingest.corpus import Corpus
from patchmill.ingest.entry import at_least
from patchmill.tools.model_arguments import add_model_arguments
from patchmill.train.settings import from_values
from patchmill.train.watchdog import Watchdog


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("corpus", type=Path, metavar="CORPUS")
    add("--split", default="val", help="(default: val, or the identities that the run held out)")
    add("--patches", type=at_least(8), default=16384, metavar="N", help="the most to sample (default: 16384)")
    add("--json", action="store_true", help="print JSON, with the scores as fractions")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.train.checkpoint import choose
    from patchmill.train.evaluation import engine_of, evaluate, judges_for
    from patchmill.train.run_folder import RunFolder

    _, placement = from_values(vars(arguments))
    run, checkpoint = RunFolder(arguments.run), choose(arguments.run, arguments.checkpoint)
    corpus = Corpus(arguments.corpus)
    if arguments.split not in corpus.splits:  # held-out identities are those of the corpus as the run knew it
        corpus = run.open_corpus(arguments.corpus)
    judges = judges_for(checkpoint, corpus, arguments.split)
    with Watchdog(placement.stall_seconds) as watchdog:
        engine = engine_of(checkpoint, placement, watchdog)
    scores, counts = evaluate(engine, corpus, judges, arguments.patches)
    if arguments.json:
        about = {"step": checkpoint.step, "split": arguments.split, "held_out": judges.held_out}
        print(json.dumps(asdict(scores) | about | counts))
    else:
        sample = "{patches:,} patches of {identities:,} identities and {confusers:,} confusers".format(**counts)
        print(f"{scores} at step {checkpoint.step:,}, on {sample}, from {judges.description}")
