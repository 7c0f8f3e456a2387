"""What `page.html` shows: first what compares the models, then each one's own section."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from patchmill.ingest.base.wording import Report, first_few, written
from patchmill.tools.report.charts import Chart, Line, Scale
from patchmill.tools.report.entries import Entry
from patchmill.tools.report.results import EDGES, Results
from patchmill.tools.scores.names import SCORE_NAMES, difference, figure, interval, verdict, worst_first

PAIR_STYLES = {"matching": "c2", "non-matching": "c1", "with a confuser": "c7 dashed"}
SCALES: dict[str, Scale] = {"fpr95": "log percent", "top1": "percent", "recall_at_threshold": "percent"}


def page(entries: Sequence[Entry], results: Sequence[Results], threshold: float | None) -> str:
    """Every string that the template is given stays text."""
    environment = Environment(
        loader=PackageLoader("patchmill.tools.report", ""),
        autoescape=True,
        # A name may hold control characters, or bytes that are no Unicode.
        finalize=lambda value: value if isinstance(value, Markup) else written(str(value)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    runs = [entry for entry in entries if entry.run]
    settings = {name: [str(run.shown_settings[name]) for run in runs] for name in (runs[0].settings if runs else ())}
    differing = {name for name in settings if len({run.settings[name] for run in runs}) > 1}
    phases = sorted({phase for run in runs for phase in run.seconds})
    # A page outlives its command line, so it has the number in place of the flag.
    names = {score: name.replace("--threshold", str(threshold)) for score, name in SCORE_NAMES.items()}
    return environment.get_template("page.html").render(
        {function.__name__: function for function in (difference, figure, interval, verdict, worst_first)},
        title=first_few([entry.name for entry in entries[:4]], len(entries)),
        version=version("patchmill"),
        entries=entries,
        runs=runs,
        results=results,
        score_names=names,
        comparisons=_comparisons(results, names),
        training_charts=_training_charts(runs),
        matching_charts=_matching_charts(results),
        seconds={phase: [f"{run.seconds.get(phase, 0):,.1f}" for run in runs] for phase in phases},
        differing_settings={name: values for name, values in settings.items() if name in differing},
        shared_settings={name: values[0] for name, values in settings.items() if name not in differing},
    )


def _comparisons(
    results: Sequence[Results], names: dict[str, str]
) -> Iterator[tuple[list[Results], list[Report], Iterator[Chart]]]:
    """The models that were scored on the same patches, how each differs from the first, and their charts by angle."""
    for key in dict.fromkeys(found.sample_key for found in results):
        first, *others = models = [found for found in results if found.sample_key == key]
        yield models, [{}, *(found.assessment.minus(first.assessment) for found in others)], _by_angle(models, names)


def _by_angle(models: Sequence[Results], names: dict[str, str]) -> Iterator[Chart]:
    middles = np.array([band.split("-") for band in models[0].scores["angles"]], float).mean(1)
    for score, scale in SCALES.items():
        if score in models[0].scores:
            lines = []
            for model in models:
                values = np.array([band[score] for band in model.scores["angles"].values()], float)
                lines.append(Line(model.name, model.style, middles, values))
            yield Chart(f"By angle: {names[score]}", lines, "viewing angle, in degrees", scale)


def _training_charts(runs: Sequence[Entry]) -> Iterator[Chart]:
    for name, title in ("loss", "Loss"), ("fpr95", "Validation FPR95"), ("top1", "Validation top-1"):
        lines = [Line(run.name, run.style, *run.curve(name)) for run in runs]
        yield Chart(title, lines, "step", SCALES.get(name, "plain"))


def _matching_charts(results: Sequence[Results]) -> Iterator[Chart]:
    lines = [Line(found.name, found.style, found.false_rates, found.recalls) for found in results]
    yield Chart("ROC curve: recall", lines, "false positive rate", y="percent", x="log percent")
    corners = EDGES.repeat(2)[1:-1]
    for found in results:
        lines = [Line(kind, PAIR_STYLES[kind], corners, shares.repeat(2)) for kind, shares in found.histograms.items()]
        x, y = np.full(2, found.operating["threshold"]), np.array([0, np.max([line.y for line in lines])])
        lines.append(Line(f"threshold {figure(found.operating, 'threshold')}", "c0 dotted", x, y))
        pairs = "Pairs with a reference" if found.by_references else "Pairs"
        yield Chart(f"{pairs} by similarity: {found.name}", lines, "cosine similarity", "percent")
