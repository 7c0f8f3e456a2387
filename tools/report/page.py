"""What `page.html` shows: first what compares the models, then each one's own section."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version

import numpy as np
from markupsafe import Markup

from patchmill.ingest.base.wording import LISTED, first_few
from patchmill.tools.report.charts import Axis, Line, chart
from patchmill.tools.report.comparison import comparisons
from patchmill.tools.report.entries import Entry
from patchmill.tools.report.results import EDGES, Results
from patchmill.tools.report.templates import COLOURS, render
from patchmill.tools.scores.names import figure
from patchmill.train.evaluate.assessment import BOARD_SCORES
from patchmill.train.evaluate.scores import RECALL

PAIR_COLOURS = {"matching": 2, "non-matching": 1, "with a confuser": COLOURS + 7}


def page(entries: Sequence[Entry], results: Sequence[Results]) -> str:
    settings = defaultdict(list)
    for entry in entries:
        if entry.history:
            for name, value in asdict(entry.history.settings).items():
                settings[name].append("unset" if value is None else str(value))
    return render(
        "page.html",
        title=first_few([entry.name for entry in entries[:4]], len(entries)),
        version=version("patchmill"),
        entries=entries,
        results=results,
        comparisons=comparisons(results),
        training_charts=_training_charts(entries),
        matching_charts=_matching_charts(results),
        differing_settings={name: values for name, values in settings.items() if len(set(values)) > 1},
        shared_settings={name: values[0] for name, values in settings.items() if len(set(values)) == 1},
        board_scores=BOARD_SCORES[:3],
        listed=LISTED,
    )


def _training_charts(entries: Sequence[Entry]) -> Iterator[Markup]:
    for name, title, axis in (
        ("loss", "Loss", Axis()),
        ("fpr95", "Validation FPR95", Axis(percent=True, log=True)),
        ("top1", "Validation top-1", Axis(percent=True)),
    ):
        lines = [Line(run.name, run.colour, *run.history.curve(name)) for run in entries if run.history]
        yield chart(title, lines, Axis("step", integer=True, includes=(0,)), axis)


def _matching_charts(results: Sequence[Results]) -> Iterator[Markup]:
    lines = [Line(found.name, found.colour, found.false_rates, found.recalls) for found in results]
    recall = Axis(percent=True, includes=(0, 1), marks=((RECALL, "95%"),))
    yield chart("ROC curve: recall", lines, Axis("false positive rate", percent=True, log=True), recall)
    yield from map(_histograms, results)


def _histograms(found: Results) -> Markup:
    used = np.flatnonzero(sum(found.histograms.values()))
    bins = np.arange(used[0], used[-1] + 1)
    corners = np.column_stack([EDGES[bins], EDGES[bins + 1]]).ravel()
    lines = [
        Line(kind, PAIR_COLOURS[kind], corners, shares[bins].repeat(2), filled=True)
        for kind, shares in found.histograms.items()
    ]
    threshold = found.scores["threshold"], f"threshold {figure(found.scores, 'threshold')}"
    similarity = Axis("cosine similarity", includes=(0, 1), marks=(threshold,))
    return chart(f"Pairs by similarity: {found.name}", lines, similarity, Axis(percent=True, includes=(0,)))
