"""Score a trained model on a split of a corpus: FPR95, top-1, mAP, and the threshold to match at.

`patchmill eval pixels CORPUS` scores the raw pixels instead, as a baseline.
"""

import argparse
from collections.abc import Iterator

from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.tools.commands.model_arguments import add_model_arguments
from patchmill.tools.score_names import SCORE_NAMES, figure, interval, worst_first
from patchmill.tools.wording import Report, bounded, counted, holdings, print_report, section, table, written
from patchmill.train.settings import from_values

BASELINE = "pixels"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("corpus", metavar="CORPUS")
    add("--split", default="val", help="(default: val, or the identities that the run held out)")
    add("--patches", type=at_least(8), metavar="N", help="score a fixed sample of at most N (default: all)")
    add("--no-benchmarks", action="store_true", help="leave out PhotoTour's pair lists and HPatches' matching task")
    add("--json", action="store_true", help="print JSON, with the scores as fractions")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.train.engine import start_device
    from patchmill.train.evaluate.describer import Describer
    from patchmill.train.evaluate.evaluation import assess, engine_of, eval_set_for
    from patchmill.train.evaluate.holdout import leak
    from patchmill.train.run.checkpoint import choose
    from patchmill.train.run.folder import RUN, RunFolder

    _, placement = from_values(vars(arguments))
    baseline = str(arguments.run) == BASELINE and not (arguments.run / RUN).exists()
    run, checkpoint = RunFolder(arguments.run), None if baseline else choose(arguments.run, arguments.checkpoint)
    corpus = Corpus(arguments.corpus)
    if arguments.split not in corpus.splits:  # held-out identities are those of the corpus as the run knew it
        corpus = run.open_corpus(arguments.corpus)
    eval_set = eval_set_for(checkpoint, corpus, arguments.split)
    if checkpoint is not None and (warning := leak(corpus, eval_set)):
        log.warning(f"{eval_set.description}: {warning}")
    if checkpoint is None:
        describer = Describer.pixels(corpus, start_device(placement))
    else:
        describer = Describer.network(engine_of(checkpoint, placement, arguments.network), corpus)
    about = {"step": checkpoint.step if checkpoint else None, "split": arguments.split, "held_out": eval_set.held_out}
    result = assess(describer, eval_set, arguments.patches, not arguments.no_benchmarks) | about
    print_report(result, lambda result: _lines(result, eval_set.description), as_json=arguments.json)


def _lines(result: Report, scored: str) -> Iterator[str]:
    model = "Raw pixels" if result["step"] is None else f"The model of step {result['step']:,}"
    yield f"{model}, on {holdings(result)}: {'a sample' if result['sampled'] else 'all'} of {scored}"
    rows = [[SCORE_NAMES[name], figure(result, name), interval(result, name)] for name in result["intervals"]]
    yield from ["", *table([["", "score", "95% interval"], *rows])]

    if len(result["boards"]) > 1:
        header = ["board", "identities", "FPR95 within", "95% interval", "top-1", "95% interval", "mAP"]
        boards = [
            [written(name), board["identities"]]
            + [show(board, score) for score in ("fpr95", "top1") for show in (figure, interval)]
            + [figure(board, "map")]
            for name, board in worst_first(result["boards"])
        ]
        first, *others = table([header, *boards])
        yield from section("By board, worst first", [first, *bounded(others, "boards")])
    if lists := result["pair_lists"]:
        pairs = [[written(name), scores["pairs"], figure(scores, "fpr95")] for name, scores in lists.items()]
        yield from section("PhotoTour", table([["list", "pairs", "FPR95"], *pairs]))
    if task := result["hpatches"]:
        over = f"{counted(task['image_pairs'], 'image pair')} of {counted(task['sequences'], 'sequence')}"
        means = [[noise, f"{task[noise]:.2%}"] for noise in ("easy", "hard", "tough", "mean") if noise in task]
        yield from section(f"HPatches matching, mAP over {over}", table(means))
