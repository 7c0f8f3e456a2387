"""Turn source files into a corpus. If it is cut off, the same command carries on."""

import argparse
import gc
from dataclasses import asdict

from patchmill.ingest.base.arguments import patch_size, radii, shard_size
from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.build.passes import ingest
from patchmill.ingest.build.request import CHOICES, Request
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.sources.source import NEGATIVE_LABELS, ReadOptions


def boards(text: str) -> list[str]:
    return [board.strip() for board in text.split(",")]


def add_read_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("how a source is read (`patchmill inspect SOURCE` shows its keys)").add_argument
    add("--patches-key", metavar="K", help="where the patches are: names joined by /")
    add("--labels-key", metavar="K[,K…]", help="where the labels are; several keys make one composite label")
    add("--confusers-key", metavar="K", help="where the confusers are, or what marks them")
    add("--axes", help="the stored array's axes, from n, c, h (angle) and w (radius), such as nwh")
    add("--track-ids", choices=["global", "per-sequence"], help="whether a .tracks file's ids hold across sequences")
    add(
        "--negative-labels",
        choices=NEGATIVE_LABELS,
        help="what labels below -1 are (default: confusers in arrays, identities in tables)",
    )


def read_options(arguments: argparse.Namespace) -> ReadOptions:
    return ReadOptions(
        patches_key=arguments.patches_key,
        labels_key=tuple(key.strip() for key in arguments.labels_key.split(",")) if arguments.labels_key else (),
        confusers_key=arguments.confusers_key,
        axes=arguments.axes,
        track_ids=arguments.track_ids,
        negative_labels=arguments.negative_labels,
    )


def add_corpus_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of any command that writes a corpus."""
    add = parser.add_argument
    add("--out", required=True, metavar="CORPUS", help="the corpus's folder")
    add(
        "--split",
        action="append",
        metavar="[SOURCE=]NAME",
        help="the split of every source, or of one (default: by name)",
    )
    for split in "val", "test":
        about = f"put these boards into {split}, with their references and confusers"
        add(f"--{split}-boards", type=boards, action="extend", default=[], metavar="A,B", help=about)
    add("--compress", choices=CHOICES["compress"], help="compress each patch")
    add("--shard-size", type=shard_size, default=Request.shard_size, metavar="S", help="(default: 256MB)")
    add("--skip-bad", action="store_true", help="leave out bad patches and files, and list them in the corpus")
    add("--append", action="store_true", help="add to an existing corpus")
    add("--overwrite", action="store_true", help="replace an existing corpus, once the new one is complete")
    add("--workers", type=at_least(1), metavar="N", help="threads (default: the cores, up to 8 in ingest and 4 in cut)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a file or a folder")
    add_corpus_arguments(parser)
    add("--pixels", choices=CHOICES["pixels"], help="how pixels are stored (default: uint8)")
    add("--size", type=patch_size, metavar="N|HxW", help="resize every patch")
    add("--geometry", choices=CHOICES["geometry"], help="what the patches are (default: by source, else by their look)")
    add("--radii", type=radii, metavar="INNER,OUTER", help="the patches' radii in blob sigmas, where no source says")
    add(
        "--equal-labels",
        choices=CHOICES["equal_labels"],
        default="same",
        help="whether equal labels in different sources are the same identity (default: same)",
    )
    add_read_arguments(parser)
    parser.set_defaults(command=command)


def split_choice(given: list[str], sources: list[str]) -> str | dict[str, str] | None:
    general = {text for text in given if "=" not in text}
    if len(general) > 1:
        raise PatchmillError("--split names several splits; say which source has which: --split SOURCE=NAME")
    named = {source: name for source, _, name in (text.rpartition("=") for text in given if "=" in text)}
    return named | {source: name for name in general for source in sources if source not in named} or None


def summary(corpus: Corpus) -> str:
    counts, size = corpus.manifest.counts(), sum(entry.size for entry in corpus.manifest.files.values())
    return (
        f"{corpus.path}: {counts['patches']:,} patches of {counts['identities']:,} identities and "
        f"{counts['confusers']:,} confusers in {', '.join(corpus.splits)}; {format_bytes(size)}"
    )


def command(arguments: argparse.Namespace) -> None:
    gc.freeze()  # no collection need walk what the imports made, now or at exit
    plain = (
        "pixels",
        "compress",
        "shard_size",
        "size",
        "geometry",
        "radii",
        "val_boards",
        "test_boards",
        "equal_labels",
        "skip_bad",
        "append",
        "overwrite",
        "workers",
    )
    corpus = ingest(
        arguments.sources,
        arguments.out,
        split=split_choice(arguments.split or [], arguments.sources),
        **asdict(read_options(arguments)),
        **{name: getattr(arguments, name) for name in plain},
    )
    print(summary(corpus))
