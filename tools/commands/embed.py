"""Describe every patch of a source or a corpus: a row for each in the source's order, then one for each confuser."""

import argparse
import re
from pathlib import Path

from patchmill.ingest.base.arguments import patch_size
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.url import place_of
from patchmill.ingest.build.request import Request
from patchmill.ingest.command import add_read_arguments, read_options
from patchmill.ingest.corpus.manifest import is_corpus
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.source_order import source_order, write_labels
from patchmill.ingest.sources import open_source
from patchmill.ingest.sources.source import ReadOptions, Source
from patchmill.ingest.sources.survey import survey
from patchmill.tools.commands.model_arguments import add_model_arguments
from patchmill.train.settings import from_values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE|CORPUS",
        help="anything that ingest reads, with or without labels; or a corpus's folder or URL",
    )
    add("--out", type=Path, required=True, metavar="D.npy", help="float32 (rows, the descriptor's length)")
    add = parser.add_argument_group("for a corpus").add_argument
    add("--split", metavar="NAME", help="(default: all of them)")
    add("--labels", type=Path, metavar="L.csv", help="also write each row's label, split and origin")
    add = parser.add_argument_group("for a source").add_argument
    add("--size", type=patch_size, metavar="N|HxW", help="resize every patch to this, the model's size")
    add("--skip-bad", action="store_true", help="give bad patches descriptors of NaN, and pass over bad files")
    add_read_arguments(parser)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.train.evaluate.evaluation import engine_of
    from patchmill.train.export.embedding import embed_corpus, embed_source
    from patchmill.train.run.checkpoint import choose

    _, placement = from_values(vars(arguments))
    out, checkpoint = arguments.out, choose(arguments.run, arguments.checkpoint)
    engine = engine_of(checkpoint, placement, arguments.network)
    header = rb"\x93NUMPY.{4}\{'descr': '<f4', 'fortran_order': False, 'shape': \(\d+, %d\)"
    _spare(out, header % engine.net.descriptor_length, "descriptors")
    if arguments.labels is not None:
        _spare(arguments.labels, rb'"label","split","file","key","row"\n', "the labels of descriptors")
    shape = tuple(checkpoint.corpus["shape"])
    stored = is_corpus(place_of(arguments.source))
    patches = _open_corpus(arguments, shape) if stored else _open_source(arguments, shape)
    if (log_polar := patches.log_polar) is not None and log_polar != checkpoint.corpus["log_polar"]:
        kinds = ("log-polar", "Cartesian") if log_polar else ("Cartesian", "log-polar")
        log.warning("these patches seem to be {}, but the model was trained on {} ones".format(*kinds))
    out.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(patches, Source):
        rows = embed_source(engine, patches, out, resize=arguments.size is not None, skip_bad=arguments.skip_bad)
    else:
        order = source_order(patches, arguments.split)
        rows = embed_corpus(engine, patches, order, out)
        if arguments.labels is not None:
            arguments.labels.parent.mkdir(parents=True, exist_ok=True)
            write_labels(patches, order, arguments.labels)
    print(f"{out}: {rows:,} descriptors, by the model of step {checkpoint.step:,}")


def _spare(path: Path, own_start: bytes, what: str) -> None:
    """Only an empty file, or one such as `embed` writes, is replaced."""
    if path.is_file():
        with path.open("rb") as file:
            if not (start := file.read(128)) or re.match(own_start, start, re.DOTALL):
                return
    if path.exists():
        raise PatchmillError(f"{path} exists, and does not hold {what}; name a new file to write")


def _open_corpus(arguments: argparse.Namespace, shape: tuple[int, ...]) -> Corpus:
    corpus = Corpus(arguments.source)
    name, out, labels = corpus.path, arguments.out, arguments.labels
    if arguments.size not in (None, corpus.shape) or read_options(arguments) != ReadOptions():
        raise PatchmillError(f"{name} is a corpus; leave out --size and the flags that say how a source is read")
    if corpus.shape != shape:
        sides = "x".join(map(str, shape))
        raise PatchmillError(f"the model takes {sides} patches, unlike {name}'s; embed its source with --size {sides}")
    if arguments.split not in (None, *corpus.splits):
        raise PatchmillError(f"{name} has no split {arguments.split!r}; choose from {', '.join(corpus.splits)}")
    if labels is not None and labels.resolve() == out.resolve():
        raise PatchmillError(f"--out and --labels are both {out}; name two files")
    if corpus.manifest.skipped and labels is None:
        log.warning(
            f"ingest skipped {corpus.manifest.skipped:,} patches, so rows will not line up with the source's; "
            "--labels says which is which"
        )
    return corpus


def _open_source(arguments: argparse.Namespace, shape: tuple[int, ...]) -> Source:
    if arguments.size not in (None, shape):
        raise PatchmillError(f"the model takes other patches; give --size {shape[0]}x{shape[1]}")
    source, out = open_source(arguments.source, read_options(arguments)), arguments.out
    if arguments.split is not None or arguments.labels is not None:
        raise PatchmillError(f"--split and --labels are for a corpus; leave them out, or ingest {source.path} first")
    Request(skip_bad=arguments.skip_bad).check([source], out)
    found = survey(source)
    for line in found.report():
        log.info(line)
    for line in [*found.warnings(), *(f"passed over {file}: {reason}" for file, reason in source.bad_files)]:
        log.warning(line)
    return source
