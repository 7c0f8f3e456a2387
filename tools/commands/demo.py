"""Run the whole job on a synthetic corpus, and print the scores before and after training."""

import argparse
import logging
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.build.passes import ingest
from patchmill.ingest.command import summary
from patchmill.ingest.corpus.manifest import MANIFEST
from patchmill.ingest.corpus.reading import Corpus
from patchmill.train.job.launch import Launch
from patchmill.train.job.stopping import Status, Stopper
from patchmill.train.job.watchdog import Watchdog, phase
from patchmill.train.settings import Placement, add_flags

# The identities, views and confusers to render, the presets to train with, and the steps.
SCALES = {"cpu": ((1500, 4, 500), ["tiny", "small"], 120), "cuda": ((4000, 12, 8192), ["tiny"], 300)}
SCORED_PATCHES = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR", help="for its files (default: demo)")
    add_flags(parser, ["device", "steps"])
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> int:
    with Watchdog(Placement.stall_seconds):
        with phase("importing torch"):
            from patchmill.pipeline.devices import resolve_device
            from patchmill.tools.synth.file import flags_for, flags_in, hdf5_output, write_hdf5
            from patchmill.tools.synth.source import synthetic_source
            from patchmill.train.engine import choose_engine
            from patchmill.train.evaluate.holdout import validation_set
            from patchmill.train.evaluate.validation import Validation
            from patchmill.train.fine_tuning import first_network
            from patchmill.train.run.checkpoint import LAST, load_model
            from patchmill.train.settling import settle
            from patchmill.train.start import run_training

        device = resolve_device(vars(arguments).get("device", "auto"))
        counts, presets, steps = SCALES[device.type]
        source, folder, run = (arguments.out / name for name in ("blobs.h5", "corpus", "run"))
        # It carries on with what it finds, and must never do that with a user's own corpus and run.
        ours = [flags_for(*scale[0], seed=0) for scale in SCALES.values()]
        if any(path.exists() for path in (source, folder, run)) and flags_in(source) not in ours:
            raise PatchmillError(f"{arguments.out} holds files that this demo did not make; choose another --out")
        given = {} if (run / LAST).exists() else {"steps": steps}
        if "steps" in arguments:
            given["steps"] = arguments.steps
        placement = Placement(device=str(device))
        if not source.exists():
            flags = flags_for(*counts, seed=0)
            with phase(f"rendering {source}", level=logging.INFO):
                write_hdf5(synthetic_source(*counts, seed=0, device=device), flags, hdf5_output(source, flags))
        corpus = Corpus(folder) if (folder / MANIFEST).exists() else ingest(source, folder)
        print(summary(corpus), flush=True)

        eval_set = validation_set(corpus)
        assert eval_set is not None
        settings, _ = settle(presets, given, corpus)
        untrained = choose_engine(first_network(settings, corpus), device, placement, training=False)
        sample = eval_set.sample(corpus, SCORED_PATCHES)
        print(f"before training: {Validation(corpus, sample, untrained, untrained.chunk).scores()}", flush=True)
        with Stopper() as stopper:
            ending = run_training(folder, run, presets, given, placement, stopper, Launch())
        if ending.stopped_by:
            print(f"{run}: {ending}")
            return Status.STOPPED
        trained = choose_engine(load_model(run), device, placement, training=False)
        print(f"after training:  {Validation(corpus, sample, trained, trained.chunk).scores()}")
    print(f"The model is in {run}. Next: patchmill show {folder} --out sheet.png, or patchmill eval {run} {folder}")
    return 0
