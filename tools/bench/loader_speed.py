"""Each store alone, and how long training waits for it."""

import argparse
import time
from contextlib import closing
from typing import Any

from patchmill.ingest.corpus import Corpus
from patchmill.ingest.errors import PatchmillError
from patchmill.ingest.progress import log
from patchmill.pipeline.resident_store import ResidentStore
from patchmill.tools.bench.workbench import Workbench, workbench
from patchmill.train.assembly import open_feed
from patchmill.train.division import training_sampler


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    with workbench(arguments) as bench:
        return bench.describe() | {store: _measure_store(bench, store) for store in ("mapped", "resident")}


def _measure_store(bench: Workbench, store: str) -> dict[str, Any]:
    log.info(f"timing the {store} store")
    # Opened afresh, so that every identity's checksum is verified on the clock, as in a run's first epoch.
    sampler = training_sampler(Corpus(bench.corpus.path), bench.settings)
    results: dict[str, Any] = {}
    began = time.perf_counter()
    try:
        feed = open_feed(sampler, bench.engine, bench.settings, store)
    except PatchmillError as error:
        return {"not_measured": str(error)}
    with closing(feed.store), closing(feed.stream(0, None)) as batches:
        if isinstance(feed.store, ResidentStore):
            feed.store.wait()
            results["loading_s"] = time.perf_counter() - began
        waits: list[float] = []

        def step() -> None:
            asked = time.perf_counter()
            batch = next(batches)
            waits.append(time.perf_counter() - asked)
            bench.step(batch)

        bench.round_ms(step, 2)
        step_ms = bench.round_ms(step, bench.rounds * bench.round_steps)
        # The host's wait bounds the GPU's from above, since the host runs a step ahead.
        wait_ms = sum(waits[2:]) / len(waits[2:]) * 1e3
        batch = next(batches)
        return results | {
            "step_ms": step_ms,
            "step_without_loading_ms": bench.round_ms(lambda: bench.step(batch), bench.rounds * bench.round_steps),
            "waiting_ms": wait_ms,
            "waiting_percent_of_step": 100 * wait_ms / step_ms,
            "patches_per_second_alone": len(batch.labels) / bench.median_ms(lambda: next(batches), 20) * 1e3,
        }
