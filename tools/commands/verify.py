"""Read every byte of a corpus, and name what is damaged.

The exit status is 1 if a file is damaged or missing, or if the corpus differs from a source. An index can be made
again with --rebuild-index. A damaged shard or manifest must be restored from a copy, or ingested again.
"""

import argparse
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict

from patchmill.ingest.base.errors import DamagedCorpusError
from patchmill.ingest.base.url import place_of
from patchmill.ingest.base.wording import Report, counted, first_few, holdings, print_report, written
from patchmill.ingest.build.compare import compare
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.verify import rebuild_indexes, verify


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
    folder, sources, rebuilt = arguments.corpus, arguments.against or [], []
    if arguments.rebuild_index:
        with suppress(DamagedCorpusError):  # the manifest is lost, which `verify` will say
            rebuilt = rebuild_indexes(folder)
    damage = [asdict(entry) for entry in verify(folder)]
    report = {"corpus": str(folder), "ok": False, "checked": None, "rebuilt": rebuilt, "damage": damage, "against": []}
    if not damage:
        corpus = Corpus(folder)
        against = [{"source": source, **asdict(compare(corpus, source))} for source in sources]
        checked = {"files": len(corpus.manifest.files), **corpus.manifest.counts()}
        report |= {"ok": not any(found["differences"] for found in against), "checked": checked, "against": against}
    print_report(report, _lines, as_json=arguments.json)
    return 0 if report["ok"] else 1


def _lines(report: Report) -> Iterator[str]:
    corpus = report["corpus"]
    yield from (f"rebuilt the indexes of {shard}" for shard in report["rebuilt"])
    for damage in report["damage"]:
        yield f"{place_of(corpus) / damage['file']} {damage['what']}"
        if labels := [written(label) for label in damage["identities"]]:
            yield f"  affects {counted(len(labels), 'identity', 'identities')}: {first_few(labels[:10], len(labels))}"
        if damage["confusers"]:
            yield f"  affects {counted(damage['confusers'], 'confuser')}"
    if checked := report["checked"]:
        yield f"{corpus} is whole: its {checked['files']:,} files hold {holdings(checked)}"
    else:
        yield f"{corpus} is damaged, so it was compared with no source; restore it from a copy, or ingest again"
    for found in report["against"]:
        source, compared = found["source"], counted(found["compared"], "patch", "patches")
        if differences := found["differences"]:
            yield f"{source} differs from the corpus: {counted(differences, 'difference')} ({compared} compared)"
            yield from (f"  {example}" for example in found["examples"])
        else:
            yield f"{source} agrees in every label and pixel of {compared}, to within {found['largest_error']:.3g}"
        if found["skipped"] or found["repeats"]:
            yield f"  ingest left out {counted(found['skipped'], 'bad row')} and {counted(found['repeats'], 'repeat')}"
