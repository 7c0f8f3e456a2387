"""Describe every patch of a source: a row for each in the source's order, then one for each confuser."""

import argparse
from pathlib import Path

from patchmill.ingest.command import add_read_arguments, patch_size, read_options
from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.progress import log
from patchmill.ingest.readers import open_source
from patchmill.ingest.request import Request
from patchmill.ingest.survey import survey
from patchmill.tools.model_arguments import add_model_arguments
from patchmill.train.settings import from_values
from patchmill.train.watchdog import Watchdog


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="anything that ingest reads; it needs no labels")
    add("--out", type=Path, required=True, metavar="D.npy", help="float32 (rows, 128)")
    add("--size", type=patch_size, metavar="N|HxW", help="resize every patch to this, the model's size")
    add("--skip-bad", action="store_true", help="give bad patches descriptors of NaN, and pass over bad files")
    add_read_arguments(parser)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.train.checkpoint import choose
    from patchmill.train.embedding import embed
    from patchmill.train.evaluation import engine_of

    _, placement = from_values(vars(arguments))
    out, checkpoint = arguments.out, choose(arguments.run, arguments.checkpoint)
    if arguments.size not in (None, shape := tuple(checkpoint.corpus["shape"])):
        raise PatchmillError(f"the model takes other patches; give --size {shape[0]}x{shape[1]}")
    source = open_source(arguments.source, read_options(arguments))
    if out.is_dir() or any(out.resolve() == part.file.resolve() for part in source.parts):
        raise PatchmillError(f"{out} is a folder, or the source itself; name a new .npy file")
    Request(skip_bad=arguments.skip_bad).check([source], out)
    found = survey(source)
    for line in found.report():
        log.info(line)
    for line in [*found.warnings(), *(f"passed over {file}: {reason}" for file, reason in source.bad_files)]:
        log.warning(line)

    with Watchdog(placement.stall_seconds) as watchdog:
        engine = engine_of(checkpoint, placement, watchdog)
    out.parent.mkdir(parents=True, exist_ok=True)
    rows = embed(engine, source, out, resize=arguments.size is not None, skip_bad=arguments.skip_bad)
    print(f"{out}: {rows:,} descriptors, by the model of step {checkpoint.step:,}")
