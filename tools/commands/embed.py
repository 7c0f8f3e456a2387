"""Describe every patch of a source or a corpus: a row for each in the source's order, then one for each confuser."""

import argparse
from pathlib import Path

from patchmill.features.model import Model, Shape
from patchmill.features.opening import open_model
from patchmill.features.outputs import check_output, starts_with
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
from patchmill.ingest.sources.source import ReadOptions
from patchmill.ingest.sources.survey import survey
from patchmill.tools.commands.model_arguments import add_model_arguments, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("source", metavar="SOURCE|CORPUS", help="anything that ingest reads, labelled or not; or a corpus or its URL")
    add("--out", type=Path, required=True, metavar="D.npy", help="the file to write: float32, a row for each patch")
    add = parser.add_argument_group("for a corpus").add_argument
    add("--split", metavar="NAME", help="the split to describe (default: all of them)")
    add("--labels", type=Path, metavar="L.csv", help="also write each row's label, split and origin")
    add = parser.add_argument_group("for a source").add_argument
    add("--size", type=patch_size, metavar="N|HxW", help="resize every patch to this size, which must be the model's")
    add("--skip-bad", action="store_true", help="give bad patches descriptors of NaN, and pass over bad files")
    add_read_arguments(parser)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    model = open_model(arguments.model, **model_options(arguments))
    embed = _embed_corpus if is_corpus(place_of(arguments.source)) else _embed_source
    rows = embed(model, arguments)
    by = f"the model of step {model.checkpoint.step:,}" if model.checkpoint else model.name
    print(f"{arguments.out}: {rows:,} descriptors, by {by}")


def _embed_corpus(model: Model, arguments: argparse.Namespace) -> int:
    from patchmill.train.export.embedding import embed_corpus

    corpus, out, labels = Corpus(arguments.source), arguments.out, arguments.labels
    if arguments.size not in (None, corpus.shape) or read_options(arguments) != ReadOptions():
        raise PatchmillError(f"{corpus.path} is a corpus; leave out --size and the flags that say how to read a source")
    if arguments.split not in (None, *corpus.splits):
        raise PatchmillError(f"{corpus.path} has no split {arguments.split!r}; choose from {', '.join(corpus.splits)}")
    model.kind.check_corpus(model.name, corpus)
    _check_out(model, corpus.shape, out)
    if labels is not None:
        check_output(labels, starts_with(rb'"label","split","file","key","row"\n'), out)
    elif corpus.manifest.skipped:
        log.warning("ingest skipped patches, so rows will not line up with the source's; --labels says which is which")

    order = source_order(corpus, arguments.split)
    rows = embed_corpus(model, corpus, order, out)
    if labels is not None:
        write_labels(corpus, order, labels)
    return rows


def _embed_source(model: Model, arguments: argparse.Namespace) -> int:
    from patchmill.train.export.embedding import embed_source

    source, out = open_source(arguments.source, read_options(arguments)), arguments.out
    if arguments.split is not None or arguments.labels is not None:
        raise PatchmillError(f"--split and --labels are for a corpus; leave them out, or ingest {source.path} first")
    if (shape := arguments.size or model.shape) is None:
        raise PatchmillError(f"{model.name} does not record the size of its patches; give it with --size")
    _check_out(model, shape, out)
    Request(skip_bad=arguments.skip_bad).check([source], out)
    found = survey(source)
    model.kind.check_source(model.name, found, shape)
    for line in found.report():
        log.info(line)
    for line in found.warnings():
        log.warning(line)
    for file, reason in source.bad_files:
        log.warning(f"passed over {file}: {reason}")
    return embed_source(model, source, shape, out, resize=arguments.size is not None, skip_bad=arguments.skip_bad)


def _check_out(model: Model, shape: Shape, out: Path) -> None:
    header = rb"\x93NUMPY.{4}\{'descr': '<f4', 'fortran_order': False, 'shape': \(\d+, %d\)"
    check_output(out, starts_with(header % model.descriptor_length(shape)))
