"""What `inspect` says of a corpus: the facts, and the same facts as text."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from functools import reduce
from operator import or_
from pathlib import Path

import numpy as np

from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.base.wording import Report, bounded, counted, first_few, holdings, origin, section, table, written
from patchmill.ingest.build.boards import stored_boards
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.runs import prunable
from patchmill.ingest.corpus.source_order import pairs_of
from patchmill.tools.inspect.hazards import find_hazards
from patchmill.tools.inspect.tables import angle_bands, angle_table, split_table

ADVICE = {
    "leaked_identities": "Scores will be too good. If labels are equal by chance, ingest with --equal-labels distinct.",
    "copies_under_different_identities": "The loss pushes each from its copy. Merge the identities, or drop a copy.",
    "copies_within_an_identity": "Each matches its copy perfectly, so scores will be too good. Drop the copies.",
    "copies_of_views_among_confusers": "The loss pushes each away from its own copy. Drop the confuser.",
    "copies_among_confusers": "They are drawn more often than the others. Keep one of each.",
    "copies_across_splits": "Scores will be too good. Keep each patch in one split.",
    "flat_patches": "Every pixel is equal, so they all get the same descriptor. Drop them.",
    "single_view_identities": "Training never draws them. Add views, or make them confusers.",
    "transposed_sources": "A log-polar patch's rows must be the angle. Ingest again with h and w swapped in --axes.",
}


def corpus_report(corpus: Corpus) -> Report:
    manifest, boards = corpus.manifest, defaultdict(list)
    for board, split in sorted(pair for pair in stored_boards(corpus) if pair[0] is not None):
        boards[split].append(board)
    views, identities = np.unique(corpus.views[corpus.identities()], return_counts=True)
    return {
        "path": str(corpus.path),
        "kind": "corpus",
        **manifest.counts(),
        "splits": corpus.splits,
        **asdict(manifest.encoding),
        "detector": corpus.detector,
        "boards": boards,
        "held_boards": manifest.held_boards,
        "references": sum(shard.references for shard in manifest.shards),
        "references_by_split": {split: _references(corpus, split) for split in corpus.splits if corpus.has_references},
        "angles": angle_bands(np.asarray(corpus.patch_index["angle"])) if corpus.has_angles else {},
        "views": dict(zip(views.tolist(), identities.tolist(), strict=True)),
        "shards": len(manifest.shards),
        "bytes": {
            "total": sum(entry.size for entry in manifest.files.values()),
            "shards": sum(manifest.files[shard.tar].size for shard in manifest.shards),
            "prunable": sum(prunable(corpus.path, manifest).values()) if isinstance(corpus.path, Path) else 0,
        },
        "precision": asdict(reduce(or_, (shard.precision for shard in manifest.shards))),
        "sources": [{"name": source.name, "format": source.format, "rows": source.rows} for source in manifest.sources],
        "skipped": {"count": manifest.skipped, "files": [name for name in manifest.files if name.endswith(".jsonl")]},
        "pairs": {name: len(pairs) for name, pairs in pairs_of(corpus).items()},
        "hazards": find_hazards(corpus),
    }


def _references(corpus: Corpus, split: str) -> dict[str, int]:
    identities = corpus.identities(split)
    references = np.add.reduceat(np.asarray(corpus.patch_index["reference"].fill_null(False)), corpus.first_patch)
    references = references[identities]
    return {
        "references": int(references.sum()),
        "identities_without": int(np.count_nonzero(references == 0)),
        "identities_with_nothing_else": int(np.count_nonzero(references == corpus.views[identities])),
    }


def corpus_lines(report: Report) -> list[str]:
    boards = [
        f"{split}: {first_few(list(map(written, names[:12])), len(names))}" for split, names in report["boards"].items()
    ]
    sources = [f"{s['name']}: {s['format']}, {counted(s['rows'], 'row')}" for s in report["sources"]]
    pairs = [f"{name}: {counted(count, 'pair')}" for name, count in report["pairs"].items()]
    return [
        f"{report['path']}: a corpus of {holdings(report)}",
        *section("Splits", split_table(report["splits"])),
        *section("Boards", boards),
        *section("References", split_table(report["references_by_split"])),
        *section("Views per identity", _histogram(report["views"])),
        *section("Viewing angles", angle_table(report)),
        *section("Storage", list(_storage_lines(report))),
        *section("Sources", bounded(sources, "sources")),
        *section(f"Skipped on ingest: {report['skipped']['count']:,}, which are listed in", report["skipped"]["files"]),
        *section("Benchmark pairs", bounded(pairs, "lists")),
        *section("What will harm training", list(_hazard_lines(report["hazards"])) or ["nothing found"]),
    ]


def _histogram(identities_by_views: dict[int, int]) -> list[str]:
    """A row for each number of views, or for each doubling where those are many."""
    rows: Counter[str] = Counter()
    for views, identities in identities_by_views.items():
        low = 2 ** (views.bit_length() - 1)
        rows[str(views) if len(identities_by_views) <= 12 or views == 1 else f"{low}–{2 * low - 1}"] += identities
    return table([("views", "identities"), *rows.items()])


def _storage_lines(report: Report) -> Iterator[str]:
    (height, width), sizes = report["shape"], report["bytes"]
    geometry = "log-polar" if report["log_polar"] else "Cartesian"
    channels = "with a validity mask" if report["channels"] == 2 else "one channel"
    yield f"{height}×{width}, {geometry}, {channels}, {report['pixels']}, {report['codec'] or 'uncompressed'}"
    if report["radii"]:
        yield "radii of {:g} to {:g} sigmas".format(*report["radii"])
    if report["detector"]:
        yield f"cut with --detector {report['detector']}"
    yield "values span {low:.4g} to {high:.4g}".format_map(report["precision"])
    yield "quantisation error ≤ {error:.3g}, {relative_error:.3%} of a patch's range".format_map(report["precision"])
    yield f"{format_bytes(sizes['total'])} on disk, in {counted(report['shards'], 'shard')} and the indexes"
    if sizes["prunable"]:
        yield f"`patchmill prune {report['path']}` would free {format_bytes(sizes['prunable'])} of replaced shards"


def _hazard_lines(hazards: dict[str, Report]) -> Iterator[str]:
    for kind, hazard in hazards.items():
        if hazard["count"]:
            yield f"{kind.replace('_', ' ')}: {hazard['count']:,}. {ADVICE[kind]}"
            yield from (f"  - {' and '.join(map(_patch, example))}" for example in hazard["examples"])


def _patch(patch: Report) -> str:
    name = "a confuser" if patch["identity"] is None else written(patch["identity"])
    return f"{name} in {patch['split']} ({origin(patch)})"
