"""From a corpus and settings to the parts of a run."""

from dataclasses import replace

import torch

from patchmill.ingest.corpus import Corpus
from patchmill.ingest.progress import log
from patchmill.pipeline import chance
from patchmill.pipeline.batches import Feed, open_store
from patchmill.pipeline.devices import device_name, free_memory
from patchmill.pipeline.sampler import Sampler
from patchmill.train.checkpoint import new_network
from patchmill.train.division import shared_with_train, training_sampler, validation_judges
from patchmill.train.engine import Engine
from patchmill.train.memory import check_fits
from patchmill.train.network import DescriptorNet
from patchmill.train.scoring import Examination, chunk_size
from patchmill.train.settings import Settings


def resolve(settings: Settings, corpus: Corpus) -> tuple[Settings, Sampler]:
    """The settings with the batch that this corpus can fill, and the run's length in steps."""
    sampler = training_sampler(corpus, settings)
    steps = settings.steps or settings.epochs * sampler.steps_per_epoch
    return replace(settings, identities=sampler.identities, confusers=sampler.confusers, steps=steps), sampler


def first_network(settings: Settings, corpus: Corpus) -> DescriptorNet:
    torch.manual_seed(chance.key(settings.seed, "weights"))
    return new_network(settings, corpus.channels, corpus.shape)


def open_feed(sampler: Sampler, engine: Engine, settings: Settings, store: str) -> Feed:
    device = engine.device
    where = device_name(device) if device.type == "cuda" else "this machine"
    needed = check_fits(settings, engine.net.size, engine.dtype.itemsize, engine.fast, free_memory(device), where)
    return Feed(sampler, open_store(sampler, device, store, reserve=needed * 5 // 4))


def open_examination(corpus: Corpus, engine: Engine, settings: Settings) -> Examination | None:
    if not settings.validate_every:
        return None
    judges = validation_judges(corpus)
    if judges is None:
        log.warning("there is no validation split, and too few identities to hold any out: training without validation")
        return None
    if judges.held_out:
        reason = "the val split has too few identities" if "val" in corpus.splits else "there is no validation split"
        log.warning(f"{reason}, so training holds out {judges.description}")
    if shared := shared_with_train(corpus, judges):
        log.warning(f"{shared:,} identities are in both train and val, so validation flatters the model")
    # A forward pass is a third of a step, so three batches' worth cost one step in every fifty.
    draw = judges.sample(corpus, min(8192, max(64, 3 * settings.batch_size)))
    log.info(f"validating every {settings.validate_every} steps on a fixed sample of {len(draw.labels):,} patches")
    return Examination(corpus, draw, engine, min(chunk_size(engine), settings.batch_size))
