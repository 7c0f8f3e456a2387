"""Running `patchmill cut` on small patches, and looking at what it made."""

import numpy as np
from training import patchmill

from patchmill.ingest import Corpus

SMALL = "--size", 16, "--identities", 30


def cut(*arguments):
    assert patchmill("cut", *SMALL, *arguments) == 0
    return Corpus(arguments[arguments.index("--out") + 1])


def refusal(capsys, *arguments):
    assert patchmill("cut", *SMALL, *arguments) == 2
    return capsys.readouterr().err.splitlines()[-1]


def boards(corpus, split=None):
    return {corpus.label(n)[0] for n in corpus.identities(split)}


def top1(corpus):
    """Of the raw pixels: how often a patch's nearest has its label."""
    views = [corpus[n].patches.reshape(corpus.views[n], -1) for n in corpus.identities()]
    labels, pixels = np.arange(len(views)).repeat(list(map(len, views))), np.concatenate(views)
    similarities = np.corrcoef(pixels) - 2 * np.eye(len(pixels))
    return (labels[similarities.argmax(1)] == labels).mean()


def stored_bytes(corpus):
    return {file.name: file.read_bytes() for file in corpus.path.iterdir()}
