"""What `page.html` shows: first what compares the runs, then each run's own section."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version

import numpy as np
from markupsafe import Markup

from patchmill.tools.report.charts import COLOURS, Axis, Line, chart, line_style
from patchmill.tools.report.history import History
from patchmill.tools.report.results import EDGES, Results
from patchmill.tools.report.templates import render
from patchmill.tools.score_names import SCORE_NAMES, figure, interval, worst_first
from patchmill.tools.wording import LISTED, first_few
from patchmill.train.evaluate.assessment import BOARD_SCORES
from patchmill.train.evaluate.scores import RECALL

PAIR_COLOURS = {"matching": 2, "non-matching": 1, "with a confuser": COLOURS + 7}


@dataclass(frozen=True)
class Run:
    colour: int
    history: History
    results: Results | None


def page(runs: Sequence[Run]) -> str:
    each = [asdict(run.history.settings) for run in runs]
    settings = {name: ["unset" if one[name] is None else str(one[name]) for one in each] for name in each[0]}
    return render(
        "page.html",
        title=first_few([run.history.name for run in runs[:4]], len(runs)),
        version=version("patchmill"),
        runs=runs,
        scored=[run for run in runs if run.results is not None],
        training_charts=_training_charts(runs),
        matching_charts=_matching_charts(runs),
        differing_settings={name: values for name, values in settings.items() if len(set(values)) > 1},
        shared_settings={name: values[0] for name, values in settings.items() if len(set(values)) == 1},
        score_names=SCORE_NAMES,
        board_scores=BOARD_SCORES[:3],
        listed=LISTED,
        **{function.__name__: function for function in (duration, figure, interval, line_style, worst_first)},
    )


def duration(seconds: float) -> str:
    unit, length = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / length:.1f} {unit}"


def _training_charts(runs: Sequence[Run]) -> Iterator[Markup]:
    for name, title, axis in (
        ("loss", "Loss", Axis()),
        ("fpr95", "Validation FPR95", Axis(percent=True, log=True)),
        ("top1", "Validation top-1", Axis(percent=True)),
    ):
        lines = [Line(run.history.name, run.colour, *run.history.curve(name)) for run in runs]
        yield chart(title, lines, Axis("step", integer=True, includes=(0,)), axis)


def _matching_charts(runs: Sequence[Run]) -> Iterator[Markup]:
    scored = [(run, run.results) for run in runs if run.results is not None]
    lines = [Line(run.history.name, run.colour, found.false_rates, found.recalls) for run, found in scored]
    recall = Axis(percent=True, includes=(0, 1), marks=((RECALL, "95%"),))
    yield chart("ROC curve: recall", lines, Axis("false positive rate", percent=True, log=True), recall)
    yield from (_histograms(run.history.name, found) for run, found in scored)


def _histograms(name: str, found: Results) -> Markup:
    used = np.flatnonzero(sum(found.histograms.values()))
    bins = np.arange(used[0], used[-1] + 1)
    corners = np.column_stack([EDGES[bins], EDGES[bins + 1]]).ravel()
    lines = [
        Line(kind, PAIR_COLOURS[kind], corners, shares[bins].repeat(2), filled=True)
        for kind, shares in found.histograms.items()
    ]
    threshold = found.scores["threshold"], f"threshold {figure(found.scores, 'threshold')}"
    similarity = Axis("cosine similarity", includes=(0, 1), marks=(threshold,))
    return chart(f"Pairs by similarity: {name}", lines, similarity, Axis(percent=True, includes=(0,)))
