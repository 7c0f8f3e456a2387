"""A run, from its start or its last checkpoint to its end: all that comes before and after the loop."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.runs import forget_run
from patchmill.pipeline.batches import stream_batches
from patchmill.train.engine import start_device
from patchmill.train.evaluate.validation import Scores, open_validation
from patchmill.train.fine_tuning import first_network, open_origin, warn_of_changes
from patchmill.train.forecast import refuse_if_too_slow
from patchmill.train.job.launch import Launch
from patchmill.train.job.lease import leased
from patchmill.train.job.ranks import joined
from patchmill.train.job.stopping import Stopper, name_of
from patchmill.train.job.watchdog import phase
from patchmill.train.loop import train_steps
from patchmill.train.loss import own_loss
from patchmill.train.optimisers import load_state
from patchmill.train.photo_recipe import PHOTO_PRESETS
from patchmill.train.race import quickest_plan
from patchmill.train.recorder import Recorder
from patchmill.train.run.folder import RunFolder
from patchmill.train.run.writer import Writer
from patchmill.train.settings import Placement
from patchmill.train.settling import check_resumes, default_presets, settle
from patchmill.train.step import Trainer


@dataclass(frozen=True)
class Ending:
    step: int
    best: Scores | None
    best_step: int | None
    stopped_by: str | None = None

    def __str__(self) -> str:
        if self.stopped_by:
            return f"stopped by {self.stopped_by} after step {self.step:,}; the same command resumes"
        parts = [f"{self.step:,} steps"]
        if self.best and self.best.threshold is not None:
            parts.append(f"best validation {self.best}")
        if self.best_step == 0:
            parts.append("none improved on the model of --init, which stays the best (try a lower --learning-rate)")
        return "; ".join(parts)


def run_training(
    location: str | os.PathLike[str],
    out: Path,
    presets: Sequence[str],
    given: Mapping[str, Any],
    placement: Placement,
    stopper: Stopper,
    launch: Launch,
) -> Ending:
    """`given` are the user's own settings. Only the code that they name is run, and never what a checkpoint names."""
    with ExitStack() as stack:
        with phase("starting the device"):
            device = start_device(placement, launch)
        ranks = stack.enter_context(joined(launch, device, placement.stall_timeout))
        with phase("opening the corpus"):
            run = RunFolder(out)
            corpus = run.open_corpus(location)
            ranks.insist_on_same("corpus", corpus.fingerprint)
        with phase("looking for a checkpoint"):
            if ranks.leads:
                run.refuse_foreign_files()
            lease = stack.enter_context(leased(out)) if ranks.leads else None
            last, best = ranks.leaders(run.checkpoints() if ranks.leads else (None, None))
            stored, done = last or best, last.step if last else 0
        with phase("settling the settings"):
            begun = ranks.leaders(run.settings() if ranks.leads and not stored and run.has_begun() else None)
            origin = open_origin(given["init"], corpus) if given.get("init") and not stored else None
            settings, sampler = settle(presets, given, corpus, stored, begun, origin)
            ranks.insist_on_same("settings", settings)
        if stored:
            check_resumes(out, stored, settings, corpus, placement.extend)
        if done == settings.last_step:
            log.info(f"{out} has already finished")
            forget_run(corpus.path, out)
            return Ending(done, Scores(**best.scores) if best and best.scores else None, best.step if best else None)

        if settings.init is not None and not (last or origin):  # it ended before its first checkpoint
            origin = open_origin(settings.init, corpus)
        all_presets = stored.presets if stored else [*default_presets(presets, corpus), *presets]
        loss, network = own_loss(given.get("loss"), settings), given.get("network")
        net = last.network(network) if last else first_network(settings, corpus, network, origin)
        if origin and PHOTO_PRESETS.keys().isdisjoint(all_presets):  # those suit fine-tuning as they are
            warn_of_changes(settings, origin)
        net.load_state_dict(ranks.leaders(net.state_dict()))  # another node's libraries may round another way
        plan = quickest_plan(net, settings, placement, device, settings.last_step - done, ranks, corpus.radii)
        if device.type == "cpu" and not (presets or network or last):
            refuse_if_too_slow(plan, corpus, out)
        if plan.refusal:
            raise PatchmillError(plan.refusal)
        log.info(f"running {plan.engine.description}")
        if not stored and settings.window is None:  # the one setting that has to wait for the network's memory
            windows = ranks.everyones(plan.storage.widest_window(sampler))
            settings = replace(settings, window=min(filter(None, windows), default=None))
        sampler = sampler.with_window(settings.window)

        try:
            with phase("preparing the data"):
                store = stack.enter_context(closing(plan.storage.open(sampler)))
                validation = open_validation(corpus, plan.engine, settings, ranks)
            with phase("preparing the optimiser"):
                trainer = Trainer(plan.engine, settings, corpus.radii, ranks, loss)
                if last:
                    last.fill(net)  # again, now that the network has the engine's precision
                    load_state(trainer.optimisers, net, last.optimizer)
                    trainer.first_model = last.first_model
            writer = stack.enter_context(closing(Writer(run, lease, settings, corpus, done))) if lease else None
            recorder = Recorder(trainer, writer, corpus, all_presets, last, best, origin)

            start = f"resuming from step {done:,} of" if last else "training for"
            log.info(f"{start} {settings.steps:,} steps of {sampler}")
            rows = ranks.share(settings.batch_size)
            batches = stack.enter_context(closing(stream_batches(sampler, store, done, settings.steps, rows)))
            reason = train_steps(trainer, batches, validation, recorder, stopper, placement.checkpoint_every)
        except torch.OutOfMemoryError as error:
            raise PatchmillError(
                "the GPU ran out of memory; is another process using it? A run may need less with --store mapped, "
                "--decoder torch or --recompute; or start a new run with a smaller batch"
            ) from error
        recorder.finish()
        if ranks.leads and not reason:
            forget_run(corpus.path, out)
        return Ending(recorder.step, recorder.best, recorder.best_step, name_of(reason) if reason else None)
