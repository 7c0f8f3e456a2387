"""Describe every patch of a source or a corpus: a row for each in the source's order, then one for each confuser."""

import argparse
from pathlib import Path

from patchmill.features.model import Model
from patchmill.features.opening import open_model
from patchmill.ingest.base.arguments import patch_size
from patchmill.ingest.base.entry import add_overwrite
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.url import place_of
from patchmill.ingest.build.request import Request
from patchmill.ingest.command import add_read_arguments, read_options
from patchmill.ingest.corpus.manifest import digest_of, is_corpus
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.source_order import source_order
from patchmill.ingest.sources import open_source
from patchmill.ingest.sources.source import ReadOptions
from patchmill.ingest.sources.survey import survey
from patchmill.tools.commands.model_arguments import add_model_arguments, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("source", metavar="SOURCE|CORPUS", help="anything that ingest reads, labelled or not; or a corpus or its URL")
    add("--out", type=Path, required=True, metavar="D.npy", help="the file to write: float32, a row for each patch")
    add_overwrite(parser)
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
    from patchmill.train.export.descriptor_files import DescriptorFiles, labels_csv
    from patchmill.train.export.embedding import embed_corpus

    corpus, split, inputs = Corpus(arguments.source), arguments.split, _model_files(arguments)
    if arguments.size not in (None, corpus.shape) or read_options(arguments) != ReadOptions():
        raise PatchmillError(f"{corpus.path} is a corpus; leave out --size and the flags that say how to read a source")
    if split not in (None, *corpus.splits):
        raise PatchmillError(f"{corpus.path} has no split {split!r}; choose from {', '.join(corpus.splits)}")
    model.kind.check_corpus(model.name, corpus)
    if corpus.manifest.skipped and arguments.labels is None:
        raise PatchmillError(
            f"{corpus.path} lacks the patches that ingest skipped, so its rows would not line up with the source's; "
            "add --labels to learn which is which, or embed the source itself with --skip-bad"
        )

    order = source_order(corpus, split)
    labels = None if arguments.labels is None else (arguments.labels, labels_csv(corpus, order))
    states = [digest_of([state, split]) for state in (corpus.fingerprint, *corpus.manifest.ancestors)]
    files = DescriptorFiles(arguments.out, model, states, overwrite=arguments.overwrite, inputs=inputs, labels=labels)
    with files.partial() as table:
        return embed_corpus(model, corpus, order, table)


def _embed_source(model: Model, arguments: argparse.Namespace) -> int:
    from patchmill.train.export.descriptor_files import DescriptorFiles
    from patchmill.train.export.embedding import embed_source

    source, size = open_source(arguments.source, read_options(arguments)), arguments.size
    if arguments.split is not None or arguments.labels is not None:
        raise PatchmillError(f"--split and --labels are for a corpus; leave them out, or ingest {source.path} first")
    if (shape := size or model.shape) is None:
        raise PatchmillError(f"{model.name} does not record the size of its patches; give it with --size")
    listed = (file for part in source.parts for file in part.other_files() if file.name == arguments.out.name)
    inputs = [*_model_files(arguments), source.path, *listed]
    if arguments.out.resolve().is_relative_to(source.path.resolve()):
        raise PatchmillError(f"{arguments.out} is the source, or lies inside it; write the descriptors elsewhere")
    Request(skip_bad=arguments.skip_bad).check_sources([source])
    found = survey(source)
    model.kind.check_source(model.name, found, shape)
    if model.log_polar:
        found.check_axes(read_options(arguments))
    files = DescriptorFiles(arguments.out, model, [found.signature], overwrite=arguments.overwrite, inputs=inputs)

    for line in found.report():
        log.info(line)
    for line in found.warnings():
        log.warning(line)
    for file, reason in source.bad_files:
        log.warning(f"passed over {file}: {reason}")
    with files.partial() as table:
        return embed_source(model, source, shape, table, resize=size is not None, skip_bad=arguments.skip_bad)


def _model_files(arguments: argparse.Namespace) -> list[Path]:
    return [arguments.model, *([Path(arguments.network.rpartition(":")[0])] if arguments.network else [])]
