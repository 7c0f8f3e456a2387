"""Each store and decoder alone, how long training waits for it, assembly beside stock readers, and streaming."""

import argparse
import time
from contextlib import closing
from typing import Any

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.batches import Feed
from patchmill.pipeline.sampling.sampler import Sampler
from patchmill.pipeline.stores.choice import open_store
from patchmill.pipeline.stores.resident import ResidentStore
from patchmill.tools.bench.loader.assembly import measure_assembly
from patchmill.tools.bench.loader.corpora import USERS_SHARDS, USERS_VIEWS, noise_corpus, recoded
from patchmill.tools.bench.loader.streaming import measure_streaming
from patchmill.tools.bench.workbench import Workbench, workbench
from patchmill.train.settings import Settings, layered

CODECS = {None: "plain", "lz4": "lz4"}
WHOLE_BATCH_BYTES = 16 * 10**9


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    with workbench(arguments) as bench:
        recipe, _ = layered(vars(arguments))  # where no network runs, even a CPU can have the whole batch
        streaming = _streaming(bench, recipe, arguments)  # first, since shards that are mapped cannot be evicted
        own, sampler = bench.corpus.manifest.encoding.codec, sampler_for(bench.corpus, bench.settings)
        corpora = {
            name: bench.corpus if codec == own else recoded(sampler, codec, bench.scratch / name)
            for codec, name in CODECS.items()
        }
        decoders = {
            name: {decoder: _measure_store(bench, corpus, "mapped", decoder) for decoder in ("torch", "dali")}
            for name, corpus in corpora.items()
        }
        resident = _measure_store(bench, bench.corpus, "resident", "torch")

        plain = corpora["plain"]
        if arguments.corpus is None:
            plain = noise_corpus(recipe.identities, recipe.confusers, bench.scratch / "noise")
        elif plain.remote:  # DALI's reader takes only local files
            plain = recoded(sampler_for(plain, recipe), None, bench.scratch / "local")
        return bench.describe() | {
            "mapped": decoders[CODECS[own]]["torch"],
            "resident": resident,
            "decoders": decoders,
            "assembly": measure_assembly(sampler_for(plain, recipe), bench.clock.rounds),
            "streaming": streaming,
        }


def _streaming(bench: Workbench, recipe: Settings, arguments: argparse.Namespace) -> dict[str, Any]:
    """A budget of a tenth of the corpus must hold a few batches too, so a small corpus gets a smaller batch."""
    corpus, identities, confusers = bench.corpus, recipe.identities, recipe.confusers
    try:
        if arguments.corpus is None:
            share = min(1, arguments.streamed_size / WHOLE_BATCH_BYTES)
            identities, confusers = max(2, int(identities * share)), int(confusers * share)
            batches = max(1, arguments.streamed_size // ((identities * USERS_VIEWS + confusers) * 4096))
            corpus = noise_corpus(identities, confusers, bench.scratch / "streamed", batches, 2 * USERS_SHARDS)
        shape: dict[str, Any] = {"identities": identities, "views": recipe.views, "confusers": confusers}
        return measure_streaming(corpus.path, **shape, device=str(bench.device))
    except PatchmillError as error:
        return {"not_measured": str(error)}


def sampler_for(corpus: Corpus, settings: Settings) -> Sampler:
    return Sampler(
        corpus, identities=settings.identities, views=settings.views, confusers=settings.confusers, seed=settings.seed
    )


def _measure_store(bench: Workbench, corpus: Corpus, store: str, decoder: str) -> dict[str, Any]:
    log.info(f"timing the {store} store, with {decoder} decoding {CODECS[corpus.manifest.encoding.codec]} patches")
    # Opened afresh, so that every identity's checksum is verified on the clock, as in a run's first epoch.
    sampler = sampler_for(Corpus(corpus.path), bench.settings)
    results: dict[str, Any] = {}
    began = time.perf_counter()
    try:
        feed = Feed(sampler, open_store(sampler, bench.device, store, decoder=decoder))
    except PatchmillError as error:
        return {"not_measured": str(error)}
    with closing(feed.store):
        if isinstance(feed.store, ResidentStore):
            feed.store.wait()
            results["loading_s"] = time.perf_counter() - began
        return results | time_feed(bench, feed)


def time_feed(bench: Workbench, feed: Feed) -> dict[str, float]:
    clock, waits = bench.clock, []
    with closing(feed.stream(0, None)) as batches:

        def step() -> None:
            asked = time.perf_counter()
            batch = next(batches)
            waits.append(time.perf_counter() - asked)
            bench.step(batch)

        clock.round_ms(step, 2)
        step_ms = clock.round_ms(step, clock.rounds * clock.round_steps)
        # The host's wait bounds the GPU's from above, since the host runs a step ahead.
        wait_ms = sum(waits[2:]) / len(waits[2:]) * 1e3
        batch = next(batches)
        return {
            "step_ms": step_ms,
            "step_without_loading_ms": clock.round_ms(lambda: bench.step(batch), clock.rounds * clock.round_steps),
            "waiting_ms": wait_ms,
            "waiting_percent_of_step": 100 * wait_ms / step_ms,
            "patches_per_second_alone": len(batch.labels) / clock.median_ms(lambda: next(batches), 20) * 1e3,
        }
