"""Draw a labelled contact sheet of identities, of confusers, or of a training step's batch."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np

from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.url import place_of
from patchmill.ingest.base.wording import counted
from patchmill.ingest.corpus.reading import Corpus
from patchmill.tools.inspect.contact_sheet import write_sheet
from patchmill.tools.inspect.strips import (
    Strip,
    batch_strips,
    confuser_strips,
    identity_strip,
    named_identities,
    random_identities,
)
from patchmill.tools.inspect.unwarp import OCTAVES, octaves_between

IDENTITIES, VIEWS, CONFUSERS = 24, 10, 128
NAMED_VIEWS = 256
"""Whoever names an identity wants to see all of it, within reason."""

SAMPLER_FLAGS = ("identities", "views", "confusers", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", type=place_of, metavar="CORPUS", help="the corpus's folder or URL")
    add("--out", type=Path, required=True, metavar="SHEET.png", help="the picture to write")
    about = "draw this identity, such as 12, or 07c/1 for a label of two parts; it may be given several times"
    add("--identity", action="append", metavar="LABEL", help=about)
    add("--identities", type=at_least(1), metavar="N", help=f"draw N random identities (default: {IDENTITIES})")
    about = f"draw at most N views of each identity (default: {VIEWS}, or {NAMED_VIEWS} with --identity)"
    add("--views", type=at_least(1), metavar="N", help=about)
    about = f"draw N random confusers, or {CONFUSERS} if N is left out (default: none)"
    add("--confusers", type=at_least(0), nargs="?", const=CONFUSERS, metavar="N", help=about)
    add("--split", metavar="NAME", help="draw from this split alone (default: from all)")
    add("--seed", type=at_least(0), metavar="N", help="another seed draws other patches (default: 0)")

    about = "With --step, the flags --identities, --views, --confusers and --seed are `train`'s, and have its defaults."
    add = parser.add_argument_group("a training batch", about).add_argument
    about = "draw the batch of this step, before augmentation; steps count from 1, as in metrics.jsonl"
    add("--step", type=at_least(1), metavar="N", help=about)
    add("--run", type=Path, metavar="RUN", help="take the batch's settings from this run")

    add = parser.add_argument_group("log-polar patches").add_argument
    add("--unwarp", action="store_true", help="draw each patch as the disc of the image that it was cut from")
    about = f"log2 of the outer radius over the inner one (default: as the corpus records, or else {OCTAVES:g})"
    add("--octaves", type=float, metavar="X", help=about)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    _check(arguments)
    corpus = Corpus(arguments.corpus)
    octaves = _octaves(corpus, arguments)
    if arguments.step is None:
        strips = _chosen(corpus, arguments)
    else:
        corpus, strips = _batch(corpus, arguments)
    contents = _contents(corpus, strips, arguments)
    corpus = corpus.excerpt(np.concatenate([strip.samples for strip in strips]))
    write_sheet(arguments.out, corpus, strips, f"{corpus.path.absolute().name}: {contents}", octaves)
    print(f"{arguments.out}: {contents}")


def _check(arguments: argparse.Namespace) -> None:
    if arguments.out.suffix.lower() != ".png":
        raise PatchmillError(f"the sheet is a PNG, so --out must end in .png, unlike {arguments.out}")
    if arguments.identity and arguments.identities:
        raise PatchmillError("--identity names identities and --identities draws random ones; give one of the two")
    if arguments.step and (arguments.identity or arguments.split):
        raise PatchmillError("--step shows a whole training batch; leave --identity and --split out")
    if arguments.run and not arguments.step:
        raise PatchmillError("--run shows one of that run's batches; say which with --step N")
    given = _sampler_choices(arguments)
    if arguments.run and given:
        raise PatchmillError(f"--run takes the batch's settings from the run; leave --{', --'.join(given)} out")


def _sampler_choices(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in SAMPLER_FLAGS and value is not None}


def _octaves(corpus: Corpus, arguments: argparse.Namespace) -> float | None:
    if not arguments.unwarp:
        if arguments.octaves is not None:
            raise PatchmillError("--octaves says how to unwarp; add --unwarp")
        return None
    if not corpus.log_polar:
        raise PatchmillError(
            f"{corpus.path} holds Cartesian patches, which need no unwarping; leave --unwarp out, "
            "or ingest with --geometry log-polar if that is what they are"
        )
    octaves: float = octaves_between(corpus.radii) if arguments.octaves is None else arguments.octaves
    if not 0 < octaves < math.inf:
        raise PatchmillError("--octaves must be a number above 0")
    return octaves


def _chosen(corpus: Corpus, arguments: argparse.Namespace) -> list[Strip]:
    rng, split = np.random.default_rng(arguments.seed or 0), arguments.split
    identities, views = [], arguments.views or VIEWS
    if arguments.identity:
        identities, views = named_identities(corpus, split, arguments.identity), arguments.views or NAMED_VIEWS
    elif arguments.identities or not arguments.confusers:
        identities = random_identities(corpus, split, arguments.identities or IDENTITIES, rng)
    strips = [identity_strip(corpus, sample, views, rng) for sample in identities]
    if arguments.confusers:
        strips += confuser_strips(corpus, split, arguments.confusers, rng)
    return strips


def _batch(corpus: Corpus, arguments: argparse.Namespace) -> tuple[Corpus, list[Strip]]:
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
        settings = Settings(**_sampler_choices(arguments))
    batch = training_sampler(corpus, settings).with_window(settings.window).draw(arguments.step - 1)
    return corpus, batch_strips(corpus, batch.samples, batch.views, batch.labels)


def _contents(corpus: Corpus, strips: list[Strip], arguments: argparse.Namespace) -> str:
    identities = [strip for strip in strips if corpus.label(strip.samples[0]) is not None]
    views = sum(map(len, identities))
    confusers = sum(map(len, strips)) - views
    phrases = []
    if arguments.step:
        phrases.append(f"step {arguments.step}")
    if views:
        phrases.append(f"{counted(views, 'view')} of {counted(len(identities), 'identity', 'identities')}")
    if confusers:
        phrases.append(counted(confusers, "confuser"))
    if corpus.radii:
        phrases.append("radii of {:g} to {:g} sigmas".format(*corpus.radii))
    if arguments.unwarp:
        phrases.append("unwarped")
    if corpus.channels == 2:
        phrases.append("invalid pixels in red")
    return ", ".join(phrases)
