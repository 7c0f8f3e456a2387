"""What `inspect` says of a source: what is in it, what ingest would take, and how to change that."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import AmbiguousSourceError, DamagedSourceError, PatchmillError
from patchmill.ingest.base.labels import CONFUSER, plain_label
from patchmill.ingest.base.wording import Report, bounded, counted, first_few, holdings, section, written
from patchmill.ingest.build.boards import boards_in
from patchmill.ingest.build.plan import SourceRows
from patchmill.ingest.sources import open_source, outline
from patchmill.ingest.sources.source import Labels, Part, ReadOptions, Source
from patchmill.ingest.sources.splits import checked_split, split_of_part
from patchmill.ingest.sources.survey import survey
from patchmill.tools.inspect.tables import angle_bands, angle_table, split_table

ADVICE = (
    "To read it another way, add --patches-key, --labels-key, --confusers-key or --axes, which --help explains. "
    "Then give `patchmill ingest` the same flags."
)


@dataclass
class _Tally:
    patches: int = 0
    confusers: int = 0
    labels: set[Any] = field(default_factory=set)

    def add(self, labels: Labels, rows: NDArray[np.bool_] | slice) -> None:
        codes = labels.codes[rows]
        labelled = codes[codes != CONFUSER]
        self.patches += len(labelled)
        self.labels.update(plain_label(labels.values[code]) for code in np.unique(labelled).tolist())
        # Rows that merely lack a label are coded as confusers too, and only their number in the whole part is known.
        if loose := len(codes) - len(labelled):
            self.confusers += round(labels.confuser_count * loose / (labels.confuser_count + labels.missing))

    def counts(self) -> dict[str, int]:
        return {"patches": self.patches, "identities": len(self.labels), "confusers": self.confusers}


def source_report(path: Path, options: ReadOptions) -> Report:
    """It raises only if the source's contents cannot be listed. Any later refusal is part of the report."""
    report = {"path": str(path), "kind": "source", **_Tally().counts(), "splits": {}, "tree": outline(path)}
    try:
        return report | _intake(open_source(path, options)) | {"refusal": None, "ok": True}
    except PatchmillError as refusal:
        # All is well if the reader only needs a flag, and has met neither damage nor a wrong flag.
        wrong = isinstance(refusal, DamagedSourceError) or options != ReadOptions()
        return report | {"refusal": str(refusal), "ok": isinstance(refusal, AmbiguousSourceError) or not wrong}


def _intake(source: Source) -> Report:
    found = survey(source)
    tallies: defaultdict[str | None, _Tally] = defaultdict(_Tally)
    parts, warnings = [], found.warnings()
    for part in source.parts:
        try:
            splits = _rows_by_split(source, part)
        except PatchmillError as doubt:
            splits = {None: slice(None)}
            warnings.append(str(doubt))
        if part.labels is None:
            warnings.append(f"{part.file} has patches but no labels, which ingest needs; name them with --labels-key")
        else:
            for split, rows in splits.items():
                tallies[split].add(part.labels, rows)
        parts.append({"file": str(part.file), "key": part.key, "rows": part.rows, "splits": list(filter(None, splits))})

    counts = {split: tally.counts() for split, tally in tallies.items()}
    trained = tallies.get("train", _Tally()).labels
    for split, tally in tallies.items():
        if split not in (None, "train") and (shared := sorted(map(written, tally.labels & trained))):
            warnings.append(f"identities in both train and {split}: {first_few(shared[:5], len(shared))}")
    rows_of_source = SourceRows([source], 0)
    return {
        **{name: sum(some[name] for some in counts.values()) for name in ("patches", "identities", "confusers")},
        "splits": {split: some for split, some in counts.items() if split is not None},
        "unlabelled": found.unlabelled + sum(part.rows for part in source.parts if part.labels is None),
        "boards": sorted(filter(None, set().union(*map(boards_in, source.parts)))),
        "references": int(np.count_nonzero(rows_of_source.is_reference)),
        "angles": angle_bands(rows_of_source.angles),
        "patch_types": sorted({part.patch_type for part in source.parts if part.patch_type}),
        "scales": sorted({part.scale for part in source.parts if part.scale}),
        "format": source.format,
        "reading": [line.strip() for line in found.report()[1:]],
        "parts": parts,
        "warnings": list(dict.fromkeys(warnings)),
        "bad_files": [{"file": str(file), "reason": reason} for file, reason in source.bad_files],
    }


def _rows_by_split(source: Source, part: Part) -> dict[str | None, NDArray[np.bool_] | slice]:
    declared = split_of_part(source.path, part, None)
    if isinstance(declared, str):
        return {checked_split(declared): slice(None)}
    split_of = {name: checked_split(name) for name in dict.fromkeys(declared)}
    splits = np.array([split_of[name] for name in declared])
    return {split: splits == split for split in split_of.values()}


def source_lines(report: Report) -> list[str]:
    tree = section("Contents", report["tree"])
    if report["refusal"]:
        reason = section("Ingest cannot take it as it is", [report["refusal"]]) if report["ok"] else []
        return [report["path"], *tree, *reason, "", ADVICE]
    extras = [f"{report[name]:,} {name}" for name in ("references", "unlabelled") if report[name]]
    bad_files = [f"{bad['file']}: {bad['reason']}" for bad in report["bad_files"]]
    return [
        "; ".join([f"{report['path']}: {report['format']}, {holdings(report)}", *extras]),
        *tree,
        *section("How ingest would read it", report["reading"]),
        *section("Where each part would go", bounded([_part_line(part) for part in report["parts"]], "parts")),
        *section("Splits", split_table(report["splits"])),
        *section("Viewing angles", angle_table(report)),
        *section("Warnings", bounded(report["warnings"], "warnings")),
        *section("Bad files, which stop an ingest unless --skip-bad is given", bounded(bad_files, "files")),
        "",
        ADVICE,
    ]


def _part_line(part: Report) -> str:
    place = ", ".join(filter(None, [part["file"], part["key"]]))
    goal = f"to {', '.join(part['splits'])}" if part["splits"] else "for which --split is needed"
    return f"{place}: {counted(part['rows'], 'row')} {goal}"
