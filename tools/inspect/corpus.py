"""What `inspect` says of a corpus: the facts, and the same facts as text."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from functools import reduce
from itertools import islice
from operator import or_
from pathlib import Path

import numpy as np

from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.base.wording import Report, bounded, counted, holdings, section, split_table, table, written
from patchmill.ingest.corpus.pairs import pairs_of
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.runs import prunable
from patchmill.tools.inspect.annotations import angle_lines, annotations_report, board_lines, reference_lines
from patchmill.tools.inspect.hazards import EXAMPLES, find_hazards
from patchmill.tools.inspect.unwarp import octaves_between

HISTOGRAM_BARS = 12
BAR_LENGTH = 40

HAZARDS = {
    "leaked_identities": (
        "identities in both train and a held-back split",
        "Scores there will flatter the model. If the labels are equal by chance, ingest with --equal-labels distinct.",
    ),
    "copies_under_different_identities": (
        "identical patches under different identities",
        "The loss pushes each away from its own copy. Merge the identities, or drop a copy.",
    ),
    "copies_within_an_identity": (
        "identical patches within one identity",
        "Each matches its copy perfectly, which flatters the scores. Drop the copies.",
    ),
    "copies_of_views_among_confusers": (
        "labelled patches with an identical copy among the confusers",
        "The loss pushes each away from its own copy. Drop the confuser.",
    ),
    "copies_among_confusers": (
        "identical patches among the confusers",
        "They are drawn more often than the others. Keep one of each.",
    ),
    "copies_across_splits": (
        "identical patches in different splits",
        "Scores will flatter the model. Keep each patch in one split.",
    ),
    "flat_patches": (
        "flat patches",
        "Every pixel is equal, so they all get the same descriptor. Drop them.",
    ),
    "single_view_identities": (
        "identities with a single view",
        "They have no matching view, so training never draws them. Add views, or make them confusers.",
    ),
    "transposed_sources": (
        "sources whose log-polar patches look transposed",
        "Rows must be the angle. Ingest again with h and w swapped in --axes.",
    ),
}


def corpus_report(corpus: Corpus) -> Report:
    manifest, encoding = corpus.manifest, corpus.manifest.encoding
    views, identities = np.unique(corpus.views[corpus.identities()], return_counts=True)
    return {
        "path": str(corpus.path),
        "kind": "corpus",
        **manifest.counts(),
        "splits": corpus.splits,
        **asdict(encoding),
        **annotations_report(corpus),
        "views": dict(zip(views.tolist(), identities.tolist(), strict=True)),
        "shards": len(manifest.shards),
        "bytes": _sizes(corpus),
        "precision": asdict(reduce(or_, (shard.precision for shard in manifest.shards))),
        "sources": [{"name": source.name, "format": source.format, "rows": source.rows} for source in manifest.sources],
        "skipped": {
            "count": manifest.skipped,
            "files": _skip_lists(corpus),
            "examples": list(islice(_skipped_rows(corpus), EXAMPLES)),
        },
        "pairs": {name: len(pairs) for name, pairs in pairs_of(corpus).items()},
        "hazards": find_hazards(corpus),
    }


def _sizes(corpus: Corpus) -> dict[str, int]:
    files = corpus.manifest.files
    total = sum(entry.size for entry in files.values())
    shards = sum(files[shard.tar].size for shard in corpus.manifest.shards)
    return {
        "total": total,
        "shards": shards,
        "indexes": total - shards,
        "prunable": sum(prunable(corpus.path, corpus.manifest).values()) if isinstance(corpus.path, Path) else 0,
    }


def _skip_lists(corpus: Corpus) -> list[str]:
    return [name for name in corpus.manifest.files if name.endswith(".jsonl")]


def _skipped_rows(corpus: Corpus) -> Iterator[Report]:
    for name in _skip_lists(corpus):
        data = corpus.folder.read(name)
        yield from map(json.loads, data.tobytes().splitlines())


def corpus_lines(report: Report) -> list[str]:
    sources = [f"{s['name']}: {s['format']}, {counted(s['rows'], 'row')}" for s in report["sources"]]
    pairs = [f"{name}: {counted(count, 'pair')}" for name, count in report["pairs"].items()]
    return [
        f"{report['path']}: a corpus of {holdings(report)}",
        *section("Splits", split_table(report["splits"])),
        *section("Boards", board_lines(report["boards"])),
        *section("References", reference_lines(report["references_by_split"])),
        *section("Views per identity", _histogram(report["views"])),
        *section("Viewing angles", angle_lines(report)),
        *section("Storage", list(_storage_lines(report))),
        *section("Sources", bounded(sources, "sources")),
        *section("Skipped on ingest", _skipped_lines(report["skipped"])),
        *section("Benchmark pairs", bounded(pairs, "lists")),
        *section("What will harm training", list(_hazard_lines(report["hazards"])) or ["nothing found"]),
    ]


def _histogram(identities_by_views: dict[int, int]) -> list[str]:
    """A bar for each number of views, or for each doubling where those are many."""
    if not identities_by_views:
        return []
    exact = len(identities_by_views) <= HISTOGRAM_BARS
    bars: Counter[str] = Counter()
    for views, identities in identities_by_views.items():
        low = 2 ** (views.bit_length() - 1)
        bars[str(views) if exact or views == 1 else f"{low}–{2 * low - 1}"] += identities
    lines, tallest = table([("views", "identities"), *bars.items()]), max(bars.values())
    drawn = ("#" * math.ceil(BAR_LENGTH * identities / tallest) for identities in bars.values())
    return [lines[0], *map("  ".join, zip(lines[1:], drawn, strict=True))]


def _storage_lines(report: Report) -> Iterator[str]:
    (height, width), precision = report["shape"], report["precision"]
    size = {name: format_bytes(count) for name, count in report["bytes"].items()}
    geometry = "log-polar" if report["log_polar"] else "Cartesian"
    channels = "two channels (with a validity mask)" if report["channels"] == 2 else "one channel"
    yield f"{height}×{width}, {geometry}, {channels}, {report['pixels']}, {report['codec'] or 'uncompressed'}"
    if radii := report["radii"]:
        octaves = f", {octaves_between(radii):.2f} octaves" if report["log_polar"] else ""
        yield f"radii of {radii[0]:g} to {radii[1]:g} sigmas{octaves}"
    error = "stored exactly, with no quantisation error"
    if precision["error"]:
        error = f"quantisation error ≤ {precision['error']:.3g}, {precision['relative_error']:.3%} of a patch's range"
    yield f"values span {precision['low']:.4g} to {precision['high']:.4g}; {error}"
    shards = counted(report["shards"], "shard")
    yield f"{size['total']} on disk: {size['shards']} in {shards}, {size['indexes']} in indexes"
    if report["bytes"]["prunable"]:
        yield f"`patchmill prune {report['path']}` would free {size['prunable']} of replaced shards"


def _skipped_lines(skipped: Report) -> list[str]:
    if not skipped["count"]:
        return []
    count = counted(skipped["count"], "bad patch or file", "bad patches or files")
    return [
        f"{count}, listed in {', '.join(skipped['files'])}",
        *(f"  {_origin(row)}: {row['reason']}" for row in skipped["examples"]),
    ]


def _hazard_lines(hazards: dict[str, Report]) -> Iterator[str]:
    for kind, hazard in hazards.items():
        if hazard["count"]:
            what, advice = HAZARDS[kind]
            yield f"{what}: {hazard['count']:,}"
            yield f"  {advice}"
            yield from (f"  - {' and '.join(map(_patch, example))}" for example in hazard["examples"])


def _patch(patch: Report) -> str:
    name = "a confuser" if patch["identity"] is None else written(patch["identity"])
    return f"{name} in {patch['split']} ({_origin(patch)})"


def _origin(place: Report) -> str:
    return ", ".join(filter(None, [place["file"], place.get("key"), f"row {place['row']}" if "row" in place else ""]))
