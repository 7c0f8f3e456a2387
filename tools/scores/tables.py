"""What `eval` prints for a corpus."""

from collections.abc import Iterator

from patchmill.ingest.base.wording import Report, bounded, counted, holdings, section, table, written
from patchmill.tools.scores.names import SCORE_NAMES, difference, figure, interval, verdict, worst_first

FLATTERED = "was trained on this data, so its score flatters it"


def score_lines(models: dict[str, Report], differences: dict[str, Report], scored: str) -> Iterator[str]:
    """Each model's scores by its name, and its differences from the first."""
    models = {written(name): scores for name, scores in models.items()}
    first_name, first = next(iter(models.items()))
    yield f"On {holdings(first)}: {'a sample' if first['sampled'] else 'all'} of {scored}"
    yield from ["", *_side_by_side(models)]
    yield from (f"{name} {FLATTERED}" for name, scores in models.items() if scores.get("learnt"))
    if reference := first.get("reference"):
        title = f"From {counted(reference['references'], 'reference')} to {reference['patches']:,} image patches"
        yield from section(title, _side_by_side({name: scores["reference"] for name, scores in models.items()}))
    for name, found in differences.items():
        kinds = {"": found, "references: ": found.get("reference", {"intervals": ()})}
        rows = [
            [kind + SCORE_NAMES[score], difference(some, score), verdict(some, score)]
            for kind, some in kinds.items()
            for score in some["intervals"]
        ]
        header = ["", "points (paired 95% interval)", f"{written(name)} is"]
        yield from section(f"{written(name)} minus {first_name}", table([header, *rows]))

    for name, scores in models.items():
        yield from section(f"By viewing angle: {name}", _groups("degrees", "patches", scores.get("angles", {})))
        if len(scores["boards"]) > 1:
            heads, *boards = _groups("board", "identities", dict(worst_first(scores["boards"])))
            yield from section(f"By board, lowest mAP first: {name}", [heads, *bounded(boards, "boards")])
        yield from section(f"PhotoTour: {name}", _groups("list", "pairs", scores["pair_lists"]))
        if task := scores["hpatches"]:
            over = f"{counted(task['image_pairs'], 'image pair')} of {counted(task['sequences'], 'sequence')}"
            means = [[noise, f"{task[noise]:.2%}"] for noise in ("easy", "hard", "tough", "mean") if noise in task]
            yield from section(f"HPatches matching, mAP over {over}: {name}", table(means))


def _side_by_side(columns: dict[str, Report]) -> list[str]:
    header = [""]
    for name, scores in columns.items():
        header += [f"{name} (step {scores['step']:,})" if scores.get("step") else name, "95% interval"]
    rows = [
        [SCORE_NAMES[score], *(show(scores, score) for scores in columns.values() for show in (figure, interval))]
        for score in next(iter(columns.values()))["intervals"]
    ]
    return table([header, *rows])


def _groups(kind: str, size: str, groups: dict[str, Report]) -> list[str]:
    """A row for each band of angles, board or list of pairs. `size` is the key of its count."""
    if not groups:
        return []
    shown = [score for score in SCORE_NAMES if score in next(iter(groups.values()))]
    rows = [[written(name), group[size], *(figure(group, score) for score in shown)] for name, group in groups.items()]
    return table([[kind, size, *(SCORE_NAMES[score] for score in shown)], *rows])
