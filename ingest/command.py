"""Turn source files into a corpus. If it is cut off, the same command carries on."""

import argparse
import gc
from dataclasses import asdict

from patchmill.ingest.base.arguments import names, patch_size, radii, shard_size
from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.base.wording import holdings
from patchmill.ingest.build.passes import ingest
from patchmill.ingest.build.request import CHOICES, Request
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.sources import FORMATS
from patchmill.ingest.sources.source import NEGATIVE_LABELS, ReadOptions


def add_read_arguments(parser: argparse.ArgumentParser) -> None:
    about = "These are rarely needed. `patchmill inspect SOURCE` shows a source's keys, and how it would be read."
    add = parser.add_argument_group("how a source is read", about).add_argument
    add("--patches-key", metavar="K", help="the array or column that holds the patches; join nested names with /")
    about = "the array or column that holds the labels; several make one composite label, whose first field is a board"
    add("--labels-key", metavar="K[,K…]", help=about)
    add("--confusers-key", metavar="K", help="the array that holds the confusers, or the column that marks them")
    about = (
        "the order of the stored array's axes, such as nwh: n is the patch, c the channel, h the row (angle), "
        "w the column (radius) and v the view of one identity"
    )
    add("--axes", help=about)
    about = "whether a track id of a .tracks file names the same identity in every sequence (default: by the file)"
    add("--track-ids", choices=["global", "per-sequence"], help=about)
    add(
        "--negative-labels",
        choices=NEGATIVE_LABELS,
        help="what labels below -1 are (no default: a source that has any is refused without it)",
    )


def read_options(arguments: argparse.Namespace) -> ReadOptions:
    return ReadOptions(
        patches_key=arguments.patches_key,
        labels_key=names(arguments.labels_key) if arguments.labels_key else (),
        confusers_key=arguments.confusers_key,
        axes=arguments.axes,
        track_ids=arguments.track_ids,
        negative_labels=arguments.negative_labels,
    )


def add_corpus_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags of every command that writes a corpus."""
    add = parser.add_argument
    add("--out", required=True, metavar="CORPUS", help="the folder to write the corpus into")
    about = (
        "put every source, or the one named, into this split: train, val or test "
        "(default: the split that a source declares or is named after, or else train, of which cut holds some out)"
    )
    add("--split", action="append", metavar="[SOURCE=]NAME", help=about)
    for split in "val", "test":
        about = f"put these boards into {split}, with their references and confusers; later appends do the same"
        add(f"--{split}-boards", type=names, action="extend", default=[], metavar="A,B", help=about)
    add("--compress", choices=CHOICES["compress"], help="compress each patch, without loss (default: do not)")
    about = "the size of a shard; an identity is never divided among shards (default: 256MB)"
    add("--shard-size", type=shard_size, default=Request.shard_size, metavar="S", help=about)
    about = "leave out bad patches and files instead of stopping, and list them in the corpus's skipped-g*.jsonl"
    add("--skip-bad", action="store_true", help=about)
    about = "do not check against the pixels that the views of an identity show one thing, in one split"
    add("--trust-identities", action="store_true", help=about)
    add("--append", action="store_true", help="add to an existing corpus; what it already holds is left out")
    add("--overwrite", action="store_true", help="replace an existing corpus, once the new one is complete")
    about = "the number of threads or processes, which does not change the output (default: the cores, up to 8)"
    add("--workers", type=at_least(1), metavar="N", help=about)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help=f"a file or a folder of labelled patches: {FORMATS}")
    add_corpus_arguments(parser)
    about = "how pixels are stored; uint8 keeps 256 levels between each patch's extremes (default: uint8)"
    add("--pixels", choices=CHOICES["pixels"], help=about)
    about = "resize every patch, with a Lanczos filter (default: keep the commonest size, and refuse any other)"
    add("--size", type=patch_size, metavar="N|HxW", help=about)
    about = (
        "whether the patches are log-polar, with the angle down the rows, or ordinary crops "
        "(default: what the source declares, and otherwise judged from the pixels)"
    )
    add("--geometry", choices=CHOICES["geometry"], help=about)
    about = "the patches' radii in blob sigmas (default: what the source declares, and otherwise unknown)"
    add("--radii", type=radii, metavar="INNER,OUTER", help=about)
    about = "whether equal labels in different sources are the same identity (default: same)"
    add("--equal-labels", choices=CHOICES["equal_labels"], default="same", help=about)
    add_read_arguments(parser)
    parser.set_defaults(command=command)


def split_choice(given: list[str], sources: list[str]) -> dict[str, str] | None:
    """The split of each source, from the values of `--split`."""
    general = {text for text in given if "=" not in text}
    if len(general) > 1:
        raise PatchmillError("--split names several splits; say which source has which: --split SOURCE=NAME")
    chosen = {source: name for source, equals, name in (text.rpartition("=") for text in given) if equals}
    for name in general:
        for source in sources:
            chosen.setdefault(source, name)
    return chosen or None


def summary(corpus: Corpus) -> str:
    size = sum(entry.size for entry in corpus.manifest.files.values())
    return f"{corpus.path}: {holdings(corpus.manifest.counts())} in {', '.join(corpus.splits)}; {format_bytes(size)}"


def command(arguments: argparse.Namespace) -> None:
    gc.freeze()  # no collection need walk what the imports made, now or at exit
    flags = vars(arguments) | asdict(read_options(arguments))
    flags["split"] = split_choice(arguments.split or [], arguments.sources)
    del flags["command"]
    print(summary(ingest(**flags)))  # its keywords are the flags
