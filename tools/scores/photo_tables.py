"""What `eval` prints for photos."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from patchmill.ingest.base.wording import Report, counted, table, written
from patchmill.tools.scores.tables import FLATTERED

FEW_PAIRS = 10


def scene_lines(report: Report) -> list[str]:
    """The first row is the baseline's."""
    scenes = report["scenes"]
    totals: Counter[str] = Counter()
    for scene in scenes.values():
        totals.update(scene["right"])
    baseline, rows = next(iter(totals.values())), []
    for name, total in totals.items():
        gain = _gain(total, baseline)
        stars = ["*" * (name in scene["learnt_by"]) for scene in scenes.values()]
        cells = (f"{scene['right'][name]:,}{star}" for scene, star in zip(scenes.values(), stars, strict=True))
        rows.append([written(name), *cells, f"{total:,}{max(stars)}", gain + max(stars)])
    pairs = counted(sum(scene["pairs"] for scene in scenes.values()), "pair")
    title = f"correct mutual matches in {pairs} of photos, with up to {report['keypoints']:,} keypoints a photo"
    note = [f"* the model {FLATTERED}"] if any(scene["learnt_by"] for scene in scenes.values()) else []
    return [title, *table([["", *map(written, scenes), "total", "over RootSIFT"], *rows]), *note]


def comparison_lines(report: Report) -> Iterator[str]:
    """The table gives each model's gain over the first, and a sentence its gain over the one before."""
    models, pairs = {written(name): scores for name, scores in report["models"].items()}, len(report["pairs"])
    first_name, first = next(iter(models.items()))
    rows = [["", "verified matches a pair", f"over {first_name}", "pairs verified", "ms a photo", "ms a pair"]]
    for name, scores in models.items():
        mean = scores["verified_matches_a_pair"]
        gain = "" if scores is first else _gain(mean, first["verified_matches_a_pair"])
        times = (f"{1000 * scores[key]:,.0f}" for key in ("seconds_a_photo", "seconds_a_pair"))
        rows.append([name + "*" * scores["learnt"], f"{mean:,.1f}", gain, f"{scores['pairs_verified']:,}", *times])
    photos = counted(report["photos"], "photo")
    yield f"On {counted(pairs, 'pair')} of {photos}, with up to {report['keypoints']:,} keypoints a photo"
    yield from ["", *table(rows), ""]
    for before, name in pairwise(models):
        yield _verdict(name, models[name]["verified_matches"], before, models[before]["verified_matches"])
    if (most := max(scores["pairs_verified"] for scores in models.values())) < FEW_PAIRS:
        yield f"With only {counted(most, 'pair')} verified, any gain may be chance. Do these photos overlap?"
    yield "A match is verified if it fits the geometry that its pair's matches agree on. No ground truth checked that."
    if any(scores["learnt"] for scores in models.values()):
        yield "* This model learnt from these photos. It may gain less on others, and a few hard pairs can flatter it."


def _verdict(name: str, ours: list[int], other: str, theirs: list[int]) -> str:
    more, fewer = sum(map(int.__gt__, ours, theirs)), sum(map(int.__lt__, ours, theirs))
    gain = f" ({_gain(sum(ours), sum(theirs))} in all)" if any(theirs) else ""
    return f"{name} has more verified matches than {other} in {counted(more, 'pair')}, and fewer in {fewer:,}{gain}."


def _gain(ours: float, theirs: float) -> str:
    return f"{ours / theirs - 1:+z.0%}" if theirs else "none"
