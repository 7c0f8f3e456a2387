"""Draw a labelled contact sheet of identities, of confusers, or of a training step's batch."""

import argparse
from pathlib import Path

import numpy as np

from patchmill.ingest.base.entry import add_overwrite, at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.url import place_of
from patchmill.ingest.base.wording import counted
from patchmill.ingest.corpus.reading import Corpus
from patchmill.tools.inspect import strips
from patchmill.tools.inspect.contact_sheet import sheet_output, write_sheet
from patchmill.tools.inspect.unwarp import add_octaves_argument, octaves_between

IDENTITIES, VIEWS, CONFUSERS = 24, 10, 128
NAMED_VIEWS = 256
"""Whoever names an identity wants to see all of it, within reason."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", type=place_of, metavar="CORPUS", help="the corpus's folder or URL")
    add("--out", type=Path, required=True, metavar="SHEET.png", help="the picture to write")
    add_overwrite(parser)
    about = "draw this identity, such as 12, or 07c/1 for a label of two parts; it may be given several times"
    add("--identity", action="append", metavar="LABEL", help=about)
    add("--identities", type=at_least(1), metavar="N", help=f"draw N random identities (default: {IDENTITIES})")
    about = f"draw at most N views of each identity (default: {VIEWS}, or {NAMED_VIEWS} with --identity)"
    add("--views", type=at_least(1), metavar="N", help=about)
    about = f"draw N random confusers, or {CONFUSERS} if N is left out (default: none)"
    add("--confusers", type=at_least(0), nargs="?", const=CONFUSERS, metavar="N", help=about)
    add("--split", metavar="NAME", help="draw from this split alone (default: from all)")
    add("--seed", type=at_least(0), metavar="N", help="another seed draws other patches (default: 0)")
    add("--unwarp", action="store_true", help="draw each log-polar patch as the disc of the image that it was cut from")
    add_octaves_argument(parser)

    about = "With --step, the flags --identities, --views, --confusers and --seed are `train`'s, and have its defaults."
    add = parser.add_argument_group("a training batch", about).add_argument
    about = "draw the batch of this step, before augmentation; steps count from 1, as in metrics.jsonl"
    add("--step", type=at_least(1), metavar="N", help=about)
    add("--run", type=Path, metavar="RUN", help="take the batch's settings from this run")

    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    given = {name: getattr(arguments, name) for name in ("identities", "views", "confusers", "seed")}
    given = {name: value for name, value in given.items() if value is not None}
    out = sheet_output(arguments.out, arguments.overwrite)
    if arguments.identity and arguments.identities:
        raise PatchmillError("--identity names identities and --identities draws random ones; give one of the two")
    if arguments.step and (arguments.identity or arguments.split):
        raise PatchmillError("--step shows a whole training batch; leave --identity and --split out")
    if arguments.run and (given or not arguments.step):
        raise PatchmillError("--run needs --step N, and sets --identities, --views, --confusers and --seed itself")
    if arguments.octaves and not arguments.unwarp:
        raise PatchmillError("--octaves says how to unwarp; add --unwarp")
    corpus = Corpus(arguments.corpus)
    if arguments.unwarp and not corpus.log_polar:
        raise PatchmillError(f"{corpus.path} holds Cartesian patches by its --geometry; leave --unwarp out")

    corpus, shown = _batch(corpus, arguments, given) if arguments.step else (corpus, _chosen(corpus, arguments))
    samples = np.concatenate([strip.samples for strip in shown])
    octaves = arguments.octaves or octaves_between(corpus.radii)
    write_sheet(out, corpus.excerpt(samples), shown, octaves if arguments.unwarp else None)
    print(f"{arguments.out}: {counted(len(samples), 'patch', 'patches')}")


def _chosen(corpus: Corpus, arguments: argparse.Namespace) -> list[strips.Strip]:
    rng, split, identities = np.random.default_rng(arguments.seed or 0), arguments.split, []
    if arguments.identity:
        identities = strips.named_identities(corpus, split, arguments.identity)
    elif arguments.identities or not arguments.confusers:
        identities = sorted(rng.permutation(corpus.identities(split))[: arguments.identities or IDENTITIES])
        if not identities:
            raise PatchmillError("there are only confusers to show; add --confusers")
    views = arguments.views or (NAMED_VIEWS if arguments.identity else VIEWS)
    shown = [strips.of_identity(corpus, int(sample), views, rng) for sample in identities]
    if arguments.confusers:
        shown.append(strips.of_confusers(corpus, split, arguments.confusers, rng))
    return shown


def _batch(corpus: Corpus, arguments: argparse.Namespace, given: dict[str, int]) -> tuple[Corpus, list[strips.Strip]]:
    """The step's batch, and the corpus as the run knew it, which is as it was before any later append."""
    from patchmill.train.evaluate.holdout import training_sampler
    from patchmill.train.run.folder import RunFolder
    from patchmill.train.settings import Settings

    if arguments.run:
        run = RunFolder(arguments.run)
        settings, corpus = run.settings(), run.open_corpus(corpus.path)
        known = run.started_with()
        if known is not None and known.fingerprint != corpus.fingerprint:
            raise PatchmillError(f"{run.path} was trained on another corpus than {corpus.path}; give that one")
        if settings.steps is not None and arguments.step > settings.steps:
            raise PatchmillError(f"{run.path} has only {settings.steps:,} steps; give one of those with --step")
    else:
        settings = Settings.among(given)
    batch = training_sampler(corpus, settings).with_window(settings.window).draw(arguments.step - 1)
    return corpus, strips.of_batch(corpus, batch.samples, batch.views, batch.labels)
