"""What `eval` prints."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from patchmill.ingest.base.wording import Report, bounded, counted, holdings, section, table, written
from patchmill.tools.scores.names import SCORE_NAMES, difference, figure, interval, verdict, worst_first


def model_lines(name: str, result: Report, scored: str) -> Iterator[str]:
    model = written(name) if Path(name).suffix else "Raw pixels"
    model = model if result["step"] is None else f"The model of step {result['step']:,}"
    yield f"{model}, on {holdings(result)}: {'a sample' if result['sampled'] else 'all'} of {scored}"
    columns = {"score": result}
    if "without_masks" in result:
        columns = {"with masks": result, "without, as exported": result["without_masks"]}
    yield from ["", *_side_by_side(columns)]
    yield from _references(columns)

    if len(result["boards"]) > 1:
        header = ["board", "identities", "FPR95 within", "95% interval", "top-1", "95% interval", "mAP"]
        boards = [
            [written(name), board["identities"]]
            + [show(board, score) for score in ("fpr95", "top1") for show in (figure, interval)]
            + [figure(board, "map")]
            for name, board in worst_first(result["boards"])
        ]
        first, *others = table([header, *boards])
        yield from section("By board, worst first", [first, *bounded(others, "boards")])
    yield from _benchmarks(result, "")


def comparison_lines(report: Report, scored: str) -> Iterator[str]:
    columns = {}
    for name, result in report["models"].items():
        columns[written(name)] = result
        if "without_masks" in result:
            columns[f"{written(name)} without masks"] = result["without_masks"]
    first_name, first = next(iter(columns.items()))
    yield f"On {holdings(first)}: {'a sample' if first['sampled'] else 'all'} of {scored}"
    yield from ["", *_side_by_side(columns)]
    yield from _references(columns)
    for name, found in report["differences"].items():
        kinds = {"": found, "references: ": found.get("reference", {"intervals": ()})}
        rows = [
            [kind + SCORE_NAMES[score], difference(some, score), verdict(some, score)]
            for kind, some in kinds.items()
            for score in some["intervals"]
        ]
        header = ["", "points (paired 95% interval)", f"{written(name)} is"]
        yield from section(f"{written(name)} minus {first_name}", table([header, *rows]))
    for name, result in columns.items():
        yield from _benchmarks(result, f"{name}: ")


def scene_lines(report: Report) -> list[str]:
    """The first row is the baseline's."""
    scenes = report["scenes"]
    totals: Counter[str] = Counter()
    for scene in scenes.values():
        totals.update(scene["right"])
    baseline, rows = next(iter(totals.values())), []
    for name, total in totals.items():
        gain = f"{total / baseline - 1:+.0%}" if baseline else "none"
        rows.append([written(name), *(scene["right"][name] for scene in scenes.values()), total, gain])
    pairs = counted(sum(scene["pairs"] for scene in scenes.values()), "pair")
    title = f"correct mutual matches in {pairs} of photos, at the same {report['keypoints']:,} keypoints at most"
    return [title, *table([["", *map(written, scenes), "total", "gain"], *rows])]


def _side_by_side(columns: dict[str, Report]) -> list[str]:
    header = ["", *(cell for name in columns for cell in (name, "95% interval"))]
    rows = [
        [SCORE_NAMES[score], *(show(scores, score) for scores in columns.values() for show in (figure, interval))]
        for score in next(iter(columns.values()))["intervals"]
    ]
    return table([header, *rows])


def _references(columns: dict[str, Report]) -> Iterator[str]:
    if "reference" not in (first := next(iter(columns.values()))):
        return
    references, patches = first["reference"]["references"], first["reference"]["patches"]
    title = f"From {counted(references, 'reference')} to {counted(patches, 'image patch', 'image patches')}"
    yield from section(title, _side_by_side({name: scores["reference"] for name, scores in columns.items()}))
    for name, scores in columns.items():
        if bands := scores.get("angles"):
            shown = [score for score in SCORE_NAMES if score in next(iter(bands.values()))]
            rows = [
                [f"{band}°", found["patches"], figure(found, "fpr95"), interval(found, "fpr95")]
                + [figure(found, score) for score in shown[1:]]
                for band, found in bands.items()
            ]
            header = ["angle", "patches", "FPR95", "95% interval", *(SCORE_NAMES[score] for score in shown[1:])]
            title = f"By viewing angle: {name}" if len(columns) > 1 else "By viewing angle"
            yield from section(title, table([header, *rows]))


def _benchmarks(result: Report, prefix: str) -> Iterator[str]:
    if lists := result["pair_lists"]:
        pairs = [[written(name), scores["pairs"], figure(scores, "fpr95")] for name, scores in lists.items()]
        yield from section(f"{prefix}PhotoTour", table([["list", "pairs", "FPR95"], *pairs]))
    if task := result["hpatches"]:
        over = f"{counted(task['image_pairs'], 'image pair')} of {counted(task['sequences'], 'sequence')}"
        means = [[noise, f"{task[noise]:.2%}"] for noise in ("easy", "hard", "tough", "mean") if noise in task]
        yield from section(f"{prefix}HPatches matching, mAP over {over}", table(means))
