"""Read every byte of a corpus, and name what is damaged.

The exit status is 1 if a file is damaged or missing, or if the corpus differs from a source. An index can be made
again with --rebuild-index. A damaged shard or manifest must be restored from a copy, or ingested again.
"""

import argparse
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict

from patchmill.ingest.base.errors import DamagedCorpusError
from patchmill.ingest.base.progress import format_bytes
from patchmill.ingest.base.url import Place, place_of
from patchmill.ingest.base.wording import Report, counted, first_few, holdings, print_report, written
from patchmill.ingest.build.compare import compare
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.sample import label_from_json
from patchmill.ingest.corpus.verify import Damage, rebuild_indexes, verify

NAMED_IDENTITIES = 10
"""For each damaged file, in text. JSON names them all."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", type=place_of, metavar="CORPUS", help="the corpus's folder or URL")
    about = (
        "also compare every label, pixel, mask, reference and angle with this source, which is read with the flags "
        "that ingest used; may be given several times"
    )
    add("--against", action="append", metavar="SOURCE", help=about)
    add("--rebuild-index", action="store_true", help="first make lost or damaged indexes again from their shards")
    add("--json", action="store_true", help="print JSON, with every identity affected")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> int:
    report = _examine(arguments.corpus, arguments.against or [], arguments.rebuild_index)
    print_report(report, _lines, as_json=arguments.json)
    return 0 if report["ok"] else 1


def _examine(folder: Place, sources: list[str], rebuild: bool) -> Report:
    rebuilt = []
    if rebuild:
        with suppress(DamagedCorpusError):  # the manifest is lost, which `verify` will say
            rebuilt = rebuild_indexes(folder)
    damage = verify(folder)
    corpus = None if damage else Corpus(folder)
    against = [{"source": source, **asdict(compare(corpus, source))} for source in sources] if corpus else []
    return {
        "corpus": str(folder),
        "ok": not damage and not any(comparison["differences"] for comparison in against),
        "checked": _extent(corpus) if corpus else None,
        "rebuilt": rebuilt,
        "damage": [_with_plain_labels(entry) for entry in damage],
        "against": against,
        "not_compared": sources if damage else [],
    }


def _extent(corpus: Corpus) -> dict[str, int]:
    files = corpus.manifest.files
    return {"files": len(files), "bytes": sum(entry.size for entry in files.values()), **corpus.manifest.counts()}


def _with_plain_labels(damage: Damage) -> Report:
    return asdict(damage) | {"identities": [label_from_json(json.loads(label)) for label in damage.identities]}


def _lines(report: Report) -> Iterator[str]:
    corpus = report["corpus"]
    for shard in report["rebuilt"]:
        yield f"rebuilt the indexes of {shard}"
    for damage in report["damage"]:
        yield from _damage_lines(corpus, damage)
    if checked := report["checked"]:
        yield (
            f"{corpus} is whole: {checked['files']:,} files ({format_bytes(checked['bytes'])}) have their checksums, "
            f"and the indexes agree with the shards on {holdings(checked)}"
        )
    else:
        files = counted(len(report["damage"]), "file")
        yield f"{corpus} is damaged in {files}; where no remedy is named above, restore from a copy or ingest again"
    for comparison in report["against"]:
        yield from _comparison_lines(comparison)
    for source in report["not_compared"]:
        yield f"{source} was not compared; mend the damage first"


def _damage_lines(corpus: str, damage: Report) -> Iterator[str]:
    yield f"{place_of(corpus) / damage['file']} {damage['what']}"
    if labels := damage["identities"]:
        named = first_few([written(label) for label in labels[:NAMED_IDENTITIES]], len(labels))
        yield f"  affects {counted(len(labels), 'identity', 'identities')}: {named}"
        if len(labels) > NAMED_IDENTITIES:
            yield "  (--json names them all)"
    if damage["confusers"]:
        yield f"  affects {counted(damage['confusers'], 'confuser')}"


def _comparison_lines(comparison: Report) -> Iterator[str]:
    source, examples = comparison["source"], comparison["examples"]
    compared = counted(comparison["compared"], "patch", "patches")
    if differences := comparison["differences"]:
        some = f", the first {len(examples)} of them" if differences > len(examples) > 1 else ""
        yield f"{source} differs from the corpus: {counted(differences, 'difference')} ({compared} compared){some}:"
        yield from (f"  {example}" for example in examples)
    else:
        line = (
            f"{source} agrees with the corpus in every label and pixel of {compared}, "
            f"with a rounding error of {comparison['largest_error']:.3g} at most"
        )
        if comparison["skipped"]:
            line += f"; {counted(comparison['skipped'], 'bad row')} skipped"
        if comparison["repeats"]:
            line += f"; {counted(comparison['repeats'], 'row')} held from another file"
        yield line
