"""Render synthetic blob patterns into a corpus, or into a .h5 source in the users' layout."""

import argparse
import shutil
from pathlib import Path

from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.build.passes import build
from patchmill.ingest.build.request import Request
from patchmill.ingest.command import summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="CORPUS|FILE.h5")
    add("--identities", type=at_least(1), default=1000, metavar="N", help="(default: 1000)")
    add("--views", type=at_least(1), default=10, metavar="N", help="of each identity (default: 10)")
    add("--confusers", type=at_least(0), default=2048, metavar="N", help="(default: 2048)")
    add("--seed", type=at_least(0), default=0, metavar="N", help="different seeds share no identity (default: 0)")
    add("--hard", action="store_true", help="views bad enough to rank good models: steep, noisy and partly hidden")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("--overwrite", action="store_true", help="replace what is there")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.pipeline.devices import resolve_device
    from patchmill.tools.synth.source import synthetic_source, write_hdf5

    out, counts = arguments.out, (arguments.identities, arguments.views, arguments.confusers)
    as_file, patches = out.suffix.lower() in (".h5", ".hdf5"), arguments.identities * arguments.views
    if out.suffix.lower() in (".jld2", ".npy", ".npz", ".parquet", ".tar"):
        raise PatchmillError(f"synth cannot write {out.suffix}; name a .h5 file, or a folder for a corpus")
    if as_file and out.exists() and not arguments.overwrite:
        raise PatchmillError(f"{out} exists; replace it with --overwrite, or choose another name")
    out.parent.mkdir(parents=True, exist_ok=True)
    size = (patches + arguments.confusers) * 64 * 64 * (4 if as_file else 1)
    if size > (free := shutil.disk_usage(out.parent).free) and (as_file or not out.exists()):
        raise PatchmillError(f"{out} needs {format_bytes(size)}, but its disk has {format_bytes(free)} free")

    source = synthetic_source(*counts, arguments.seed, resolve_device(arguments.device), arguments.hard)
    if as_file:
        write_hdf5(source, out)
        print(
            f"{out}: {patches:,} patches of {arguments.identities:,} identities and {arguments.confusers:,} confusers"
        )
    else:
        print(summary(build([source], out, Request(overwrite=arguments.overwrite))))
