"""Render synthetic blob patterns as log-polar patches, into a corpus or into an HDF5 file to ingest."""

import argparse
import shutil
from pathlib import Path

from patchmill.ingest.base.entry import add_overwrite, at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.build.passes import build
from patchmill.ingest.build.request import Request
from patchmill.ingest.command import summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="CORPUS|FILE.h5", help="a folder for a corpus, or a .h5 file")
    add("--identities", type=at_least(1), default=1000, metavar="N", help="blobs to render (default: 1000)")
    add("--views", type=at_least(1), default=10, metavar="N", help="views of each identity (default: 10)")
    about = "single views of blobs that are never seen again (default: 2048)"
    add("--confusers", type=at_least(0), default=2048, metavar="N", help=about)
    add("--seed", type=at_least(0), default=0, metavar="N", help="different seeds share no identity (default: 0)")
    add("--hard", action="store_true", help="render steep, noisy and partly hidden views, which tell good models apart")
    add("--device", default="auto", help="where to render: auto, cpu, cuda or cuda:N (default: auto)")
    add_overwrite(parser)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.pipeline.devices import resolve_device
    from patchmill.tools.synth.blobs import SIDE
    from patchmill.tools.synth.file import flags_for, hdf5_output, write_hdf5
    from patchmill.tools.synth.source import synthetic_source

    out, counts = arguments.out, (arguments.identities, arguments.views, arguments.confusers)
    as_file, patches = out.suffix.lower() in (".h5", ".hdf5"), arguments.identities * arguments.views
    if out.suffix.lower() in (".jld2", ".npy", ".npz", ".parquet", ".tar"):
        raise PatchmillError(f"synth cannot write {out.suffix}; name a .h5 file, or a folder for a corpus")
    flags = flags_for(*counts, arguments.seed, arguments.hard)
    file = hdf5_output(out, flags, arguments.overwrite) if as_file else None
    out.parent.mkdir(parents=True, exist_ok=True)
    size = (patches + arguments.confusers) * SIDE * SIDE * (4 if as_file else 1)
    free = shutil.disk_usage(out.parent).free
    if size > free and (as_file or not out.exists()):  # an unfinished corpus already has some of its space
        raise PatchmillError(f"{out} needs {format_bytes(size)}, but its disk has {format_bytes(free)} free")

    source = synthetic_source(*counts, arguments.seed, resolve_device(arguments.device), arguments.hard)
    if file:
        write_hdf5(source, flags, file)
        print(f"{out}: {patches:,} labelled patches and {arguments.confusers:,} confusers")
    else:
        print(summary(build([source], out, Request(overwrite=arguments.overwrite))))
