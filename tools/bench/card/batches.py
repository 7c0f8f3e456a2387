"""Whether every store and decoder gives the host's very batches, and how long a step waits for each."""

from contextlib import closing
from itertools import product

import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.batches import Feed
from patchmill.pipeline.decoders.choice import check_decoder
from patchmill.pipeline.devices import HOST
from patchmill.pipeline.stores.choice import open_store
from patchmill.pipeline.stores.mapped import MappedStore
from patchmill.pipeline.stores.resident import ResidentStore
from patchmill.tools.bench.card.runs import workbench_for
from patchmill.tools.bench.card.trial import Failure, Findings, Skip, Trial, unless
from patchmill.tools.bench.loader.corpora import recoded
from patchmill.tools.bench.loader.speed import sampler_for, time_feed
from patchmill.tools.bench.workbench import Workbench
from patchmill.train.settings import Settings

ROUTES = ("resident", "torch"), ("mapped", "torch"), ("streamed", "torch"), ("mapped", "dali"), ("streamed", "dali")
COMPARED = 4
MOST_WAITING_PERCENT = 10
"""Of a step, for plain shards and the torch decoder. The other routes depend on how many cores the job has."""


def batches(trial: Trial) -> Findings:
    bench = workbench_for(trial, rounds=1, width=2 if trial.small else Settings.width)
    corpora = {"plain": bench.corpus, "lz4": recoded(bench.sampler, "lz4", trial.scratch / "lz4")}
    routes = list(ROUTES)
    try:
        check_decoder("dali")
    except PatchmillError:
        routes = [route for route in ROUTES if route[1] != "dali"]
        yield Skip("DALI is not installed, so only the torch decoder was tried")
    for codec, (store, decoder) in product(corpora, routes):
        name = f"{codec}_{store}_{decoder}"
        try:
            yield {name: (figures := _try_route(bench, corpora[codec], store, decoder))}
        except PatchmillError as error:
            yield Failure(f"{name}: {error}")
            continue
        yield from unless(figures["equal_batches"] == COMPARED, f"{name} gives other batches than the host")
        if (codec, decoder) == ("plain", "torch") and not trial.small:
            waits = f"a step waits over {MOST_WAITING_PERCENT}% of its time for {name}"
            yield from unless(figures["waiting_percent_of_step"] <= MOST_WAITING_PERCENT, waits)


def _try_route(bench: Workbench, corpus: Corpus, store: str, decoder: str) -> dict[str, float]:
    sampler = sampler_for(corpus, bench.settings)
    host = Feed(sampler, MappedStore(corpus, HOST))
    feed = Feed(sampler, open_store(sampler, bench.device, store, 0, decoder))
    with closing(feed.store):
        if isinstance(feed.store, ResidentStore):
            feed.store.wait()
        equal = 0
        for ours, theirs in zip(feed.stream(0, COMPARED), host.stream(0, COMPARED), strict=True):
            bench.step(ours)  # so that the next batch arrives while the GPU is busy
            equal += torch.equal(ours.patches.cpu(), theirs.patches) and torch.equal(ours.labels.cpu(), theirs.labels)
        return {"equal_batches": equal} | time_feed(bench, feed)
