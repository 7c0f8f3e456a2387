"""Small sources with known contents, and the command line, for the tests of the commands that look inside."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import numpy as np

from patchmill.ingest import ingest
from patchmill.tools.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def patchmill(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main([str(argument) for argument in arguments])
    return Outcome(status, out.getvalue(), err.getvalue())


def noise(count, side=8, seed=0):
    """Patches that span 0 to 255, so that a contact sheet shows them unchanged."""
    patches = np.random.default_rng(seed).integers(0, 256, (count, side, side), np.uint8)
    patches[:, 0, :2] = 0, 255
    return patches


def log_polar(count, side=16, seed=0):
    """Smooth patches that wrap around their rows, and not around their columns."""
    phases = np.random.default_rng(seed).uniform(0, 2 * np.pi, (2, count, 1, 1))
    angle, radius = np.mgrid[:side, :side] / side
    return (np.sin(2 * np.pi * angle + phases[0]) + np.sin(3 * radius + phases[1])).astype(np.float32)


def source(path, patches, labels, **others):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, patches=patches, labels=np.array(labels), **others)
    return path


def corpus_of(*sources, **options):
    return ingest(sources, sources[0].parent / "corpus", **options).path
